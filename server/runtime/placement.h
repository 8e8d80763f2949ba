// Chooses the device for a job.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/ir/graph.h"
#include "server/runtime/device.h"

namespace opwire {

struct Workload {
  Cost cost;
  size_t nodes = 0;
  double input_bytes = 0;
  // What must move, by the device that runs the job and then the device where the bytes live.
  // Uploads live on the host. Unused if there is only one device.
  std::vector<std::vector<double>> transfer_bytes;
  double sent_bytes = 0;  // results that go back to the client
  double kept_bytes = 0;
};

// Compute and transfers together.
double EstimateSeconds(const Devices& devices, const Device& device, const Workload& workload);

// `wanted` is "auto", "cpu", "gpu" or "gpu:N". The fastest estimate wins, and load only chooses
// among like GPUs, so that it cannot change a result. Refuses an unknown name, and a GPU that is
// not usable, giving `gpu_problem` as the reason.
Device& Place(const Devices& devices, std::string_view wanted, const Workload& workload,
              std::string_view gpu_problem);

}  // namespace opwire
