#include "server/runtime/upload_receiver.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace opwire {
namespace {

// Fewer bytes than this do not count as progress, or a trickle could hold memory for ever.
constexpr uint64_t kProgressBytes = 64 << 10;

void CopyCord(const absl::Cord& bytes, std::byte* target) {
  for (const std::string_view piece : bytes.Chunks()) {
    std::memcpy(target, piece.data(), piece.size());
    target += piece.size();
  }
}

}  // namespace

absl::Status UploadReceiver::Begin(Job& job) {
  return Guarded([&] {
    for (Job::Input& input : job.inputs) {
      if (input.resident) continue;
      const size_t bytes = input.desc.bytes();
      if (job.request.upload) job.missing_bytes += bytes - input.received;
      if (job.IsStreamed(input)) continue;
      input.buffer =
          std::make_shared<Buffer>(kHost, runtime_.host_pool().Allocate(bytes),
                                   job.reservation[kHost].Split(HostPool::Footprint(bytes)));
      CopyCord(std::exchange(input.bytes, {}), input.buffer->memory.get());
    }
  });
}

absl::Status UploadReceiver::Store(Job& job, uint32_t operand, const absl::Cord& bytes) {
  if (bytes.empty()) return absl::OkStatus();
  const size_t index = job.first_operand + operand;
  Job::Input* input = index < job.inputs.size() ? &job.inputs[index] : nullptr;
  const size_t remaining =
      input != nullptr && !input->resident ? input->desc.bytes() - input->received : 0;
  if (input == nullptr || bytes.size() > remaining) {
    return absl::InvalidArgumentError(
        absl::StrCat("a chunk of ", bytes.size(), " bytes came for tensor ", operand,
                     ", whose type and shape leave room for ", remaining, " more"));
  }
  if (absl::Status status = runtime_.OnDevice([&] { CopyChunk(job, *input, bytes); });
      !status.ok()) {
    return status;
  }
  input->received += bytes.size();
  job.missing_bytes -= bytes.size();
  if ((bytes_since_progress_ += bytes.size()) >= kProgressBytes) {
    bytes_since_progress_ = 0;
    last_progress_ = Clock::now();
  }
  return absl::OkStatus();
}

void UploadReceiver::CopyChunk(Job& job, Job::Input& input, const absl::Cord& bytes) {
  if (!job.IsStreamed(input)) return CopyCord(bytes, input.buffer->memory.get() + input.received);
  Device& device = *job.device;
  if (!input.buffer) {
    const size_t size = input.desc.bytes();
    input.buffer = std::make_shared<Buffer>(
        device.index(),
        runtime_.AllocateEvicting(device.index(), [&] { return device.AllocateForUpload(size); }),
        job.reservation[device.index()].Split(HostPool::Footprint(size)));
  }
  job.upload_end = device.Upload(input.buffer, input.received, bytes);
  runtime_.counters().bytes_to_device += bytes.size();
}

absl::StatusOr<Clock::time_point> UploadReceiver::CheckProgress(const Job& job) const {
  if (has_stream_ended_) {
    return absl::InvalidArgumentError("the stream was closed before the upload was complete");
  }
  const Seconds timeout = runtime_.options().progress_timeout;
  const Seconds remaining = timeout - (Clock::now() - std::max(last_progress_, job.phase_start));
  if (remaining <= Seconds::zero()) {
    return absl::DeadlineExceededError(absl::StrCat("the upload stalled for ", timeout.count(),
                                                    " s, with ", job.missing_bytes,
                                                    " bytes still to come"));
  }
  const Seconds max_time = runtime_.options().max_transfer_time();
  if (Clock::now() - job.phase_start > max_time && runtime_.IsUnderPressure()) {
    return absl::DeadlineExceededError(
        absl::StrCat("the upload has taken over ", max_time.count(),
                     " s, and other requests wait for what it holds"));
  }
  return After(remaining);
}

}  // namespace opwire
