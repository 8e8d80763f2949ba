#include <algorithm>
#include <cstring>
#include <utility>

#include "hwy/cache_control.h"
#include "kernels/core/element.h"
#include "kernels/portable/scalar_functions.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/formula/machine.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/formula/machine-inl.h"
#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

using Access = Program::Input::Access;

// The functions that are too long to write out for each vector of the register.
template <typename Real>
HWY_NOINLINE HWY_FLATTEN void Call(Function function, Real* values) {
  using V = Vector<Real>;
  const auto apply = [values](const auto& of) HWY_ATTR {
    const Tag<Real> d;
#pragma GCC unroll 2
    for (int64_t i = 0; i < Machine<Real>::kPass; i += kLanes<Real>) {
      hn::Store(of(hn::Load(d, values + i)), d, values + i);
    }
  };
  if (function == Function::kExp) return apply([](V x) HWY_ATTR { return math::Exp(x); });
  if (function == Function::kSigmoid) return apply([](V x) HWY_ATTR { return math::Sigmoid(x); });
  if (function == Function::kSqrt) return apply([](V x) HWY_ATTR { return hn::Sqrt(x); });
  if (function == Function::kLog) return apply([](V x) HWY_ATTR { return math::Log(x); });
  if (function == Function::kFloor) return apply([](V x) HWY_ATTR { return hn::Floor(x); });
  if (function == Function::kRound) return apply([](V x) HWY_ATTR { return hn::Round(x); });
  if (function == Function::kSin)
    return apply([](V x) HWY_ATTR { return math::Sinusoid<true>(x); });
  if (function == Function::kCos)
    return apply([](V x) HWY_ATTR { return math::Sinusoid<false>(x); });
  if (function == Function::kAtan) return apply([](V x) HWY_ATTR { return math::Atan(x); });
  static const math::ErfcSeries<Real> kSeries;
  if (function == Function::kErf) return apply([](V x) HWY_ATTR { return math::Erf(x, kSeries); });
  apply([](V x) HWY_ATTR { return math::Erfc(x, kSeries); });
}

// These are rare, and left to the C library.
template <typename Real>
HWY_NOINLINE void CallBinary(Function function, const Real* a, const Real* b, Real* results) {
  auto* apply = portable::Apply<Function::kAtan2, Real>;
  if (function == Function::kPow) apply = portable::Apply<Function::kPow, Real>;
  if (function == Function::kRemainder) apply = portable::Apply<Function::kRemainder, Real>;
  for (int64_t i = 0; i < Machine<Real>::kPass; ++i) results[i] = apply(a[i], b[i], 0);
}

template <typename T>
HWY_INLINE T* As(void* data) {
  return static_cast<T*>(data);
}

// Code in f64 never writes 16-bit types directly.
template <typename V, typename T>
HWY_INLINE void Store16(V vector, T* to) {
  if constexpr (std::is_same_v<V, Vector<float>>) StoreNarrow(vector, to);
}

// Code in f64 has no rounding instructions.
template <typename T, typename V>
HWY_INLINE V RoundTo(V vector) {
  if constexpr (std::is_same_v<V, Vector<float>>) {
    return Widen(hn::DemoteTo(hn::Rebind<T, Tag<float>>(), vector));
  }
  return vector;
}

template <typename T, typename V, typename... Rest>
HWY_INLINE void Stream16(T* to, V low, V high, Rest... rest) {
  if constexpr (std::is_same_v<V, Vector<float>>) StreamPair(low, high, to);
  if constexpr (sizeof...(rest) > 0) Stream16(to + kLanes<T>, rest...);
}

template <typename V>
HWY_INLINE V Select(V condition, V if_true, V if_false) {
  return hn::IfThenElse(hn::Eq(condition, math::Splat<V>(0)), if_false, if_true);
}

template <typename V>
HWY_INLINE V Confine(V x, V low, V high) {
  x = hn::IfThenElse(hn::Lt(x, low), low, x);
  return hn::IfThenElse(hn::Gt(x, high), high, x);
}

