#include "kernels/cpu/formula/pattern.h"

#include <utility>

namespace opwire::cpu {
namespace {

// Whether `slot` computes `term`, once the pattern's roles are bound to the formula's inputs.
bool Matches(const Expr::Term& term, const Formula& formula, uint8_t slot, ByRole<uint8_t>& bound) {
  if (term.value || slot < formula.inputs) {
    if (!term.value || slot >= formula.inputs) return false;
    const uint8_t earlier = std::exchange(bound[term.value->id], slot);
    return earlier == kUnusedRole || earlier == slot;
  }
  const Instruction& instruction = formula.code[slot - formula.inputs];
  if (instruction.function != term.function || instruction.constant != term.constant) return false;
  for (size_t i = 0; i < term.operands.size(); ++i) {
    if (!Matches(*term.operands[i], formula, instruction.operands[i], bound)) return false;
  }
  return true;
}

}  // namespace

const ByRole<Expr>& Placeholders() {
  static const auto* const kPlaceholders =
      []<ValueId... kRole>(std::integer_sequence<ValueId, kRole...>) {
        return new ByRole<Expr>{Expr(Value{{}, kRole})...};
      }(std::make_integer_sequence<ValueId, kRoleCount>());
  return *kPlaceholders;
}

std::optional<ByRole<uint8_t>> MatchResults(absl::Span<const Expr> results,
                                            const Formula& formula) {
  if (formula.working_type != DType::kF32 || formula.results.size() != results.size()) {
    return std::nullopt;
  }
  ByRole<uint8_t> bound;
  bound.fill(kUnusedRole);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!Matches(results[i].term(), formula, formula.results[i], bound)) return std::nullopt;
  }
  return bound;
}

}  // namespace opwire::cpu
