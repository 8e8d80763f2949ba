// The back end of one GPU, and the library's entry point.
#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "kernels/core/element.h"
#include "kernels/core/error.h"
#include "kernels/gpu/cublas_gemm.h"
#include "kernels/gpu/cuda_graph.h"
#include "kernels/gpu/cuda_module.h"
#include "kernels/gpu/cuda_stream.h"
#include "kernels/gpu/cudnn_attention.h"
#include "kernels/gpu/cudnn_conv.h"
#include "kernels/gpu/library_lowering.h"
#include "kernels/gpu/lowering.h"
#include "kernels/graph/build_id.h"
#include "kernels/graph/gpu_library.h"

namespace opwire::gpu {
namespace {

// One job can upload, one compute and one download, while the next is being prepared.
constexpr int kWorkers = 4;

// For handles, code and CUDA graphs, which take memory outside the pool.
constexpr uint64_t kMinReserve = uint64_t{1} << 30;

constexpr size_t kMaxPlans = 1024;

// Rough figures, which only have to rank a GPU against the CPU.
constexpr double kSecondsPerJob = 40e-6;
constexpr double kSecondsPerNode = 3e-6;
constexpr double kSecondsPerTransfer = 10e-6;
constexpr double kTransferBytesPerSecond = 8e9;
constexpr double kShareOfPeak = 0.5;

BackendInfo Inspect(int ordinal, uint64_t memory_limit) {
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
  Check(cudaSetDevice(ordinal), "cudaSetDevice");
  size_t free = 0;
  size_t total = 0;
  Check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  const uint64_t usable = free - std::min(free / 2, std::max(free / 16, kMinReserve));
  // The count tells the slices of one model apart, which may choose different engines.
  return {
      .description = absl::StrCat(properties.name, " (", properties.multiProcessorCount, " SMs)"),
      .workers = kWorkers,
      .memory_bytes = memory_limit == 0 ? usable : std::min(memory_limit, usable)};
}

Cost EstimateRates(const CudaDevice& device) {
  constexpr double kFlopsPerCycle = 128;  // of a multiprocessor, on the slowest generation
  return {.flops = kShareOfPeak * kFlopsPerCycle * 1e3 * device.GetAttribute(cudaDevAttrClockRate) *
                   device.GetAttribute(cudaDevAttrMultiProcessorCount),
          // Two transfers a cycle, of a width given in bits.
          .bytes = kShareOfPeak * 2e3 * device.GetAttribute(cudaDevAttrMemoryClockRate) *
                   device.GetAttribute(cudaDevAttrGlobalMemoryBusWidth) / 8};
}

int GetArchitecture(const CudaDevice& device) {
  return 10 * device.GetAttribute(cudaDevAttrComputeCapabilityMajor) +
         device.GetAttribute(cudaDevAttrComputeCapabilityMinor);
}

class CudaBackend : public Backend, private Driver {
 public:
  CudaBackend(int ordinal, const GpuOptions& options, std::shared_ptr<ModuleCache> modules)
      : info_(Inspect(ordinal, options.memory_limit)),
        device_(ordinal, info_.memory_bytes),
        rates_(EstimateRates(device_)),
        compiler_(device_, GetArchitecture(device_)),
        modules_(std::move(modules)),
        cublas_lt_(Make<decltype(cublas_lt_)>("cublasLtCreate", cublasLtCreate)),
        planning_stream_(device_) {
    CheckConvEngines(*this);
  }

  ~CudaBackend() override {
    Guarded([&] { device_.Select(); }).IgnoreError();
  }

  const BackendInfo& info() const override { return info_; }

  double EstimateSeconds(const Cost& cost, size_t nodes) const override {
    return kSecondsPerJob + static_cast<double>(nodes) * kSecondsPerNode +
           cost.flops / rates_.flops + cost.bytes / rates_.bytes;
  }
  double EstimateTransferSeconds(double bytes) const override {
    return bytes > 0 ? kSecondsPerTransfer + bytes / kTransferBytesPerSecond : 0;
  }

  std::shared_ptr<const Executable> Compile(Graph graph, const CompileOptions& options) override {
    GpuPlan plan = PlanGraph(std::move(graph), options, *this);
    LoadKernels(plan, *this);
    return MakeExecutable(std::move(plan), *this, *this);
  }

  std::unique_ptr<Stream> OpenStream() override { return std::make_unique<CudaStream>(device_); }

 private:
  // Layers of one shape share a plan, within a graph and between graphs.
  absl::StatusOr<Kernel> PlanConv(const ConvCall& call) override {
    const absl::MutexLock lock(mutex_);
    if (const auto found = plans_.find(call); found != plans_.end()) return found->second;
    if (plans_.size() >= kMaxPlans) plans_.clear();
    const absl::StatusOr<CudnnConv> conv = PlanCudnnConv(call, planning_stream_.SelectCudnn());
    if (!conv.ok()) return plans_[call] = conv.status();
    const int64_t input_elements =
        std::max(ElementCount(call.x.sizes), ElementCount(call.filter.sizes));
    absl::StatusOr<Kernel> kernel =
        CheckEpilogue(conv->kernel, call, input_elements, ElementCount(call.y.sizes));
    if (kernel.ok() || absl::IsUnimplemented(kernel.status())) plans_[call] = kernel;
    return kernel;
  }