// One pass of the code. The register is a pack, since the compiler would leave an array in memory.
template <typename Real, int64_t... kAt, typename... Vectors>
HWY_INLINE void Execute(const Operation* operation, std::byte* const* places, Vectors... r) {
  using F16 = hwy::float16_t;
  using BF16 = hwy::bfloat16_t;
  const Tag<Real> d;
  const Vector<Real> one = hn::Set(d, 1);
  Real* next_first = As<Real>(places[operation->a]);
  for (;; ++operation) {
    // Looked up an operation early, because later loads may wait until a store knows its address.
    Real* const first = std::exchange(next_first, As<Real>(places[operation[1].a]));
    const Real* const second = As<Real>(places[operation->b]);
    const auto a = [first](int64_t at) HWY_ATTR { return LoadWide(first + at); };
    const auto b = [second](int64_t at) HWY_ATTR { return LoadWide(second + at); };
    switch (operation->opcode) {
      case Opcode::kLoad:
        ((r = a(kAt)), ...);
        break;
      case Opcode::kLoadF32:
        ((r = LoadAs<Real>(As<float>(first) + kAt)), ...);
        break;
      case Opcode::kLoadF16:
        ((r = LoadAs<Real>(As<F16>(first) + kAt)), ...);
        break;
      case Opcode::kLoadBF16:
        ((r = LoadAs<Real>(As<BF16>(first) + kAt)), ...);
        break;
      case Opcode::kStore:
        (StoreNarrow(r, first + kAt), ...);
        break;
      case Opcode::kStoreF16:
        (Store16(r, As<F16>(first) + kAt), ...);
        break;
      case Opcode::kStoreBF16:
        (Store16(r, As<BF16>(first) + kAt), ...);
        break;
      case Opcode::kStream:
        (hn::Stream(r, d, first + kAt), ...);
        break;
      case Opcode::kStreamF16:
        Stream16(As<F16>(first), r...);
        break;
      case Opcode::kStreamBF16:
        Stream16(As<BF16>(first), r...);
        break;
      case Opcode::kAddTo:
        (StoreNarrow(hn::Add(r, a(kAt)), first + kAt), ...);
        break;
      case Opcode::kKeepLargest:
        (StoreNarrow(math::Max(r, a(kAt)), first + kAt), ...);
        break;
      case Opcode::kCall:
        (StoreNarrow(r, first + kAt), ...);
        Call(static_cast<Function>(operation->b), first);
        ((r = a(kAt)), ...);
        break;
      case Opcode::kCallBinary:
      case Opcode::kCallSwapped: {
        Real held[Machine<Real>::kPass];
        (StoreNarrow(r, held + kAt), ...);
        const bool is_swapped = operation->opcode == Opcode::kCallSwapped;
        CallBinary(static_cast<Function>(operation->b), is_swapped ? first : held,
                   is_swapped ? held : first, held);
        ((r = LoadWide(held + kAt)), ...);
        break;
      }
      case Opcode::kNegate:
        ((r = hn::Neg(r)), ...);
        break;
      case Opcode::kRoundToF16:
        ((r = RoundTo<F16>(r)), ...);
        break;
      case Opcode::kRoundToBF16:
        ((r = RoundTo<BF16>(r)), ...);
        break;
      case Opcode::kAdd:
        ((r = hn::Add(r, a(kAt))), ...);
        break;
      case Opcode::kSubtract:
        ((r = hn::Sub(r, a(kAt))), ...);
        break;
      case Opcode::kSubtractFrom:
        ((r = hn::Sub(a(kAt), r)), ...);
        break;
      case Opcode::kMultiply:
        ((r = hn::Mul(r, a(kAt))), ...);
        break;
      case Opcode::kDivide:
        ((r = hn::Div(r, a(kAt))), ...);
        break;
      case Opcode::kDivideInto:
        ((r = hn::Div(a(kAt), r)), ...);
        break;
      case Opcode::kMax:
        ((r = math::Max(r, a(kAt))), ...);
        break;
      case Opcode::kMin:
        ((r = math::Min(r, a(kAt))), ...);
        break;
      case Opcode::kLess:
        ((r = hn::IfThenElseZero(hn::Lt(r, a(kAt)), one)), ...);
        break;
      case Opcode::kLessEqual:
        ((r = hn::IfThenElseZero(hn::Le(r, a(kAt)), one)), ...);
        break;
      case Opcode::kGreater:
        ((r = hn::IfThenElseZero(hn::Gt(r, a(kAt)), one)), ...);
        break;
      case Opcode::kGreaterEqual:
        ((r = hn::IfThenElseZero(hn::Ge(r, a(kAt)), one)), ...);
        break;
      case Opcode::kEqual:
        ((r = hn::IfThenElseZero(hn::Eq(r, a(kAt)), one)), ...);
        break;
      case Opcode::kMultiplyAdd:
        ((r = hn::MulAdd(r, a(kAt), b(kAt))), ...);
        break;
      case Opcode::kAddProduct:
        ((r = hn::MulAdd(a(kAt), b(kAt), r)), ...);
        break;
      case Opcode::kSelect:
        ((r = Select(r, a(kAt), b(kAt))), ...);
        break;
      case Opcode::kKeepIf:
        ((r = Select(a(kAt), r, b(kAt))), ...);
        break;
      case Opcode::kReplaceIf:
        ((r = Select(a(kAt), b(kAt), r)), ...);
        break;
      case Opcode::kClamp:
        ((r = Confine(r, a(kAt), b(kAt))), ...);
        break;
      case Opcode::kZeroIfLessEqual:
        ((r = hn::IfThenZeroElse(hn::Le(a(kAt), b(kAt)), r)), ...);
        break;
      case Opcode::kEnd:
        return;
      default:
        HWY_UNREACHABLE;
    }
  }
}

template <typename Real, int64_t... kIndex>
HWY_INLINE void RunPass(const Operation* operations, std::byte* const* places,
                        std::integer_sequence<int64_t, kIndex...> /*vectors*/) {
  Execute<Real, kIndex * kLanes<Real>...>(operations, places, hn::Set(Tag<Real>(), 0 * kIndex)...);
}

}  // namespace

