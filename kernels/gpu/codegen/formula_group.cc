#include "kernels/gpu/codegen/formula_group.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "kernels/graph/kernel.h"

namespace opwire::gpu {
namespace {

using Role = GroupMember::Role;

// These bound a kernel's registers and its compile time.
constexpr size_t kMaxInstructions = 160;
constexpr size_t kMaxTensors = 40;
constexpr size_t kMaxDenseInputs = 6;
constexpr size_t kMaxRowDenseInputs = 4;
constexpr size_t kMaxLoopAccumulators = 4;
constexpr int64_t kMaxColumnSumLength = 8192;

Formula MakePassThrough(DType dtype, size_t value_count) {
  Formula formula{.working_type = WorkingType(dtype)};
  while (formula.inputs < value_count) formula.results.push_back(formula.inputs++);
  return formula;
}

bool FitsRegisters(const FormulaGroup& group, DType working_type) {
  const bool is_innermost = (group.reduced_axes & group.GetInnermostAxis()) != 0;
  const int64_t max_length = is_innermost ? 16384 : 512;
  return group.CountElements(group.reduced_axes) <=
         max_length / (working_type == DType::kF64 ? 4 : 1);
}

// A node as a group of its own, over the axes of its domain that have more than one element.
FormulaGroup MakeGroup(const Graph& graph, const Node& node) {
  const Shape domain = graph.Domain(node);
  FormulaGroup group{.domain = domain | std::views::filter([](int64_t size) { return size > 1; }) |
                               std::ranges::to<Shape>()};
  const auto make_operand = [&](ValueId id) {
    GroupOperand operand{.id = id, .axes = group.domain.empty() ? 1U : 0U};
    AxisSet bit = 1;
    for (const auto [size, own_size] : std::views::zip(domain, graph.values[id].shape)) {
      if (own_size > 1) operand.axes |= bit;
      if (size > 1) bit *= 2;
    }
    return operand;
  };
  GroupMember member{node.As<Map>() != nullptr ? Role::kElement : Role::kReduction, node.primitive};
  for (const ValueId id : node.inputs) member.inputs.push_back(make_operand(id));
  for (const ValueId id : node.outputs) member.outputs.push_back(make_operand(id));
  if (group.domain.empty()) group.domain = {1};
  group.reduced_axes = group.GetAllAxes() & ~member.outputs[0].axes;
  group.members.push_back(std::move(member));
  return group;
}

// Renumbers the axes of a Map over the group's kept axes. False if it is over others.
bool MoveToKeptAxes(const FormulaGroup& group, const Shape& domain, GroupMember& member) {
  Shape kept;
  absl::InlinedVector<AxisSet, kMaxRank> bits;
  for (size_t axis = 0; axis < group.domain.size(); ++axis) {
    if ((group.reduced_axes >> axis & 1) != 0) continue;
    kept.push_back(group.domain[axis]);
    bits.push_back(AxisSet{1} << axis);
  }
  if ((kept.empty() ? Shape{1} : kept) != domain) return false;
  const auto renumber = [&](GroupOperand& operand) {
    const AxisSet own_axes = std::exchange(operand.axes, 0);
    for (size_t i = 0; i < bits.size(); ++i) operand.axes |= (own_axes >> i & 1) * bits[i];
  };
  std::ranges::for_each(member.inputs, renumber);
  std::ranges::for_each(member.outputs, renumber);
  member.role = Role::kResult;
  return true;
}

bool IsWithinLimits(const FormulaGroup& group) {
  absl::flat_hash_set<ValueId> tensors;
  size_t instruction_count = 0;
  size_t dense_count = 0;
  size_t accumulator_count = 0;
  DType working_type = DType::kF32;
  for (const GroupMember& member : group.members) {
    const Formula* formula = member.GetFormula();
    if (formula == nullptr && group.is_row) return false;
    if (formula != nullptr && formula->working_type != DType::kF32 &&
        member.role != Role::kResult) {
      working_type = DType::kF64;
    }
    instruction_count += 1 + (formula != nullptr ? formula->code.size() : 0);
    if (member.role == Role::kReduction) accumulator_count += member.outputs.size();
    for (const GroupOperand& input : member.inputs) {
      if (tensors.insert(input.id).second && input.axes == group.GetAllAxes()) ++dense_count;
    }
    for (const GroupOperand& output : member.outputs) tensors.insert(output.id);
  }
  return instruction_count <= kMaxInstructions && tensors.size() <= kMaxTensors &&
         (group.is_row
              ? dense_count <= kMaxRowDenseInputs && FitsRegisters(group, working_type)
              : dense_count <= kMaxDenseInputs && accumulator_count <= kMaxLoopAccumulators);
}

// Each node joins the last group that it depends on, a later one that reads the same large
// tensor, or a row group just before it. It then runs earlier than it would have, and never before
// its inputs exist.
class Grouper {
 public:
  Grouper(const Graph& graph, const std::vector<ValueId>& owners)
      : graph_(graph), owners_(owners), values_(graph.values.size()) {}