  absl::StatusOr<Kernel> PlanGemm(const GemmCall& call) override {
    if (!call.has_bias && !call.has_relu) return PlanCublasGemm(call);
    const absl::MutexLock lock(mutex_);
    device_.Select();
    absl::StatusOr<Kernel> kernel = PlanCublasLtGemm(call, cublas_lt_.get());
    if (!kernel.ok()) return kernel;
    return CheckEpilogue(*std::move(kernel), call, call.batch * std::max(call.m, call.n) * call.k,
                         call.batch * call.m * call.n);
  }

  absl::StatusOr<Kernel> PlanAttention(const AttentionCall& call) override {
    const absl::MutexLock lock(mutex_);
    const auto found = attention_plans_.find(call);
    if (found != attention_plans_.end()) return found->second;
    if (attention_plans_.size() >= kMaxPlans) attention_plans_.clear();
    return attention_plans_[call] = PlanCudnnAttention(call, planning_stream_.SelectCudnn());
  }

  // Neither library documents what its relu makes of NaN, and engines may differ. So each kernel
  // runs once on NaN, in the memory that is set aside for CUDA.
  absl::StatusOr<Kernel> CheckEpilogue(Kernel kernel, const auto& call, int64_t input_elements,
                                       int64_t output_elements)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!call.has_relu) return kernel;
    const size_t input_bytes = AlignUp(input_elements * SizeOf(call.dtype));
    const size_t output_bytes = AlignUp(output_elements * SizeOf(call.dtype));
    const size_t bytes = input_bytes + output_bytes + kernel.scratch_bytes;
    if (bytes > kMinReserve / 2) return absl::UnimplementedError("the relu is too large to check");

    const absl::StatusOr<Memory> allocated =
        Guarded([&] { return planning_stream_.Allocate(bytes); });
    if (!allocated.ok()) return allocated.status();
    const Memory& memory = *allocated;
    const void* const inputs[] = {memory.get(), memory.get(), memory.get()};
    void* const outputs[] = {memory.get() + input_bytes};
    double element = 0;
    const absl::Status status = Guarded([&] {
      Check(cudaMemsetAsync(memory.get(), 0xff, input_bytes, planning_stream_.Select()),
            "cudaMemsetAsync");
      kernel.run({planning_stream_, absl::MakeSpan(inputs, call.has_bias ? 3 : 2), outputs,
                  memory.get() + input_bytes + output_bytes});
      planning_stream_.Download(&element, outputs[0], SizeOf(call.dtype));
    });
    planning_stream_.Finish();
    if (!status.ok()) Fail(status.code(), status.message());
    if (std::isnan(LoadElement<double>(&element, call.dtype, 0))) return kernel;
    return absl::UnimplementedError("the library's relu does not keep NaN");
  }

  std::vector<ModulePtr> LoadModules(std::span<const ModuleSource> sources) override {
    return modules_->Get(compiler_, sources);
  }

  std::unique_ptr<Replayer> MakeReplayer() override {
    return MakeCudaGraphReplayer(modules_->counters());
  }

  const BackendInfo info_;
  const CudaDevice device_;
  const Cost rates_;
  const CudaModuleCompiler compiler_;
  const std::shared_ptr<ModuleCache> modules_;
  Owned<cublasLtHandle_t, cublasLtDestroy> cublas_lt_;
  absl::Mutex mutex_;
  CudaStream planning_stream_ ABSL_GUARDED_BY(mutex_);
  std::map<ConvCall, absl::StatusOr<Kernel>> plans_ ABSL_GUARDED_BY(mutex_);
  std::map<AttentionCall, absl::StatusOr<Kernel>> attention_plans_ ABSL_GUARDED_BY(mutex_);
};

void OpenGpus(const GpuOptions& options, GpuInventory& inventory) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    inventory.problem = absl::StrCat("CUDA found no GPU: ", cudaGetErrorString(status));
    return;
  }
  const auto modules = std::make_shared<ModuleCache>(options.kernel_cache);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    GpuSlot& slot = inventory.gpus.emplace_back();
    slot.problem = Guarded([&] {
                     slot.backend = std::make_unique<CudaBackend>(ordinal, options, modules);
                   }).message();
  }
}

}  // namespace
}  // namespace opwire::gpu

extern "C" [[gnu::visibility("default")]] bool OpwireOpenGpus(const char* build_id,
                                                              const opwire::GpuOptions* options,
                                                              opwire::GpuInventory* inventory) {
  if (std::string_view(build_id) != opwire::kBuildId) return false;
  const absl::Status status = opwire::Guarded([&] { opwire::gpu::OpenGpus(*options, *inventory); });
  if (!status.ok()) inventory->problem = status.message();
  return true;
}
