// What a server says about itself.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace opwire::client {

struct TensorInfo {
  std::string name;
  bool optional = false;
  bool differentiable = false;
  // Stands for one or more tensors.
  bool repeated = false;
};

struct AttributeInfo {
  std::string name;
  std::vector<std::string> aliases;
  std::string description;
};

struct OpInfo {
  std::string name;
  std::string summary;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::vector<AttributeInfo> attrs;
};

struct DeviceInfo {
  // "cpu" or "gpu:N".
  std::string name;
  std::string description;
  uint32_t workers = 0;
  uint64_t memory_limit_bytes = 0;
  uint64_t memory_used_bytes = 0;
};

struct Limits {
  uint64_t max_message_bytes = 0;
  uint32_t max_rank = 0;
  uint32_t max_graph_nodes = 0;
  uint32_t max_queued_requests = 0;
};

struct Description {
  std::string version;
  std::vector<OpInfo> ops;
  std::vector<DeviceInfo> devices;
  Limits limits;
  // Why no GPU, or not every GPU, takes work. Empty if all do.
  std::string gpu_problem;
};

}  // namespace opwire::client