template <typename Real>
Machine<Real>::Machine(const Program& program, const void* const* inputs)
    : program_(program), inputs_(inputs) {
  const Code& code = program.code;
  *std::ranges::copy(code.operations, operations_).out = {};
  // Every operation looks up two places, whether it uses them or not.
  std::fill(std::begin(places_), std::end(places_), nullptr);
  Real* free = pool_;
  for (int place = program.output() + static_cast<int>(program.results()); place < code.places;
       ++place, free += kPass) {
    places_[place] = reinterpret_cast<std::byte*>(free);
  }
  for (const auto& [place, value] : code.constants) {
    Fill(reinterpret_cast<Real*>(places_[place]), kPass, static_cast<Real>(value));
  }
  for (int i = 0; i < program.output(); ++i) {
    const Program::Input& input = program.inputs[i];
    const size_t size = input.access == Access::kInPlace ? SizeOf(input.dtype) : sizeof(Real);
    const bool uniform = input.access == Access::kUniform;
    steps_[i] = uniform ? 0 : kPass * size;
    constexpr int64_t kLeadBytes = 4096;
    const int64_t tiles = CeilDiv(kLeadBytes, program.tile_elements() * static_cast<int64_t>(size));
    leads_[i] = input.is_full && input.access == Access::kInPlace
                    ? tiles * program.loops.back().strides[i] * size
                    : 0;
    held_[i] = -1;
    buffers_[i] = free;
    free += uniform ? kPass : RoundUp(program.tile_elements(), kPass) + kCacheLine / sizeof(Real);
  }
}

template <typename Real>
void Machine<Real>::Seek(const Cursor& cursor) {
  const int64_t rows = cursor.rows();
  const int64_t count = rows * program_.row_elements;
  for (int i = 0; i < program_.output(); ++i) {
    const Program::Input& input = program_.inputs[i];
    const int64_t offset = cursor.offset(i);
    // Inputs are only read.
    auto* data =
        static_cast<std::byte*>(const_cast<void*>(inputs_[i])) + offset * SizeOf(input.dtype);
    if (input.access == Access::kInPlace && offset + RoundUp(count, kPass) <= input.elements) {
      places_[i] = data;
      continue;
    }
    places_[i] = reinterpret_cast<std::byte*>(buffers_[i]);
    if (std::exchange(held_[i], offset) == offset) continue;
    if (input.access == Access::kInPlace) {
      std::memcpy(buffers_[i], data, count * SizeOf(input.dtype));
    } else if (input.access == Access::kUniform) {
      Fill(buffers_[i], kPass, LoadElement<Real>(data, input.dtype, 0));
    } else {
      // What does not vary from row to row may be kept for a longer tile than this one.
      Broadcast(i, program_.tile[0].strides[i] == 0 ? program_.tile[0].count : rows, buffers_[i]);
    }
  }
}

template <typename Real>
void Machine<Real>::Broadcast(int index, int64_t rows, Real* to) {
  const Source source{inputs_[index], program_.inputs[index].dtype};
  const int64_t elements = program_.ElementsOf(index, rows);
  if (elements == rows * program_.row_elements) return source.Read(held_[index], elements, to);
  source.Read(held_[index], elements, narrow_);
  const bool repeats = program_.tile.back().strides[index] == 0;
  const Real* from = narrow_;
  ForEachRun(program_.tile, rows, index,
             [=](int64_t position, int64_t offset, int64_t count) HWY_ATTR {
               if (repeats) return Fill(to + position, count, from[offset]);
               for (int64_t i = 0; i < count; i += kLanes<Real>)
                 StoreNarrow(LoadWide(from + offset + i), to + position + i);
             });
}

template <typename Real>
HWY_FLATTEN void Machine<Real>::Run(int64_t count) {
  const int inputs = program_.output();
  const int moving = inputs + static_cast<int>(program_.results());
  // An idiom treats all of its results alike.
  const Opcode store = operations_[program_.code.stores.front()].opcode;
  if (program_.idiom && count > 0 && store == operations_[program_.code.stores.back()].opcode) {
    const Idiom& idiom = *program_.idiom;
    const auto variant = std::ranges::find(idiom.variants, store, &Idiom::Variant::store);
    if (variant != idiom.variants.end()) {
      variant->run(
          {places_, idiom.inputs.data(), static_cast<size_t>(inputs), leads_[idiom.inputs[kX]]},
          RoundUp(count, kLanes<Real>));
      for (int i = 0; i < moving; ++i) places_[i] += CeilDiv(count, kPass) * steps_[i];
      return;
    }
  }
  for (; count > 0; count -= kPass) {
    RunPass<Real>(operations_, places_, std::make_integer_sequence<int64_t, kVectors>());
    for (int i = 0; i < moving; ++i) {
      if (i < inputs && leads_[i] != 0) {
        const std::byte* ahead = places_[i] + leads_[i];
#pragma GCC unroll 8
        for (size_t line = 0; line < kPass * sizeof(Real); line += kCacheLine) {
          if (2 * line < kPass * sizeof(Real) || line < steps_[i]) hwy::Prefetch(ahead + line);
        }
      }
      places_[i] += steps_[i];
    }
  }
}

template class Machine<float>;
template class Machine<double>;

}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
