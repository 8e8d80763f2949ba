#include "kernels/ir/formula_writer.h"

#include <algorithm>

namespace opwire {

FormulaWriter::Handle FormulaWriter::Intern(const Entry& entry) {
  const auto found = std::ranges::find(entries_, entry) - entries_.begin();
  if (found == entries_.size()) entries_.push_back(entry);
  return static_cast<Handle>(found);
}

FormulaWriter::Handle FormulaWriter::Input(ValueId value) { return Intern({.value = value}); }

FormulaWriter::Handle FormulaWriter::Apply(Function function, absl::Span<const Handle> operands,
                                           double constant) {
  // -0 compares equal to 0, here and in the plan cache, so only one of them may exist.
  Entry entry{.function = function, .constant = constant + 0.0};
  std::ranges::copy(operands, entry.operands);
  return Intern(entry);
}

FormulaWriter::Handles FormulaWriter::Inline(const Formula& formula,
                                             absl::Span<const Handle> inputs) {
  absl::InlinedVector<Handle, 16> slots(inputs.begin(), inputs.end());
  for (const Instruction& instruction : formula.code) {
    Handles operands;
    for (int i = 0; i < OperandCount(instruction.function); ++i) {
      operands.push_back(slots[instruction.operands[i]]);
    }
    slots.push_back(Apply(instruction.function, operands, instruction.constant));
  }
  Handles results;
  for (const uint8_t slot : formula.results) results.push_back(slots[slot]);
  return results;
}

std::optional<FormulaWriter::Written> FormulaWriter::Finish(
    DType working_type, absl::Span<const Handle> results) const {
  absl::InlinedVector<bool, 16> needed(entries_.size(), false);
  for (const Handle result : results) needed[result] = true;
  for (size_t i = entries_.size(); i-- > 0;) {
    for (int j = 0; needed[i] && j < OperandCount(entries_[i].function); ++j) {
      needed[entries_[i].operands[j]] = true;
    }
  }

  Written written{.formula = {.working_type = working_type}};
  Formula& formula = written.formula;
  absl::InlinedVector<uint8_t, 16> slots(entries_.size());
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (!needed[i] || entries_[i].value < 0) continue;
    slots[i] = formula.inputs++;
    written.inputs.push_back(entries_[i].value);
  }
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    if (!needed[i] || entry.value >= 0) continue;
    slots[i] = formula.inputs + formula.code.size();
    Instruction instruction{.function = entry.function, .constant = entry.constant};
    for (int j = 0; j < OperandCount(entry.function); ++j) {
      instruction.operands[j] = slots[entry.operands[j]];
    }
    formula.code.push_back(instruction);
  }
  for (const Handle result : results) formula.results.push_back(slots[result]);

  if (formula.inputs > kMaxFormulaInputs || formula.code.size() > kMaxFormulaInstructions ||
      results.size() > kMaxFormulaResults) {
    return std::nullopt;
  }
  return written;
}

}  // namespace opwire
