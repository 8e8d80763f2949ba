#include <algorithm>
#include <bit>
#include <format>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "kernels/gpu/codegen/formula_emitter.h"
#include "kernels/gpu/codegen/kernels.h"

namespace opwire::gpu {
namespace {

using Role = GroupMember::Role;

// Fills the largest GPUs twice over. It does not depend on the GPU, so neither does a sum's order.
constexpr int64_t kTargetBlockCount = 1024;
// What one accumulator adds up in sequence, which bounds the rounding error of a pass.
constexpr int64_t kMaxSerialTerms = 256;

// What sets a group's tile. None of it depends on sizes.
struct Traits {
  int lanes = 1;  // make a 16-byte vector of the narrowest dense operand
  int dense_input_count = 0;
  int instruction_count = 0;  // for each element, weighted by their length in machine code
  bool has_f64 = false;
  bool has_innermost_operand = false;  // that varies along no other axis
};

Traits InspectGroup(const Graph& graph, const FormulaGroup& group) {
  Traits traits;
  absl::flat_hash_set<ValueId> seen;
  size_t element_bytes = sizeof(double);
  const auto visit = [&](const GroupOperand& operand, bool is_output) {
    if (!seen.insert(operand.id).second || (is_output && !operand.is_stored)) return;
    if (operand.axes != group.GetAllAxes()) {
      traits.has_innermost_operand |= operand.axes == group.GetInnermostAxis();
      return;
    }
    element_bytes = std::min(element_bytes, SizeOf(graph.values[operand.id].dtype));
    if (!is_output) ++traits.dense_input_count;
  };
  for (const GroupMember& member : group.members) {
    if (member.role == Role::kResult) continue;
    for (const GroupOperand& input : member.inputs) visit(input, false);
    for (const GroupOperand& output : member.outputs) visit(output, true);
    const Formula* formula = member.GetFormula();
    traits.has_f64 |= member.GetWorkingType(graph) != DType::kF32;
    if (formula == nullptr) continue;
    for (const Instruction& instruction : formula->code) {
      const bool is_long =
          IsTranscendental(instruction.function) || instruction.function == Function::kDivide;
      traits.instruction_count += is_long ? (traits.has_f64 ? 48 : 16) : 1;
    }
  }
  traits.lanes = static_cast<int>(kVectorBytes / element_bytes);
  // A block's accumulators, one for each lane, must fit 48 KiB of shared memory.
  if (group.reduced_axes != 0) traits.lanes = std::min(traits.lanes, traits.has_f64 ? 2 : 8);
  return traits;
}

// Keeps about 128 bytes of loads in flight for each thread, unless the code would grow too long.
int ChooseItemCount(const Traits& traits) {
  constexpr int kMaxUnrolledInstructions = 1536;
  const int items =
      std::min({4, 8 / std::max(traits.dense_input_count, 1), 32 / traits.lanes,
                kMaxUnrolledInstructions / (traits.lanes * (traits.instruction_count + 1))});
  return static_cast<int>(std::bit_floor<unsigned>(std::max(items, 1)));
}

// One group's kernel, which a reduction may launch several times.
class FormulaKernel {
 public:
  FormulaKernel(const Graph& graph, const FormulaGroup& group, int first_tensor = 0)
      : graph_(graph),
        group_(group),
        emitted_(EmitGroup(graph, group, first_tensor)),
        tensor_count_(first_tensor + emitted_.tensors.size()) {
    // An array cannot be empty.
    if (emitted_.constants.empty()) emitted_.constants.push_back(0);
  }

  const EmittedGroup& emitted() const { return emitted_; }

  // `name` is that of the template's header, and `settings` are its own members of Spec.
  void SetTemplate(const char* name, const char* type, int block_size, int items, int lanes,
                   const std::string& settings) {
    kernel_ = {.name = name,
               .header = std::format("{}.cuh", name),
               .type = std::format("{}<Spec>", type),
               .spec = std::format("using Index = {};\n"
                                   "static constexpr int kRank = {}, kReducedAxes = {}, "
                                   "kTensorCount = {}, kConstantCount = {}, kItems = {}, "
                                   "kLanes = {}, {};\n{}",
                                   FormatIndex(ElementCount(group_.domain)), group_.domain.size(),
                                   group_.reduced_axes, tensor_count_, emitted_.constants.size(),
                                   items, lanes, settings, emitted_.compute),
               .block_size = block_size};
  }

