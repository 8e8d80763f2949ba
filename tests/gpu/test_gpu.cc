// A GPU library for tests, with two devices that run the real lowering and the real generated
// source on the CPU. Each has its own memory, which the host cannot touch. OPWIRE_TEST_GPU_FAULT
// chooses a fault:
//
//   absent         there are no devices
//   other-build    the library is from another build
//   no-engines     cuDNN's stand-in supports nothing
//   wrong-kernel   gpu:0 skips its max pooling gradient
//   fragmented     only three quarters of the memory limit can be allocated
//   out-of-memory  a large allocation fails
//   lost           a job with a large allocation loses its device
//   slow           each large allocation makes its stream take half a second longer
#include <cstdlib>
#include <cstring>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/gpu/library_lowering.h"
#include "kernels/gpu/lowering.h"
#include "kernels/graph/build_id.h"
#include "kernels/graph/gpu_library.h"
#include "tests/gpu/host_compiler.h"
#include "tests/gpu/plain_libraries.h"
#include "tests/gpu/test_stream.h"

namespace opwire::test {
namespace {

// Queues a step, which then runs on exactly sized copies of its operands: the address sanitizer
// knows their bounds, which it does not within the workspace. Outputs start as NaN.
void IsolateOperands(const Graph& graph, Step& step) {
  const auto get_sizes = [&](const ValueIds& ids) {
    return ids | std::views::transform([&](ValueId id) { return graph.values[id].bytes(); }) |
           std::ranges::to<std::vector>();
  };
  const auto run_on_copies = std::make_shared<std::function<void(const KernelArgs&)>>(
      [run = std::move(step.kernel.run), input_sizes = get_sizes(step.inputs),
       output_sizes = get_sizes(step.outputs)](const KernelArgs& args) {
        std::vector<std::vector<std::byte>> copies;
        std::vector<const void*> inputs;
        std::vector<void*> outputs;
        for (const auto [data, size] : std::views::zip(args.inputs, input_sizes)) {
          const auto* first = static_cast<const std::byte*>(data);
          inputs.push_back(copies.emplace_back(first, first + size).data());
        }
        for (const size_t size : output_sizes) {
          outputs.push_back(copies.emplace_back(size, std::byte{0xff}).data());
        }
        run({args.stream, inputs, outputs});
        for (const auto [to, from, size] : std::views::zip(args.outputs, outputs, output_sizes)) {
          std::memcpy(to, from, size);
        }
      });
  step.kernel.run = [run_on_copies](const KernelArgs& args) {
    static_cast<TestStream&>(args.stream)
        .Enqueue([run_on_copies, &stream = args.stream,
                  inputs = std::vector(std::from_range, args.inputs),
                  outputs = std::vector(std::from_range, args.outputs)] {
          (*run_on_copies)({stream, inputs, outputs});
        });
  };
}

// Claims the speed of a real card, so that placement treats it as one.
class TestBackend : public Backend, private gpu::Driver {
 public:
  TestBackend(std::string_view fault, uint64_t memory_bytes,
              std::shared_ptr<gpu::ModuleCache> modules)
      : info_{"Test GPU", /*workers=*/2, memory_bytes},
        device_{std::string(fault),
                SealedMemory(memory_bytes,
                             fault == "fragmented" ? memory_bytes / 4 * 3 : memory_bytes)},
        modules_(std::move(modules)) {
    gpu::CheckConvEngines(*this);
  }

  const BackendInfo& info() const override { return info_; }
  double EstimateSeconds(const Cost& cost, size_t nodes) const override {
    return 40e-6 + 6e-6 * static_cast<double>(nodes) + cost.flops / 15e12 + cost.bytes / 1.5e12;
  }
  double EstimateTransferSeconds(double bytes) const override { return 10e-6 + bytes / 8e9; }

  std::shared_ptr<const Executable> Compile(Graph graph, const CompileOptions& options) override {
    gpu::GpuPlan plan = gpu::PlanGraph(std::move(graph), options, *this);
    gpu::LoadKernels(plan, *this);
    for (auto& [step, launches] : plan.steps) {
      if (device_.fault == "wrong-kernel" && step.kernel.name == "generated:max_pool_grad") {
        step.kernel.run = [](const KernelArgs& /*args*/) {};
      }
      IsolateOperands(plan.graph, step);
    }
    return gpu::MakeExecutable(std::move(plan), *this, *this);
  }
  std::unique_ptr<Stream> OpenStream() override { return std::make_unique<TestStream>(device_); }

 private:
  absl::StatusOr<Kernel> PlanConv(const gpu::ConvCall& call) override {
    if (device_.fault == "no-engines") return absl::UnimplementedError("a sublibrary is missing");
    return libraries_.PlanConv(call);
  }
  absl::StatusOr<Kernel> PlanGemm(const gpu::GemmCall& call) override {
    return libraries_.PlanGemm(call);
  }
  absl::StatusOr<Kernel> PlanAttention(const gpu::AttentionCall& call) override {
    return libraries_.PlanAttention(call);
  }
  std::vector<gpu::ModulePtr> LoadModules(std::span<const gpu::ModuleSource> sources) override {
    return modules_->Get(compiler_, sources);
  }
  std::unique_ptr<Replayer> MakeReplayer() override {
    return MakeTestReplayer(modules_->counters());
  }

  const BackendInfo info_;
  TestDevice device_;
  PlainLibraries libraries_;
  const HostCompiler compiler_;
  const std::shared_ptr<gpu::ModuleCache> modules_;
};

}  // namespace
}  // namespace opwire::test

extern "C" bool OpwireOpenGpus(const char* build_id, const opwire::GpuOptions* options,
                               opwire::GpuInventory* inventory) {
  const char* variable = std::getenv("OPWIRE_TEST_GPU_FAULT");
  const std::string_view fault = variable == nullptr ? "" : variable;
  if (std::string_view(build_id) != opwire::kBuildId || fault == "other-build") return false;
  if (fault == "absent") {
    inventory->problem = "no test GPU is fitted";
    return true;
  }
  const uint64_t bytes = options->memory_limit > 0 ? options->memory_limit : uint64_t{6} << 30;
  const auto modules = std::make_shared<opwire::gpu::ModuleCache>(options->kernel_cache);
  for (const std::string_view own_fault : {fault, fault == "wrong-kernel" ? "" : fault}) {
    opwire::GpuSlot& slot = inventory->gpus.emplace_back();
    slot.problem = opwire::Guarded([&] {
                     slot.backend =
                         std::make_unique<opwire::test::TestBackend>(own_fault, bytes, modules);
                   }).message();
  }
  return true;
}
