#include "kernels/gpu/codegen/formula_emitter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <format>
#include <iterator>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "kernels/gpu/codegen/launch.h"

namespace opwire::gpu {
namespace {

using Role = GroupMember::Role;

template <typename... Arguments>
void AppendLine(std::string& text, std::format_string<Arguments...> format,
                Arguments&&... arguments) {
  std::format_to(std::back_inserter(text), format, std::forward<Arguments>(arguments)...);
  text += '\n';
}

// Consecutive members over the same axes share one unrolled loop, with their loads before it and
// their stores after it.
class Emitter {
 public:
  Emitter(const Graph& graph, const FormulaGroup& group, int first_tensor)
      : graph_(graph), group_(group), first_tensor_(first_tensor) {}

  EmittedGroup Run() && {
    if (group_.is_row) {
      EmitRow();
    } else if (group_.reduced_axes != 0) {
      EmitReduction();
    } else {
      for (const GroupMember& member : group_.members) EmitMember(member);
      CloseLoop();
    }
    result_.compute =
        std::format("template <typename Space> static void Compute(Space& space) {{\n{}{}}}\n",
                    prologue_, text_);
    return std::move(result_);
  }

 private:
  struct Accumulator {
    const GroupMember* member;
    size_t output;
    int index;
  };

  void EmitRow() {
    // All of a row's loads are in flight before its first reduction waits for one.
    absl::flat_hash_set<ValueId> computed;
    for (const GroupMember& member : group_.members) {
      for (const GroupOperand& input : member.inputs) {
        if (input.axes == group_.GetAllAxes() && !computed.contains(input.id)) Load(input);
      }
      for (const GroupOperand& output : member.outputs) computed.insert(output.id);
    }
    for (const GroupMember& member : group_.members) {
      const bool is_pending = std::ranges::any_of(member.inputs, [&](const GroupOperand& input) {
        return std::ranges::any_of(pending_, [&](const Accumulator& accumulator) {
          return accumulator.member->outputs[accumulator.output].id == input.id;
        });
      });
      if (is_pending) EmitPendingResults();
      EmitMember(member);
    }
    EmitPendingResults();
    CloseLoop();
    text_ = std::format("for (; space.HasTile(); space.Advance()) {{\n{}}}\n{}", text_, epilogue_);
  }

  void EmitReduction() {
    for (const GroupMember& member : group_.members) {
      if (member.role != Role::kResult) EmitMember(member);
    }
    CloseLoop();
    text_ = std::format(
        "if (space.HasTile()) {{\n{}do {{\n{}space.Advance();\n}} while (space.HasTile());\n}}\n",
        invariant_loads_, text_);
    loaded_.clear();
    is_last_pass_ = true;
    EmitPendingResults();
    for (const GroupMember& member : group_.members) {
      if (member.role == Role::kResult) EmitMember(member);
    }
    CloseLoop();
  }

  void EmitMember(const GroupMember& member) {
    OpenLoop(member.role == Role::kResult);
    const DType working_type = member.GetWorkingType(graph_);
    const std::vector<std::string> results = EmitFormula(member, working_type);
    for (const auto [i, value] : std::views::enumerate(results)) {
      if (member.role == Role::kReduction) {
        AppendLine(loop_, "space.Accumulate(a{}, item, lane, {});", DeclareAccumulator(member, i),
                   value);
      } else if (member.role == Role::kColumnSum) {
        const int name = name_count_++;
        AppendLine(prologue_, "TileOf<Space, {}, {}> c{} = {{}};", FormatReal(working_type),
                   group_.reduced_axes, name);
        AppendLine(loop_, "space.AccumulateColumn(c{}, item, lane, {});", name, value);
        AppendLine(epilogue_, "space.template StoreColumnSums<{}>({}, c{});",
                   FormatType(working_type), AddTensor(member.outputs[i].id, true), name);
      } else {
        Assign(member.outputs[i], working_type, value);
      }
    }
  }

  // Returns the names of the results; for Moments, that of its input.
  std::vector<std::string> EmitFormula(const GroupMember& member, DType working_type) {
    std::vector<std::string> slots;
    const auto define = [&](const std::string& value) {
      slots.push_back(std::format("s{}", name_count_++));
      AppendLine(loop_, "const {} {} = {};", FormatReal(working_type), slots.back(), value);
    };
    for (const GroupOperand& input : member.inputs) define(FormatRead(input, working_type));
    const Formula* formula = member.GetFormula();
    if (formula == nullptr) return slots;
    const auto get_slot = std::views::transform([&](uint8_t slot) { return slots[slot]; });
    for (const auto& [function, operands, constant] : formula->code) {
      define(function == Function::kConstant
                 ? FormatConstant(constant, working_type)
                 : std::format("Apply<Function({})>({})", std::to_underlying(function),
                               absl::StrJoin(std::span(operands, OperandCount(function)) |
                                                 get_slot | std::ranges::to<std::vector>(),
                                             ", ")));
    }
    return formula->results | get_slot | std::ranges::to<std::vector>();
  }

  std::string FormatConstant(double value, DType working_type) {
    if (value == 0 || value == 1) return value == 0 ? "0" : "1";
    uint64_t& bits = result_.constants.emplace_back();
    StoreElement(&bits, working_type, 0, value);
    return std::format("space.operands.constants[{}].{}", result_.constants.size() - 1,
                       NameOf(working_type));
  }