  // `partials` is set for a pass of a reduction: what it reads and what it writes, or -1 for each.
  PlannedStep MakeStep(const auto& grid, int64_t block_count,
                       std::optional<std::pair<ValueId, ValueId>> partials = {}) const {
    ArgumentList arguments;
    ValueIds operands[2];
    const auto append_tensor = [&](ValueId id, bool is_output) {
      if (id < 0) return arguments.AppendNull();
      arguments.AppendPointer(is_output, operands[is_output].size());
      operands[is_output].push_back(id);
    };
    arguments.Append(grid);
    for (const int64_t size : group_.domain) arguments.Append(Divider(size));
    if (partials) {
      append_tensor(partials->first, false);
      append_tensor(partials->second, true);
    }
    for (const auto& [id, is_output, is_used_last] : emitted_.tensors) {
      const bool is_used = !partials || (is_used_last ? partials->second : partials->first) < 0;
      append_tensor(is_used ? id : -1, is_output);
    }
    for (const uint64_t bits : emitted_.constants) arguments.Append(bits);
    return MakePlannedStep(graph_, {{kernel_, block_count, std::move(arguments)}}, operands[0],
                           operands[1]);
  }

 private:
  const Graph& graph_;
  const FormulaGroup& group_;
  EmittedGroup emitted_;
  size_t tensor_count_;
  KernelType kernel_;
};

PlannedStep PlanMap(const Graph& graph, const FormulaGroup& group, const Traits& traits) {
  const int items = ChooseItemCount(traits);
  const bool is_periodic = traits.has_innermost_operand && items > 1;
  FormulaKernel kernel(graph, group);
  kernel.SetTemplate("map", "MapKernel", kDefaultBlockSize, items, traits.lanes,
                     std::format("kIsPeriodic = {}", is_periodic));

  const int64_t element_count = ElementCount(group.domain);
  const bool is_aligned = group.domain.back() % traits.lanes == 0;
  int64_t thread_count = DivideUp(element_count, traits.lanes);
  int64_t stride = kDefaultBlockSize;
  if (is_aligned) {
    const int64_t period = is_periodic ? group.domain.back() / traits.lanes : 1;
    stride = DivideUp(stride, period) * period;
    thread_count = DivideUp(thread_count, items * stride) * stride;
  }
  return kernel.MakeStep(MapGrid{element_count, Divider(stride), is_aligned},
                         DivideUp(thread_count, kDefaultBlockSize));
}

// How the threads of a block, and the blocks, share one pass. The counts are in vectors.
ReduceGrid PlanReducePass(int64_t kept_count, int64_t reduced_count, bool reduces_innermost,
                          int items, int min_iterations) {
  const auto reduced_threads = static_cast<int64_t>(std::bit_ceil<uint64_t>(
      std::min<int64_t>(DivideUp(reduced_count, items), kDefaultBlockSize)));
  int64_t inner_threads = reduced_threads;
  if (!reduces_innermost) {
    // A narrow block writes few partial results, and 8 vectors are still a whole cache line.
    constexpr int64_t kLineVectors = 8;
    const bool takes_whole_rows = kept_count <= kWarpSize && kept_count % kLineVectors != 0;
    inner_threads =
        takes_whole_rows
            ? kept_count
            : std::min(kept_count, std::max(kLineVectors, kDefaultBlockSize / reduced_threads));
  }
  const int64_t outer_threads = kDefaultBlockSize / inner_threads;
  const int64_t kept_blocks =
      DivideUp(kept_count, reduces_innermost ? outer_threads : inner_threads);
  const int64_t iterations =
      DivideUp(reduced_count, items * (reduces_innermost ? inner_threads : outer_threads));
  // A second launch takes as long as several iterations.
  constexpr int64_t kMaxUnsplitIterations = 6;
  const int64_t useful_parts = iterations > kMaxUnsplitIterations ? iterations / min_iterations : 1;
  const int64_t part_count = std::max(std::min(kTargetBlockCount / kept_blocks, useful_parts),
                                      DivideUp(iterations * items, kMaxSerialTerms));
  return {.inner_threads = Divider(inner_threads),
          .kept_blocks = Divider(kept_blocks),
          .part_count = static_cast<int32_t>(part_count)};
}

// `source` holds partial results, or is -1.
void PlanReduce(Graph& graph, const FormulaGroup& group, const Traits& traits, ValueId source,
                std::vector<PlannedStep>& steps) {
  const int items = ChooseItemCount(traits);
  FormulaKernel kernel(graph, group, /*first_tensor=*/2);
  const EmittedGroup& emitted = kernel.emitted();
  kernel.SetTemplate("reduce", "ReduceKernel", kDefaultBlockSize, items, traits.lanes,
                     std::format("kPartialBytes = {}", emitted.max_accumulator_bytes));

  const bool reduces_innermost = (group.reduced_axes & group.GetInnermostAxis()) != 0;
  const int64_t kept_count = group.CountElements(~group.reduced_axes);
  int64_t reduced_count =
      source < 0 ? group.CountElements(group.reduced_axes) : graph.values[source].shape[1];
  do {
    const bool is_aligned = source < 0 && group.domain.back() % traits.lanes == 0;
    const int lanes = is_aligned ? traits.lanes : 1;
    // Partial results are few, so one more launch would cost more than it could save.
    const int min_iterations = source < 0 ? 2 : 32;
    ReduceGrid grid = PlanReducePass(kept_count / (reduces_innermost ? 1 : lanes),
                                     reduced_count / (reduces_innermost ? lanes : 1),
                                     reduces_innermost, items, min_iterations);
    grid.kept_count = kept_count;
    grid.reduced_count = std::exchange(reduced_count, grid.part_count);
    grid.is_aligned = is_aligned;
    grid.reads_partials = source >= 0;
    const ValueId target = grid.part_count == 1
                               ? -1
                               : AddPartials(graph, emitted.accumulator_count, grid.part_count,
                                             kept_count, emitted.max_accumulator_bytes);
    steps.push_back(kernel.MakeStep(grid, grid.kept_blocks.divisor() * grid.part_count,
                                    std::pair(std::exchange(source, target), target)));
  } while (source >= 0);
}

// NOLINTNEXTLINE(misc-no-recursion): the group that adds up column sums is no row group.
void PlanRow(Graph& graph, FormulaGroup& group, const Traits& traits,
             std::vector<PlannedStep>& steps) {
  constexpr int kMaxBlockSize = 512;
  const bool reduces_innermost = (group.reduced_axes & group.GetInnermostAxis()) != 0;
  const int64_t row_count = group.CountElements(~group.reduced_axes);
  const int64_t length = group.CountElements(group.reduced_axes);
  const auto capacity = static_cast<int>(std::bit_ceil<uint64_t>(length));
  const int thread_elements = (reduces_innermost ? 16 : 32) / (traits.has_f64 ? 4 : 1);
  const int lanes = std::min({traits.lanes, thread_elements, reduces_innermost ? capacity : 8});
  const int row_lanes = reduces_innermost ? lanes : 1;
  const int row_threads =
      std::clamp(capacity * (lanes / row_lanes) / thread_elements, 1, kMaxBlockSize);
  // Rows that are not innermost need neighbours in their block, so that loads are coalesced.
  const int block_size = std::clamp(row_threads * (reduces_innermost ? 1 : std::max(32 / lanes, 4)),
                                    128, kMaxBlockSize);
  const int block_rows = block_size / row_threads * (lanes / row_lanes);
  int64_t block_count = DivideUp(row_count, block_rows);

  std::optional<FormulaGroup> finish;
  const auto sum = std::ranges::find(group.members, Role::kColumnSum, &GroupMember::role);
  if (sum != group.members.end()) {
    constexpr int64_t kResidentThreads = 1 << 16;
    constexpr int64_t kMinRowsPerThread = 4;
    block_count = std::max(std::min(kResidentThreads / block_size, block_count / kMinRowsPerThread),
                           DivideUp(block_count, kMaxSerialTerms));
    const Shape shape = {std::min(block_count * block_rows, row_count), length};
    const Reduce& reduce = std::get<Reduce>(sum->primitive);
    ValueIds partials;
    ValueIds outputs;
    for (GroupOperand& output : sum->outputs) {
      partials.push_back(graph.AddValue({reduce.formula.working_type, shape}));
      outputs.push_back(std::exchange(output.id, partials.back()));
    }
    finish = MakeSumGroup(graph, partials, outputs, shape, /*reduced_axes=*/1, reduce.divisor);
  }

  FormulaKernel kernel(graph, group);
  kernel.SetTemplate(
      "row", "RowKernel", block_size, capacity / row_threads / row_lanes, lanes,
      std::format("kRowThreads = {}, kSumsColumns = {}", row_threads, finish.has_value()));
  steps.push_back(kernel.MakeStep(RowGrid{row_count, length, static_cast<int32_t>(block_count),
                                          group.domain.back() % lanes == 0},
                                  block_count));
  if (finish) PlanFormulaGroup(graph, *std::move(finish), steps);
}

}  // namespace

ValueId AddPartials(Graph& graph, int accumulator_count, int64_t part_count, int64_t kept_count,
                    int64_t accumulator_bytes) {
  return graph.AddValue(
      {DType::kU8, {accumulator_count, part_count, kept_count, accumulator_bytes}});
}

// NOLINTNEXTLINE(misc-no-recursion): as above.
void PlanFormulaGroup(Graph& graph, FormulaGroup group, std::vector<PlannedStep>& steps,
                      ValueId partials) {
  CollapseAxes(group);
  const Traits traits = InspectGroup(graph, group);
  if (group.is_row) return PlanRow(graph, group, traits, steps);
  if (group.reduced_axes != 0) return PlanReduce(graph, group, traits, partials, steps);
  steps.push_back(PlanMap(graph, group, traits));
}

}  // namespace opwire::gpu