  std::vector<WorkItem> Run() && {
    for (const Node& node : graph_.nodes) {
      if (!NeedsKernel(graph_, node)) continue;
      if (node.As<Iota>() != nullptr) {
        AddIota(node.outputs[0]);
      } else if (FormulaOf(node) != nullptr || node.As<Moments>() != nullptr) {
        AddFormula(MakeGroup(graph_, node));
      } else {
        for (const ValueId id : node.inputs) values_[owners_[id]].is_stored = true;
        for (const ValueId id : node.outputs) values_[id].producer = std::ssize(items_);
        items_.emplace_back(node);
      }
    }
    for (const ValueId root : graph_.Roots()) values_[owners_[root]].is_stored = true;
    std::erase_if(items_, [&](WorkItem& item) {
      auto* group = std::get_if<FormulaGroup>(&item);
      return group != nullptr && !MarkStoredOutputs(*group);
    });
    return std::move(items_);
  }

 private:
  struct ValueState {
    int64_t producer = -1;     // an index into items_
    int64_t last_reader = -1;  // among the groups that read it along their whole domain
    AxisSet axes = 0;          // in its producer
    bool is_iota = false;
    bool is_column_sum = false;
    bool follows_reduction = false;  // in its producer
    bool is_stored = false;
  };

  // Formulas compute it, so this group is dropped unless something else reads it.
  void AddIota(ValueId id) {
    const TensorDesc& desc = graph_.values[id];
    FormulaGroup group = MakeGroup(graph_, {Map{MakePassThrough(desc.dtype, 1)}, {id}, {id}});
    group.members[0].inputs[0].is_iota = values_[id].is_iota = true;
    items_.emplace_back(std::move(group));
  }

  void AddFormula(FormulaGroup single) {
    int64_t earliest = -1;
    for (GroupOperand& input : single.members[0].inputs) {
      input.id = owners_[input.id];
      input.is_iota = values_[input.id].is_iota;
      earliest = std::max(earliest, values_[input.id].producer);
    }
    if (earliest >= 0 && TryJoin(earliest, single)) return;
    for (const GroupOperand& input : single.members[0].inputs) {
      const int64_t reader = values_[input.id].last_reader;
      if (reader > earliest && input.axes == single.GetAllAxes() && TryJoin(reader, single)) return;
    }
    // A gradient's first node may read only dy, though the next one needs the whole row again.
    const int64_t last = std::ssize(items_) - 1;
    const auto* last_group = last > earliest ? std::get_if<FormulaGroup>(&items_[last]) : nullptr;
    if (last_group != nullptr && last_group->is_row && TryJoin(last, single)) return;
    items_.emplace_back(std::move(single));
    RecordLastMember(std::ssize(items_) - 1, /*follows_reduction=*/false);
  }

  bool TryJoin(int64_t index, const FormulaGroup& single) {
    auto* group = std::get_if<FormulaGroup>(&items_[index]);
    if (group == nullptr) return false;
    GroupMember member = single.members[0];
    const bool follows_reduction = std::ranges::any_of(member.inputs, [&](const auto& input) {
      return values_[input.id].producer == index && values_[input.id].follows_reduction;
    });
    if (single.domain != group->domain) {
      if (member.role != Role::kElement || !(follows_reduction || group->is_row) ||
          !MoveToKeptAxes(*group, single.domain, member)) {
        return false;
      }
    } else if (member.role == Role::kReduction && group->reduced_axes != 0 &&
               group->reduced_axes != single.reduced_axes) {
      if (!CanSumColumns(*group, single)) return false;
      member.role = Role::kColumnSum;
    }
    for (const GroupOperand& input : member.inputs) {
      const ValueState& value = values_[input.id];
      if (value.producer == index && (value.axes != input.axes || value.is_column_sum))
        return false;
    }

    const auto saved = std::pair(group->reduced_axes, group->is_row);
    if (member.role == Role::kReduction) group->reduced_axes = single.reduced_axes;
    group->is_row |= follows_reduction && member.role != Role::kResult;
    group->members.push_back(std::move(member));
    if (!IsWithinLimits(*group)) {
      group->members.pop_back();
      std::tie(group->reduced_axes, group->is_row) = saved;
      return false;
    }
    RecordLastMember(index, follows_reduction);
    return true;
  }

