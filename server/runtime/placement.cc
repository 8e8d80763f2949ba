#include "server/runtime/placement.h"

#include <limits>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/core/error.h"
#include "kernels/core/text.h"

namespace opwire {
namespace {

bool CanHold(const Device& device, const Workload& workload) {
  const double bytes = workload.input_bytes + workload.sent_bytes + workload.kept_bytes;
  return device.index() == kHost ||
         bytes <= static_cast<double>(device.backend().info().memory_bytes);
}

Device& Fastest(const Devices& devices, size_t first, const Workload& workload) {
  const auto seconds_on = [&](const Device& device) {
    return CanHold(device, workload) ? EstimateSeconds(devices, device, workload)
                                     : std::numeric_limits<double>::infinity();
  };
  Device* best = devices[first].get();
  for (size_t i = first + 1; i < devices.size(); ++i) {
    Device& device = *devices[i];
    const double seconds = seconds_on(device);
    const double best_seconds = seconds_on(*best);
    const bool alike = best->index() != kHost && seconds == best_seconds &&
                       device.backend().info().description == best->backend().info().description;
    if (alike ? device.backlog_microseconds() < best->backlog_microseconds()
              : seconds < best_seconds) {
      best = &device;
    }
  }
  return *best;
}

}  // namespace

double EstimateSeconds(const Devices& devices, const Device& device, const Workload& workload) {
  double seconds = device.backend().EstimateSeconds(workload.cost, workload.nodes);
  if (devices.size() == 1) return seconds;
  double crossing = workload.sent_bytes;
  for (const auto& home : devices) {
    const double bytes = workload.transfer_bytes[device.index()][home->index()];
    if (bytes == 0) continue;
    crossing += bytes;
    if (home->index() != kHost) seconds += home->backend().EstimateTransferSeconds(bytes);
  }
  if (device.index() != kHost && crossing > 0) {
    seconds += device.backend().EstimateTransferSeconds(crossing);
  }
  return seconds;
}

Device& Place(const Devices& devices, std::string_view wanted, const Workload& workload,
              std::string_view gpu_problem) {
  std::string name = absl::AsciiStrToLower(wanted);
  if (name.empty() || name == "auto") return Fastest(devices, kHost, workload);
  if (name == "gpu" && devices.size() > 1) return Fastest(devices, kHost + 1, workload);

  std::string_view digits = name;
  if (uint32_t number = 0;
      absl::ConsumePrefix(&digits, "gpu:") && absl::SimpleAtoi(digits, &number)) {
    name = absl::StrCat("gpu:", number);
  } else if (name != "cpu" && name != "gpu") {
    Refuse("device is ", Quote(wanted), "; expected auto, cpu, gpu or gpu:N");
  }
  std::string usable;
  for (const auto& device : devices) {
    if (device->name() == name) return *device;
    absl::StrAppend(&usable, usable.empty() ? "" : ", ", device->name());
  }
  Fail(absl::StatusCode::kFailedPrecondition, "device ", Quote(name),
       " is not usable on this server, which has ", usable, gpu_problem.empty() ? "" : ": ",
       gpu_problem);
}

}  // namespace opwire
