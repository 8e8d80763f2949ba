#include "kernels/portable/portable.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/core/cancellation.h"
#include "kernels/portable/binding.h"

namespace opwire {
namespace portable {
namespace {

Kernel BindCopy(const Graph& graph, const Node& node) {
  const auto element_bytes = static_cast<int>(SizeOf(graph.values[node.outputs[0]].dtype));
  return {.name = "portable:copy",
          .run = [element_bytes,
                  passes = PlanCopy(graph, node, CopyFunction::kLanes)](const KernelArgs& args) {
            for (const auto& [input, plan] : passes) {
              Launch(args.stream, plan.points,
                     CopyFunction{input < 0 ? nullptr : args.inputs[input], args.outputs[0],
                                  element_bytes, plan.lattice, plan.layouts[0], plan.layouts[1]});
            }
          }};
}

Kernel BindIota(const TensorDesc& output) {
  return {.name = "portable:iota", .run = [output](const KernelArgs& args) {
            Launch(args.stream, output.elements(), IotaFunction{args.outputs[0], output.dtype});
          }};
}

template <typename Real>
Kernel BindMatMul(const Graph& graph, const Node& node, const MatMul& matmul) {
  const TensorDesc& output = graph.values[node.outputs[0]];
  const Shape& a = graph.values[node.inputs[0]].shape;
  const int rows = output.rank() - 2;
  const int columns = rows + 1;
  Shape strides[] = {BroadcastStrides(a), BroadcastStrides(graph.values[node.inputs[1]].shape),
                     Shape(output.rank(), 0)};
  if (matmul.transpose_a) std::swap(strides[0][rows], strides[0][columns]);
  if (matmul.transpose_b) std::swap(strides[1][rows], strides[1][columns]);
  strides[2][columns] = 1;

  MatMulFunction<Real> bound{.dtype = output.dtype,
                             .depth = a[matmul.transpose_a ? rows : columns],
                             .a_step = std::exchange(strides[0][columns], 0),
                             .b_step = std::exchange(strides[1][rows], 0)};
  const LatticePlan plan = PlanLattice(output.shape, strides, 1);
  bound.lattice = plan.lattice;
  bound.a_layout = plan.layouts[0];
  bound.b_layout = plan.layouts[1];
  bound.bias_layout = plan.layouts[2];
  return {.name = "portable:matmul", .run = [bound, count = plan.points](const KernelArgs& args) {
            MatMulFunction<Real> function = bound;
            function.a = args.inputs[0];
            function.b = args.inputs[1];
            function.bias = args.inputs.size() > 2 ? args.inputs[2] : nullptr;
            function.product = args.outputs[0];
            Launch(args.stream, count, function);
          }};
}

template <typename Real>
Kernel BindResample(const Graph& graph, const Node& node, const ResampleGeometry& geometry,
                    bool backward) {
  const TensorDesc& source = graph.values[node.inputs[0]];
  const TensorDesc& target = graph.values[node.outputs[0]];
  const ResampleFunction<Real> bound{
      .source_type = source.dtype,
      .target_type = target.dtype,
      .axis = {geometry, (backward ? target : source).shape[geometry.axis],
               (backward ? source : target).shape[geometry.axis]},
      .backward = backward,
      .inner = Divider(StridesOf(target.shape)[geometry.axis]),
      .target_size = Divider(target.shape[geometry.axis])};
  return {.name = backward ? "portable:resample_grad" : "portable:resample",
          .run = [bound, count = target.elements()](const KernelArgs& args) {
            ResampleFunction<Real> function = bound;
            function.source = args.inputs[0];
            function.target = args.outputs[0];
            Launch(args.stream, count, function);
          }};
}

template <typename Real>
Kernel BindArithmetic(const Graph& graph, const Node& node) {
  if (node.As<Map>() != nullptr) return FormulaKernels<Real>::BindMap(graph, node);
  if (node.As<Reduce>() != nullptr) return FormulaKernels<Real>::BindReduce(graph, node);
  if (const auto* matmul = node.As<MatMul>()) return BindMatMul<Real>(graph, node, *matmul);
  if (const auto* resample = node.As<Resample>()) {
    return BindResample<Real>(graph, node, resample->geometry, /*backward=*/false);
  }
  if (const auto* resample = node.As<ResampleGrad>()) {
    return BindResample<Real>(graph, node, resample->geometry, /*backward=*/true);
  }
  return BindWindow<Real>(graph, node);
}

bool WorksInF64(const Graph& graph, const Node& node) {
  if (const Formula* formula = FormulaOf(node)) return formula->working_type == DType::kF64;
  return graph.values[node.inputs[0]].dtype == DType::kF64 ||
         graph.values[node.outputs[0]].dtype == DType::kF64;
}

}  // namespace

void Launch(const IndexedCall& call, const KernelArgs& args) {
  IndexedTensors tensors{};
  std::ranges::copy(args.inputs, tensors.inputs);
  std::ranges::copy(args.outputs, tensors.outputs);
  std::vector<std::byte> arguments = call.arguments;
  std::memcpy(arguments.data(), &tensors, sizeof tensors);
  static_cast<PortableStream&>(args.stream)
      .Launch(call.function, call.index_count, arguments.data());
}

}  // namespace portable

void RunOnHost(int function, int64_t begin, int64_t end, const void* arguments) {
  portable::Functions::Visit(function, arguments, [&](const auto& body) {
    for (int64_t index = begin; index < end && !IsCancelled(); ++index) body(index);
  });
}

Kernel BindPortable(const Graph& graph, const Node& node) {
  if (node.As<Copy>() != nullptr) return portable::BindCopy(graph, node);
  if (node.As<Iota>() != nullptr) return portable::BindIota(graph.values[node.outputs[0]]);
  constexpr int64_t kMaxRunLength = 2048;
  if (auto call = portable::PlanAxisCall(graph, node, kMaxRunLength)) {
    return {.name = absl::StrCat("portable:", call->name),
            .run = [call = *call](const KernelArgs& args) { portable::Launch(call, args); }};
  }
  if (HasIntegerFormula(node)) return portable::FormulaKernels<int64_t>::BindMap(graph, node);
  return portable::WorksInF64(graph, node) ? portable::BindArithmetic<double>(graph, node)
                                           : portable::BindArithmetic<float>(graph, node);
}

}  // namespace opwire
