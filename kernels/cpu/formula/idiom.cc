#include "kernels/cpu/formula/idiom.h"

#include <array>
#include <utility>

#include "hwy/cache_control.h"
#include "kernels/cpu/formula/program.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/formula/idiom.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/formula/patterns-inl.h"
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

using patterns::Lanes;
using Access = Program::Input::Access;

enum class Write : uint8_t { kStore, kStream, kAddTo };

// x and dy are of type T. The compiler drops the loads that the pattern does not use.
template <typename Pattern, typename T, bool kUniform, typename Result, Write kWrite,
          size_t... kNumber>
HWY_INLINE void Loop(const Idiom::Operands& operands, int64_t count,
                     std::index_sequence<kNumber...> /*numbers*/) {
  const auto input = [&](size_t role) { return operands.places[operands.inputs[role]]; };
  const T* x = reinterpret_cast<const T*>(input(kX));
  const T* dy = reinterpret_cast<const T*>(input(kDy));
  const std::array numbers = {reinterpret_cast<const float*>(input(kPivot + kNumber))...};
  const std::array first = {Lanes{kUniform ? LoadWide(numbers[kNumber]) : patterns::Splat(0)}...};
  const size_t lead = operands.lead / sizeof(T);
  const auto results_at = [&](int64_t i) HWY_ATTR {
    hwy::Prefetch(x + i + lead);
    hwy::Prefetch(dy + i + lead);
    return Pattern::Of(
        ByRole<Lanes>{Lanes{LoadWide(x + i)}, Lanes{LoadWide(dy + i)},
                      Lanes{kUniform ? first[kNumber].v : LoadWide(numbers[kNumber] + i)}...});
  };
  constexpr size_t kResults = std::tuple_size_v<decltype(results_at(0))>;
  const auto output = [&](size_t result) {
    return reinterpret_cast<Result*>(
        const_cast<std::byte*>(operands.places[operands.first_result + result]));
  };
  const std::array to = {output(0), output(kResults - 1)};

  constexpr bool kInPairs = kWrite == Write::kStream && sizeof(Result) == 2;
  for (int64_t i = 0; i < count; i += (kInPairs ? 2 : 1) * kLanes<float>) {
    const auto results = results_at(i);
    [[maybe_unused]] const auto next = kInPairs ? results_at(i + kLanes<float>) : results;
#pragma GCC unroll 2
    for (size_t r = 0; r < kResults; ++r) {
      if constexpr (kInPairs) {
        StreamPair(results[r].v, next[r].v, to[r] + i);
      } else if constexpr (kWrite == Write::kStream) {
        hn::Stream(results[r].v, Tag<float>(), to[r] + i);
      } else if constexpr (kWrite == Write::kAddTo) {
        StoreNarrow(hn::Add(results[r].v, LoadWide(to[r] + i)), to[r] + i);
      } else {
        StoreNarrow(results[r].v, to[r] + i);
      }
    }
  }
}

template <typename Pattern, typename T, bool kUniform, typename Result, Write kWrite>
HWY_FLATTEN void Run(const Idiom::Operands& operands, int64_t count) {
  Loop<Pattern, T, kUniform, Result, kWrite>(operands, count,
                                             std::make_index_sequence<kRoleCount - kPivot>());
}

template <typename Pattern, typename T, bool kUniform>
std::array<Idiom::Variant, 2> Variants() {
  const auto by_type = [](Opcode f32, Opcode f16, Opcode bf16) {
    return sizeof(T) == 4 ? f32 : std::is_same_v<T, hwy::float16_t> ? f16 : bf16;
  };
  if constexpr (Pattern::kIsSummed) {
    return {{{Opcode::kStore, Run<Pattern, T, kUniform, float, Write::kStore>},
             {Opcode::kAddTo, Run<Pattern, T, kUniform, float, Write::kAddTo>}}};
  } else {
    return {{{by_type(Opcode::kStore, Opcode::kStoreF16, Opcode::kStoreBF16),
              Run<Pattern, T, kUniform, T, Write::kStore>},
             {by_type(Opcode::kStream, Opcode::kStreamF16, Opcode::kStreamBF16),
              Run<Pattern, T, kUniform, T, Write::kStream>}}};
  }
}

// `dtype` is T's.
template <typename Pattern, typename T>
bool Find(const Formula& formula, const Program& program, DType dtype, Idiom& idiom) {
  const std::optional<ByRole<uint8_t>> found = patterns::Match<Pattern>(formula);
  if (!found) return false;
  const auto is_uniform = [&](uint8_t slot) {
    return program.inputs[slot].access == Access::kUniform;
  };
  const bool uniform = (*found)[kPivot] != kUnusedRole && is_uniform((*found)[kPivot]);
  for (int role = 0; role < kRoleCount; ++role) {
    const uint8_t slot = (*found)[role];
    idiom.inputs[role] = slot != kUnusedRole ? slot : (*found)[kX];
    if (slot == kUnusedRole) continue;
    const Program::Input& input = program.inputs[slot];
    const DType seen_as = input.access == Access::kInPlace ? input.dtype : DType::kF32;
    if (seen_as != (role < kPivot ? dtype : DType::kF32) ||
        is_uniform(slot) != (uniform && role >= kPivot)) {
      return false;
    }
  }
  idiom.variants = uniform ? Variants<Pattern, T, true>() : Variants<Pattern, T, false>();
  return true;
}

template <typename T>
bool FindAs(const Formula& formula, const Program& program, DType dtype, Idiom& idiom) {
  const auto find = [&]<typename Pattern>(Pattern) {
    return Find<Pattern, T>(formula, program, dtype, idiom);
  };
  return find(patterns::Deviations()) || find(patterns::SigmoidAndGradient()) ||
         find(patterns::ForwardAndBackward()) ||
         patterns::AnyActivation<patterns::Forward, T>(find) ||
         patterns::AnyActivation<patterns::BackwardSums, T>(find) ||
         patterns::AnyActivation<patterns::Backward, T>(find);
}

bool FindAny(const Formula& formula, const Program& program, Idiom& idiom) {
  return FindAs<float>(formula, program, DType::kF32, idiom) ||
         FindAs<hwy::float16_t>(formula, program, DType::kF16, idiom) ||
         FindAs<hwy::bfloat16_t>(formula, program, DType::kBF16, idiom);
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(FindAny);

std::optional<Idiom> FindIdiom(const Formula& formula, const Program& program) {
  Idiom idiom;
  if (!HWY_DYNAMIC_DISPATCH(FindAny)(formula, program, idiom)) return std::nullopt;
  return idiom;
}

}  // namespace opwire::cpu
#endif