  // A value that never reaches memory is rounded as if it had, so fusing changes no bit.
  std::string FormatRead(const GroupOperand& input, DType working_type) {
    if (const auto found = computed_.find(input.id); found != computed_.end()) {
      return std::format("ReadAs<{}, {}>(v{}(item, lane))", FormatReal(working_type),
                         FormatType(graph_.values[input.id].dtype), found->second);
    }
    return std::format("Read<{}>(v{}, item, lane)", FormatReal(working_type), Load(input));
  }

  int Load(const GroupOperand& input) {
    const auto [entry, is_new] = loaded_.try_emplace({input.id, input.axes}, name_count_);
    if (!is_new) return entry->second;
    const bool is_invariant = !group_.is_row && !is_last_pass_ && group_.reduced_axes != 0 &&
                              (input.axes & group_.reduced_axes) == 0;
    AppendLine(is_invariant ? invariant_loads_ : text_, "const auto v{} = Load{}<{}, {}>(space{});",
               name_count_++, input.is_iota ? "Iota" : "",
               FormatType(graph_.values[input.id].dtype), input.axes,
               input.is_iota ? "" : std::format(", {}", AddTensor(input.id, false)));
    return entry->second;
  }

  void Assign(const GroupOperand& output, DType working_type, const std::string& value) {
    const int name = computed_[output.id] = name_count_++;
    AppendLine(text_, "TileOf<Space, {}, {}> v{};", FormatReal(working_type), output.axes, name);
    AppendLine(loop_, "v{}(item, lane) = {};", name, value);
    if (!output.is_stored) return;
    AppendLine(stores_, "Store<{}, {}>(space, {}, v{});",
               FormatType(graph_.values[output.id].dtype), output.axes, AddTensor(output.id, true),
               name);
  }

  size_t AddTensor(ValueId id, bool is_output) {
    result_.tensors.push_back({id, is_output, is_last_pass_});
    return first_tensor_ + result_.tensors.size() - 1;
  }

  int DeclareAccumulator(const GroupMember& member, size_t output) {
    const auto* reduce = std::get_if<Reduce>(&member.primitive);
    const char* kind = "Moments";
    if (reduce != nullptr) kind = reduce->kind == Reduce::Kind::kSum ? "Sum" : "Max";
    const DType working_type = member.GetWorkingType(graph_);
    result_.max_accumulator_bytes =
        std::max<int>(result_.max_accumulator_bytes,
                      SizeOf(working_type) * (reduce != nullptr ? 1 : kMomentsFields));
    const int index = result_.accumulator_count++;
    AppendLine(
        group_.is_row ? text_ : prologue_,
        "auto a{} = MakeAccumulators<typename Space::template Accumulators<{}Accumulator<{}>>>();",
        index, kind, FormatReal(working_type));
    pending_.push_back({&member, output, index});
    return index;
  }

  void EmitPendingResults() {
    if (pending_.empty()) return;
    CloseLoop();
    for (const Accumulator& accumulator : pending_) {
      AppendLine(text_, "space.Reduce(a{0}, {0});", accumulator.index);
    }
    if (!group_.is_row) AppendLine(text_, "if (!space.HasResults()) return;");
    OpenLoop(/*is_over_results=*/true);
    for (const auto& [member, output, index] : std::exchange(pending_, {})) {
      const DType working_type = member->GetWorkingType(graph_);
      if (const auto* reduce = std::get_if<Reduce>(&member->primitive)) {
        const double divisor = reduce->kind == Reduce::Kind::kSum ? reduce->divisor : 1;
        Assign(
            member->outputs[output], working_type,
            std::format("a{}(0, lane).total / {}", index, FormatConstant(divisor, working_type)));
        continue;
      }
      for (const auto [moment, name] :
           std::views::zip(member->outputs, std::array{"Pivot", "Offset", "Variance"})) {
        Assign(moment, working_type, std::format("a{}(0, lane).Get{}()", index, name));
      }
    }
  }

  void OpenLoop(bool is_over_results) {
    if (is_over_results != is_over_results_) CloseLoop();
    is_over_results_ = is_over_results;
  }

  void CloseLoop() {
    if (loop_.empty()) return;
    text_ += std::format("OPWIRE_FOR_EACH_{} {{\n{}}}\n{}", is_over_results_ ? "RESULT" : "ELEMENT",
                         std::exchange(loop_, {}), std::exchange(stores_, {}));
  }

  const Graph& graph_;
  const FormulaGroup& group_;
  const int first_tensor_;
  EmittedGroup result_;
  std::string prologue_;  // before the loop over tiles
  std::string invariant_loads_;
  std::string text_;
  std::string loop_;  // the body of the open loop, which follows text_
  std::string stores_;
  std::string epilogue_;
  bool is_over_results_ = false;
  bool is_last_pass_ = false;
  int name_count_ = 0;
  absl::flat_hash_map<std::pair<ValueId, AxisSet>, int> loaded_;
  absl::flat_hash_map<ValueId, int> computed_;
  std::vector<Accumulator> pending_;  // not yet combined across threads
};

}  // namespace

EmittedGroup EmitGroup(const Graph& graph, const FormulaGroup& group, int first_tensor) {
  return Emitter(graph, group, first_tensor).Run();
}

}  // namespace opwire::gpu
