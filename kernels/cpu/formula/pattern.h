// Recognises the formulas of patterns-inl.h in a graph.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "kernels/ir/expr.h"
#include "kernels/ir/primitive.h"

namespace opwire::cpu {

// What a pattern can read: x and dy, then batch norm's numbers for each channel.
enum Role : uint8_t { kX, kDy, kPivot, kGain, kShift, kMeanDy, kSlope, kIntercept, kRoleCount };
template <typename T>
using ByRole = std::array<T, kRoleCount>;

inline constexpr uint8_t kUnusedRole = UINT8_MAX;

// To write a pattern in terms of.
const ByRole<Expr>& Placeholders();

// Which of the formula's inputs plays each role, if it computes just `results`.
std::optional<ByRole<uint8_t>> MatchResults(absl::Span<const Expr> results, const Formula& formula);

}  // namespace opwire::cpu
