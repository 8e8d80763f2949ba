#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/portable/binding.h"

namespace opwire::portable {
namespace {

// What one index of a reduction adds up. It bounds the rounding error of a pass.
constexpr int64_t kTermsPerPart = 64;

Reduction Describe(const Graph& graph, const Node& node) {
  Reduction work{.reduce = {.formula = *FormulaOf(node)},
                 .domain = graph.Domain(node),
                 .kept = graph.values[node.outputs[0]].shape};
  for (const ValueId id : node.inputs) work.inputs.push_back(graph.values[id]);
  for (const ValueId id : node.outputs) work.output_types.push_back(graph.values[id].dtype);
  return work;
}

template <typename Real>
Real ConvertConstant(double constant) {
  Real converted;
  StoreElement(&converted, kTypeOf<Real>, 0, constant);
  return converted;
}

template <typename Real>
void Program(Interpreter<Real>& interpreter, const Reduction& work, const LatticePlan& plan) {
  const Formula& formula = work.reduce.formula;
  interpreter.lattice = plan.lattice;
  interpreter.input_count = formula.inputs;
  for (int i = 0; i < formula.inputs; ++i) {
    interpreter.inputs[i] = {nullptr, work.inputs[i].dtype, plan.layouts[i]};
  }
  for (const auto& [function, operands, constant] : formula.code) {
    interpreter.code[interpreter.operation_count++] = {
        function, {operands[0], operands[1], operands[2]}, ConvertConstant<Real>(constant)};
  }
  interpreter.output_count = static_cast<int>(formula.results.size());
  for (int i = 0; i < interpreter.output_count; ++i) {
    interpreter.outputs[i] = {nullptr, work.output_types[i], formula.results[i]};
  }
}

template <typename Arguments>
void LaunchFormula(Arguments arguments, int64_t count, const KernelArgs& args) {
  for (size_t i = 0; i < args.inputs.size(); ++i) arguments.inputs[i].data = args.inputs[i];
  for (size_t i = 0; i < args.outputs.size(); ++i) arguments.outputs[i].data = args.outputs[i];
  Launch(args.stream, count, arguments);
}

Formula PassThrough(DType working_type, size_t values) {
  Formula formula{.working_type = working_type};
  while (formula.inputs < values) formula.results.push_back(formula.inputs++);
  return formula;
}

LatticePlan PlanKeptAxesFirst(const Reduction& work, int lanes) {
  std::vector<int> order(work.domain.size());
  for (int axis = 0; axis < order.size(); ++axis) order[axis] = axis;
  const auto reduced =
      std::ranges::stable_partition(order, [&](int axis) { return work.kept[axis] != 1; });
  const auto reorder = [&](const Shape& values) {
    Shape reordered;
    for (const int axis : order) reordered.push_back(values[axis]);
    return reordered;
  };
  std::vector<Shape> strides;
  strides.reserve(work.inputs.size());
  for (const TensorDesc& input : work.inputs) {
    strides.push_back(reorder(BroadcastStrides(input.shape)));
  }
  return PlanLattice(reorder(work.domain), strides, lanes,
                     static_cast<int>(order.size() - reduced.size()));
}

bool ReducesInnermostAxis(const Reduction& work) {
  for (size_t axis = work.domain.size(); axis-- > 0;) {
    if (work.domain[axis] != 1) return work.kept[axis] == 1;
  }
  return false;
}

}  // namespace

Reduction SumOf(const TensorDesc& input, const TensorDesc& output, double divisor) {
  return {.reduce = {.formula = PassThrough(WorkingType(input.dtype), 1), .divisor = divisor},
          .inputs = {input},
          .output_types = {output.dtype},
          .domain = input.shape,
          .kept = output.shape};
}

template <typename Real>
Kernel FormulaKernels<Real>::BindMap(const Graph& graph, const Node& node) {
  const Reduction work = Describe(graph, node);
  std::vector<Shape> strides;
  strides.reserve(work.inputs.size() + 1);
  for (const TensorDesc& input : work.inputs) strides.push_back(BroadcastStrides(input.shape));
  strides.push_back(BroadcastStrides(work.kept));
  const LatticePlan plan = PlanLattice(work.kept, strides, Lanes<Real>::kCount);

  MapFunction<Real> map{};
  Program(map, work, plan);
  map.output_layout = plan.layouts.back();
  return {.name = "portable:map", .run = [map, count = plan.points](const KernelArgs& args) {
            LaunchFormula(map, count, args);
          }};
}

template <typename Real>
Kernel FormulaKernels<Real>::BindReduce(const Graph& graph, const Node& node) {
  Reduction work = Describe(graph, node);
  work.reduce = *node.As<Reduce>();
  return BindReduction(work);
}

template <typename Real>
// NOLINTNEXTLINE(misc-no-recursion): each level is kTermsPerPart times smaller.
Kernel FormulaKernels<Real>::BindReduction(const Reduction& reduction) {
  constexpr int64_t kPointsPerPart = kTermsPerPart / Lanes<Real>::kCount;
  const LatticePlan plan = PlanKeptAxesFirst(reduction, Lanes<Real>::kCount);
  const int64_t results = ElementCount(reduction.kept);
  ReduceFunction<Real> pass{};
  Program(pass, reduction, plan);
  pass.points = plan.points / results;
  const int64_t parts = Divider(kPointsPerPart).Ceil(pass.points);
  const int64_t count = results * parts;
  pass.results = Divider(results);
  pass.parts = Divider(parts);
  pass.parts_adjacent = ReducesInnermostAxis(reduction);
  pass.is_max = reduction.reduce.kind == Reduce::Kind::kMax;
  pass.divisor = parts == 1 && !pass.is_max ? static_cast<Real>(reduction.reduce.divisor) : 1;
  if (parts == 1) {
    return {.name = "portable:reduce",
            .run = [pass, count](const KernelArgs& args) { LaunchFormula(pass, count, args); }};
  }

  // The parts go to the scratch, and reducing them is a smaller job of the same kind.
  const size_t outputs = reduction.output_types.size();
  for (auto& output : pass.outputs) output.dtype = kTypeOf<Real>;
  Reduction rest = reduction;
  rest.reduce.formula = PassThrough(kTypeOf<Real>, outputs);
  rest.domain = pass.parts_adjacent ? Shape{results, parts} : Shape{parts, results};
  rest.kept = pass.parts_adjacent ? Shape{results, 1} : Shape{1, results};
  rest.inputs.assign(outputs, {kTypeOf<Real>, rest.domain});
  Kernel kernel = BindReduction(rest);
  const size_t bytes = AlignUp(count * sizeof(Real));
  kernel.scratch_bytes += outputs * bytes;
  kernel.run = [pass, count, bytes, finish = std::move(kernel.run)](const KernelArgs& args) {
    absl::InlinedVector<void*, kMaxFormulaResults> sums;
    for (size_t i = 0; i < args.outputs.size(); ++i) sums.push_back(args.scratch + i * bytes);
    LaunchFormula(pass, count, {args.stream, args.inputs, sums});
    finish({args.stream,
            {sums.data(), sums.size()},
            args.outputs,
            args.scratch + sums.size() * bytes});
  };
  return kernel;
}

template struct FormulaKernels<float>;
template struct FormulaKernels<double>;
template Kernel FormulaKernels<int64_t>::BindMap(const Graph& graph, const Node& node);

}  // namespace opwire::portable
