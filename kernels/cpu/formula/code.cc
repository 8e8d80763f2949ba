#include "kernels/cpu/formula/code.h"

#include <array>
#include <cmath>
#include <optional>
#include <vector>

namespace opwire::cpu {
namespace {

// The opcode that finds operand number `held` in the register, and the others, in order, in memory.
Opcode OpcodeOf(Function function, size_t held) {
  const auto by_position = [&](std::array<Opcode, 3> opcodes) { return opcodes[held]; };
  switch (function) {
    case Function::kNegate:
      return Opcode::kNegate;
    case Function::kRoundToF16:
      return Opcode::kRoundToF16;
    case Function::kRoundToBF16:
      return Opcode::kRoundToBF16;
    case Function::kAdd:
      return Opcode::kAdd;
    case Function::kSubtract:
      return by_position({Opcode::kSubtract, Opcode::kSubtractFrom});
    case Function::kMultiply:
      return Opcode::kMultiply;
    case Function::kDivide:
      return by_position({Opcode::kDivide, Opcode::kDivideInto});
    case Function::kMax:
      return Opcode::kMax;
    case Function::kMin:
      return Opcode::kMin;
    case Function::kLess:
      return by_position({Opcode::kLess, Opcode::kGreater});
    case Function::kLessEqual:
      return by_position({Opcode::kLessEqual, Opcode::kGreaterEqual});
    case Function::kEqual:
      return Opcode::kEqual;
    case Function::kMultiplyAdd:
      return by_position({Opcode::kMultiplyAdd, Opcode::kMultiplyAdd, Opcode::kAddProduct});
    case Function::kSelect:
      return by_position({Opcode::kSelect, Opcode::kKeepIf, Opcode::kReplaceIf});
    default:
      return OperandCount(function) == 1 ? Opcode::kCall
                                         : by_position({Opcode::kCallBinary, Opcode::kCallSwapped});
  }
}

struct Slot {
  Function function = Function::kConstant;
  absl::InlinedVector<uint8_t, 3> operands;
  double constant = 0;
  bool is_constant = false;
  // Stands for several instructions, and needs its last operand in the register.
  std::optional<Opcode> compound;
  int place = -1;  // once it is in memory
  int uses = 0;    // as an operand
  bool is_ordered = false;

  // The position of the operand that the register can supply, if it holds slot `held`.
  std::optional<size_t> PositionOf(int held) const {
    for (size_t i = compound ? operands.size() - 1 : 0; i < operands.size(); ++i) {
      if (operands[i] == held) return i;
    }
    return std::nullopt;
  }
};

// Finds what activations and their gradients are made of.
void FindCompound(const std::vector<Slot>& slots, Slot& slot) {
  if (slot.operands.size() < 2) return;
  const Slot& first = slots[slot.operands[0]];
  const Slot& second = slots[slot.operands[1]];
  if (!second.is_constant) return;
  if (slot.function == Function::kMin && first.function == Function::kMax &&
      slots[first.operands[1]].is_constant) {
    slot.operands = {first.operands[1], slot.operands[1], first.operands[0]};
    slot.compound = Opcode::kClamp;
  } else if (slot.function == Function::kSelect && first.function == Function::kLessEqual &&
             second.constant == 0) {
    slot.operands = {first.operands[0], first.operands[1], slot.operands[2]};
    slot.compound = Opcode::kZeroIfLessEqual;
  }
}

// Depth first, so that a value tends to be made just before it is used.
void Order(std::vector<Slot>& slots, int slot, std::vector<int>& order) {
  if (slots[slot].place >= 0 || slots[slot].is_ordered) return;
  slots[slot].is_ordered = true;
  for (const uint8_t operand : slots[slot].operands) {
    ++slots[operand].uses;
    Order(slots, operand, order);
  }
  order.push_back(slot);
}

}  // namespace

Code::Code(const Formula& formula, absl::Span<const Opcode> loads)
    : stores(formula.results.size()), places(formula.inputs + static_cast<int>(stores.size())) {
  std::vector<Slot> slots(formula.inputs);
  for (int i = 0; i < formula.inputs; ++i) slots[i].place = loads[i] == Opcode::kLoad ? i : -1;
  for (const Instruction& instruction : formula.code) {
    const size_t count = OperandCount(instruction.function);
    slots.push_back({instruction.function,
                     {instruction.operands, instruction.operands + count},
                     instruction.constant,
                     count == 0 && !std::isnan(instruction.constant)});
    FindCompound(slots, slots.back());
    if (count > 0) continue;
    slots.back().place = places++;
    constants.push_back({static_cast<uint8_t>(slots.back().place), instruction.constant});
  }
  std::vector<int> order;
  for (const uint8_t result : formula.results) Order(slots, result, order);

  const auto emit = [&](Opcode opcode, int a, int b = 0) {
    operations.push_back({opcode, static_cast<uint8_t>(a), static_cast<uint8_t>(b)});
  };
  const auto store_result = [&](size_t index) {
    stores[index] = operations.size();
    emit(Opcode::kStore, formula.inputs + static_cast<int>(index));
  };
  for (size_t i = 0; i < stores.size(); ++i) {
    if (slots[formula.results[i]].is_ordered) continue;
    emit(Opcode::kLoad, slots[formula.results[i]].place);
    store_result(i);
  }

  const int temporary = places++;
  for (size_t step = 0; step < order.size(); ++step) {
    Slot& slot = slots[order[step]];
    if (order[step] < formula.inputs) {
      emit(loads[order[step]], order[step]);
    } else {
      const std::optional<size_t> found = slot.PositionOf(step > 0 ? order[step - 1] : -1);
      const size_t held = found.value_or(slot.operands.size() - 1);
      if (!found) emit(Opcode::kLoad, slots[slot.operands[held]].place);
      absl::InlinedVector<int, 4> others;
      for (size_t i = 0; i < slot.operands.size(); ++i) {
        if (i != held) others.push_back(slots[slot.operands[i]].place);
      }
      if (others.empty()) others.push_back(temporary);
      others.push_back(static_cast<int>(slot.function));
      emit(slot.compound.value_or(OpcodeOf(slot.function, held)), others[0], others[1]);
    }

    for (size_t i = 0; i < stores.size(); ++i) {
      if (formula.results[i] == order[step]) store_result(i);
    }
    const bool used_next =
        step + 1 < order.size() && slots[order[step + 1]].PositionOf(order[step]);
    if (slot.uses > (used_next ? 1 : 0)) emit(Opcode::kStore, slot.place = places++);
  }
  operations.emplace_back();
}

}  // namespace opwire::cpu
