// Map and Reduce, which interpret a formula at each point of a lattice.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "kernels/core/element.h"
#include "kernels/ir/instruction.h"
#include "kernels/portable/lattice.h"
#include "kernels/portable/scalar_functions.h"

namespace opwire::portable {

template <typename Real>
struct alignas(16) Lanes {
  static constexpr int kCount = 16 / sizeof(Real);

  Real values[kCount];
};

// Calls `body` with `dtype`, as a constant for the common types, so that the choice is made once
// rather than for every lane.
template <typename Body>
void WithType(DType dtype, const Body& body) {
  if (dtype == DType::kF32) return body(DType::kF32);
  if (dtype == DType::kF16) return body(DType::kF16);
  if (dtype == DType::kBF16) return body(DType::kBF16);
  body(dtype);
}

template <typename Real>
struct Interpreter {
  static constexpr int kLanes = Lanes<Real>::kCount;
  static constexpr int kSlots = kMaxFormulaInputs + kMaxFormulaInstructions;

  struct Input {
    const void* data;
    DType dtype;
    Layout layout;
  };
  struct Operation {
    Function function;
    uint8_t operands[3];
    Real constant;
  };
  struct Output {
    void* data;
    DType dtype;
    uint8_t slot;
  };

  Lattice lattice;
  int input_count;
  int operation_count;
  int output_count;
  Input inputs[kMaxFormulaInputs];
  Operation code[kMaxFormulaInstructions];
  Output outputs[kMaxFormulaResults];

  // Lanes that are not real repeat the first.
  Lanes<Real> Load(const Input& input, const Point& point) const {
    const int64_t first = lattice.Offset(point, input.layout);
    const auto offset = [&](int lane) {
      return first + (lane < point.lanes ? lane * input.layout.lane_stride : 0);
    };
    Lanes<Real> loaded;
    WithType(input.dtype, [&](DType dtype) {
      for (int lane = 0; lane < kLanes; ++lane) {
        loaded.values[lane] = LoadElement<Real>(input.data, dtype, offset(lane));
      }
    });
    return loaded;
  }

  void Evaluate(const Point& point, Lanes<Real>* slots) const {
    for (int i = 0; i < input_count; ++i) slots[i] = Load(inputs[i], point);
    for (int i = 0; i < operation_count; ++i) slots[input_count + i] = Execute(code[i], slots);
  }

  static Lanes<Real> Execute(const Operation& step, const Lanes<Real>* slots) {
    Lanes<Real> result;
    std::ranges::fill(result.values, step.constant);
    const auto apply = [&]<Function kFunction>() {
      if (step.function != kFunction) return;
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto read = [&](int i) {
          return i < OperandCount(kFunction) ? slots[step.operands[i]].values[lane] : 0;
        };
        result.values[lane] = Apply<kFunction>(read(0), read(1), read(2));
      }
    };
    // Every function after kConstant.
    [&]<size_t... kIndex>(std::index_sequence<kIndex...> /*functions*/) {
      (apply.template operator()<static_cast<Function>(kIndex + 1)>(), ...);
    }(std::make_index_sequence<std::to_underlying(Function::kSelect)>());
    return result;
  }
};

// An index for each point of the lattice.
template <typename Real>
struct MapFunction : Interpreter<Real> {
  using Base = Interpreter<Real>;

  Layout output_layout;

  void operator()(int64_t index) const {
    const Point point = this->lattice.template Locate<Base::kLanes>(index);
    Lanes<Real> slots[Base::kSlots];
    this->Evaluate(point, slots);
    const int64_t offset = this->lattice.Offset(point, output_layout);
    for (int i = 0; i < this->output_count; ++i) {
      const auto& output = this->outputs[i];
      const Lanes<Real> result = slots[output.slot];
      WithType(output.dtype, [&](DType dtype) {
        for (int lane = 0; lane < Base::kLanes; ++lane) {
          if (lane >= point.lanes) break;
          StoreElement(output.data, dtype, offset + lane * output_layout.lane_stride,
                       result.values[lane]);
        }
      });
    }
  }
};

// One pass of a reduction. The lattice's first axes, which hold `points` points and the lanes, are
// the reduced ones. Each result is cut into parts that take those points in turn, and each index
// stores one part: as [results, parts] if `parts_adjacent`, and otherwise as [parts, results].
template <typename Real>
struct ReduceFunction : Interpreter<Real> {
  using Base = Interpreter<Real>;

  int64_t points;
  Divider results;
  Divider parts;
  bool parts_adjacent;
  bool is_max;
  Real divisor;

  void operator()(int64_t index) const {
    int64_t slow = index;
    const int64_t fast = (parts_adjacent ? parts : results).Split(slow);
    const int64_t first = (parts_adjacent ? slow : fast) * points;

    Real totals[kMaxFormulaResults];
    for (Real& total : totals) total = is_max ? -INFINITY : 0;
    Lanes<Real> slots[Base::kSlots];
    for (int64_t at = parts_adjacent ? fast : slow; at < points; at += parts.divisor()) {
      const Point point = this->lattice.template Locate<Base::kLanes>(first + at);
      this->Evaluate(point, slots);
      for (int i = 0; i < kMaxFormulaResults; ++i) {
        if (i == this->output_count) break;
        totals[i] = Fold(totals[i], slots[this->outputs[i].slot], point.lanes);
      }
    }
    for (int i = 0; i < kMaxFormulaResults; ++i) {
      if (i == this->output_count) break;
      StoreElement(this->outputs[i].data, this->outputs[i].dtype, index, totals[i] / divisor);
    }
  }

  Real Fold(Real total, Lanes<Real> terms, int lanes) const {
    for (int lane = 0; lane < Base::kLanes; ++lane) {
      if (lane >= lanes) break;
      total = is_max ? portable::Apply<Function::kMax>(total, terms.values[lane])
                     : total + terms.values[lane];
    }
    return total;
  }
};

}  // namespace opwire::portable