  static bool CanSumColumns(const FormulaGroup& group, const FormulaGroup& single) {
    const auto* reduce = std::get_if<Reduce>(&single.members[0].primitive);
    // The rows are the trailing axes, and the sum is over all the leading ones.
    const AxisSet leading = single.reduced_axes;
    return group.is_row && reduce != nullptr && reduce->kind == Reduce::Kind::kSum &&
           reduce->formula.results.size() <= 2 && (leading & (leading + 1)) == 0 &&
           (leading ^ group.reduced_axes) == group.GetAllAxes() &&
           group.CountElements(group.reduced_axes) <= kMaxColumnSumLength &&
           !std::ranges::contains(group.members, Role::kColumnSum, &GroupMember::role);
  }

  void RecordLastMember(int64_t index, bool follows_reduction) {
    const auto& group = std::get<FormulaGroup>(items_[index]);
    const GroupMember& member = group.members.back();
    for (const GroupOperand& input : member.inputs) {
      if (input.is_iota) continue;
      ValueState& value = values_[input.id];
      value.is_stored |= value.producer != index;
      if (input.axes == group.GetAllAxes()) value.last_reader = std::max(value.last_reader, index);
    }
    for (const GroupOperand& output : member.outputs) {
      values_[output.id] = {
          .producer = index,
          .axes = output.axes,
          .is_column_sum = member.role == Role::kColumnSum,
          .follows_reduction = follows_reduction || member.role != Role::kElement};
    }
  }

  // False if the group has nothing to store.
  bool MarkStoredOutputs(FormulaGroup& group) const {
    bool stores_any = false;
    for (GroupMember& member : group.members) {
      for (GroupOperand& output : member.outputs) {
        stores_any |= output.is_stored = values_[output.id].is_stored;
      }
    }
    return stores_any;
  }

  const Graph& graph_;
  const std::vector<ValueId>& owners_;
  std::vector<ValueState> values_;
  std::vector<WorkItem> items_;
};

}  // namespace

const Formula* GroupMember::GetFormula() const {
  if (const auto* map = std::get_if<Map>(&primitive)) return &map->formula;
  const auto* reduce = std::get_if<Reduce>(&primitive);
  return reduce != nullptr ? &reduce->formula : nullptr;
}

DType GroupMember::GetWorkingType(const Graph& graph) const {
  const Formula* formula = GetFormula();
  return formula != nullptr ? formula->working_type : WorkingType(graph.values[inputs[0].id].dtype);
}

int64_t FormulaGroup::CountElements(AxisSet axes) const {
  int64_t count = 1;
  for (size_t axis = 0; axis < domain.size(); ++axis) {
    if ((axes >> axis & 1) != 0) count *= domain[axis];
  }
  return count;
}

std::vector<WorkItem> GroupFormulas(const Graph& graph, const std::vector<ValueId>& owners) {
  return Grouper(graph, owners).Run();
}

bool FitsRowKernel(const Graph& graph, const Node& node) {
  return FitsRegisters(MakeGroup(graph, node), WorkingType(graph.values[node.inputs[0]].dtype));
}

FormulaGroup MakeSumGroup(const Graph& graph, const ValueIds& inputs, const ValueIds& outputs,
                          Shape domain, AxisSet reduced_axes, double divisor) {
  FormulaGroup group{.domain = std::move(domain), .reduced_axes = reduced_axes};
  GroupMember member{Role::kReduction, Reduce{.formula = MakePassThrough(
                                                  graph.values[inputs[0]].dtype, inputs.size()),
                                              .divisor = divisor}};
  for (const ValueId id : inputs) member.inputs.push_back({id, group.GetAllAxes()});
  for (const ValueId id : outputs)
    member.outputs.push_back({id, group.GetAllAxes() ^ reduced_axes});
  group.members.push_back(std::move(member));
  return group;
}

void CollapseAxes(FormulaGroup& group) {
  std::vector<AxisSet*> sets = {&group.reduced_axes};
  for (GroupMember& member : group.members) {
    for (GroupOperand& operand : member.inputs) sets.push_back(&operand.axes);
    for (GroupOperand& operand : member.outputs) sets.push_back(&operand.axes);
  }
  for (size_t axis = group.domain.size() - 1; axis > 0; --axis) {
    const auto differs = [&](const AxisSet* set) {
      return ((*set >> axis ^ *set >> (axis - 1)) & 1) != 0;
    };
    if (std::ranges::any_of(sets, differs)) continue;
    group.domain[axis - 1] *= group.domain[axis];
    group.domain.erase(group.domain.begin() + axis);
    const AxisSet outer = (AxisSet{1} << axis) - 1;
    for (AxisSet* set : sets) *set = (*set & outer) | (*set >> 1 & ~outer);
  }
}

}  // namespace opwire::gpu
