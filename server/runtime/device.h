// A back end with its workers.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "kernels/graph/backend.h"
#include "server/runtime/buffer.h"
#include "server/runtime/worker_pool.h"

namespace opwire {

// Thread-safe.
class Device {
 public:
  Device(int index, std::string name, std::unique_ptr<Backend> backend);

  int index() const { return index_; }
  const std::string& name() const { return name_; }
  Backend& backend() const { return *backend_; }
  WorkerPool& pool() { return pool_; }

  // For that worker's use alone.
  Stream& stream(int worker) { return *streams_[worker]; }

  // Copies to the host for a job that runs elsewhere, and waits.
  void ReadBack(void* host, const void* device, size_t bytes);

  // These two share a stream, on which a request's bytes go to a GPU while they are still arriving.
  // The second keeps `target` until its copy is done, and returns the end of that copy.
  Memory AllocateForUpload(size_t bytes);
  EventPtr Upload(const BufferPtr& target, size_t offset, const absl::Cord& bytes);

  // Waits for running jobs and for uploads, and drops the queued jobs.
  void Stop();

  // The estimated time of the jobs that were placed here and have not finished.
  std::atomic<int64_t>& backlog_microseconds() { return backlog_microseconds_; }

 private:
  const int index_;
  const std::string name_;
  const std::unique_ptr<Backend> backend_;
  std::vector<std::unique_ptr<Stream>> streams_;  // one for each worker, then ReadBack's
  absl::Mutex read_back_mutex_;
  absl::Mutex upload_mutex_;
  const std::unique_ptr<Stream> upload_stream_ ABSL_PT_GUARDED_BY(upload_mutex_);
  absl::Mutex upload_count_mutex_;
  int upload_count_ ABSL_GUARDED_BY(upload_count_mutex_) = 0;
  std::atomic<int64_t> backlog_microseconds_ = 0;
  WorkerPool pool_;
};

using Devices = std::vector<std::unique_ptr<Device>>;

}  // namespace opwire
