// Stores the tensors that a session's client sends, inline or in chunks.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/runtime/job.h"

namespace opwire {

// Every job passed to it has its reservation. Not thread-safe.
class UploadReceiver {
 public:
  explicit UploadReceiver(Runtime& runtime) : runtime_(runtime) {}

  // Allocates the job's input buffers, copies its inline bytes there, and sets its missing_bytes.
  absl::Status Begin(Job& job);

  // `operand` counts the request's inputs, then its output gradients.
  absl::Status Store(Job& job, uint32_t operand, const absl::Cord& bytes);

  // When to check the job's upload again, or why it must fail.
  absl::StatusOr<Clock::time_point> CheckProgress(const Job& job) const;

  // No more chunks will come, so CheckProgress fails from now on.
  void EndStream() { has_stream_ended_ = true; }

 private:
  void CopyChunk(Job& job, Job::Input& input, const absl::Cord& bytes);

  Runtime& runtime_;
  bool has_stream_ended_ = false;
  // Uploads share the stream, so the progress of any counts for all.
  Clock::time_point last_progress_;
  uint64_t bytes_since_progress_ = 0;
};

}  // namespace opwire
