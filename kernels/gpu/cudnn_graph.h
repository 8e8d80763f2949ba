// What every plan that is built through cuDNN's graph API needs.
#pragma once

#include <cudnn_frontend.h>

#include <cstdint>
#include <memory>
#include <string>

#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "kernels/core/error.h"
#include "kernels/gpu/cuda_stream.h"
#include "kernels/gpu/cudnn_target.h"
#include "kernels/gpu/libraries.h"

namespace opwire::gpu {

namespace fe = cudnn_frontend;

// What any call may take as workspace.
inline constexpr int64_t kBaseWorkspaceBytes = int64_t{256} << 20;

inline fe::DataType_t ToCudnnType(DType dtype) {
  constexpr fe::DataType_t kTypes[] = {fe::DataType_t::DOUBLE, fe::DataType_t::FLOAT,
                                       fe::DataType_t::HALF, fe::DataType_t::BFLOAT16};
  return kTypes[static_cast<int>(dtype)];
}

// Run is thread-safe.
class CudnnGraph : public fe::graph::Graph {
 public:
  std::string GetEngineName() const {
    std::string name;
    Require(get_plan_name(name), "name an engine");
    return name;
  }

  // `tensors` are in the order in which they were added.
  void Run(Stream& stream, absl::Span<const void* const> tensors, void* workspace) {
    absl::InlinedVector<void*, 9> pointers;
    for (const void* tensor : tensors) pointers.push_back(const_cast<void*>(tensor));
    cudnnHandle_t handle = static_cast<CudaStream&>(stream).SelectCudnn();
    // Some engines do not allow two threads in one plan. This waits for no work on the GPU.
    const absl::MutexLock lock(mutex_);
    Require(execute(handle, pointers.data(), static_cast<int>(pointers.size()), workspace),
            "run a kernel");
  }

 protected:
  using TensorHandle = std::shared_ptr<fe::graph::Tensor_attributes>;

  // Some nodes copy the target when they are added, so it comes first.
  CudnnGraph(DType dtype, const CudnnTarget& target) {
    TakeLastError();
    SelectTarget(target);
    set_io_data_type(ToCudnnType(dtype));
    set_intermediate_data_type(ToCudnnType(WorkingType(dtype)));
    set_compute_data_type(ToCudnnType(WorkingType(dtype)));
  }

  // Ids count from 1.
  TensorHandle AddInput(const StridedTensor& described) {
    return tensor(fe::graph::Tensor_attributes()
                      .set_uid(++last_id_)
                      .set_dim(described.sizes)
                      .set_stride(described.strides));
  }

  void AddOutput(const TensorHandle& result, const StridedTensor& described) {
    result->set_output(true).set_uid(++last_id_).set_dim(described.sizes);
    result->set_stride(described.strides);
  }

  // Null for a described device.
  cudnnHandle_t planning_handle() const { return planning_handle_; }

  // The frontend keeps cuDNN's status only as text.
  static void Require(const fe::error_t& status, const char* action) {
    if (status.is_good()) return;
    Fail(absl::StrContains(status.err_msg, "ALLOCATION_FAILED")
             ? absl::StatusCode::kResourceExhausted
             : absl::StatusCode::kInternal,
         "cuDNN could not ", action, ": ", status.err_msg);
  }

  // UNIMPLEMENTED if cuDNN has no engine. Throws for a failure that may not recur.
  static absl::Status ConvertBuildStatus(const fe::error_t& status) {
    if (status.is_good()) return absl::OkStatus();
    const std::string reason = absl::StrCat(status.err_msg, " ", TakeLastError());
    if (absl::StrContains(reason, "ALLOCATION_FAILED")) {
      Fail(absl::StatusCode::kResourceExhausted, "cuDNN could not plan a kernel: ", reason);
    }
    if (absl::StrContains(reason, "LOADING_FAILED") ||
        absl::StrContains(reason, "EXECUTION_FAILED")) {
      Fail(absl::StatusCode::kInternal, "cuDNN could not plan a kernel: ", reason);
    }
    return absl::UnimplementedError(reason);
  }

 private:
  void SelectTarget(const CudnnTarget& target) {
    const auto* json = std::get_if<std::string>(&target);
    if (json == nullptr) {
      planning_handle_ = std::get<cudnnHandle_t>(target);
      return;
    }
    const auto device = std::make_shared<fe::DeviceProperties>();
    Require(device->deserialize({json->begin(), json->end()}), "read a device's description");
    set_device_properties(device);
    set_sm_version(nlohmann::json::parse(*json).at("deviceVer").get<int>() / 10);
  }

  // Of this thread. It names a library that is missing, which the frontend's message does not.
  static std::string TakeLastError() {
    char message[1024] = {};
    cudnnGetLastErrorString(message, sizeof message);
    return message;
  }

  cudnnHandle_t planning_handle_ = nullptr;
  int64_t last_id_ = 0;
  absl::Mutex mutex_;
};

}  // namespace opwire::gpu
