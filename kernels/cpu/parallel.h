#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "kernels/core/cancellation.h"

namespace opwire::cpu {

// Cuts [0, count) into min(threads, count) even ranges and calls `body(begin, end, part)` on each,
// in parallel. `part` numbers the ranges, so it can choose a share of the scratch. The cuts depend
// on the arguments alone. `body` must not throw. It has the caller's cancellation token, and must
// poll IsCancelled() if it can run for more than a few milliseconds.
void ParallelFor(int threads, int64_t count, absl::FunctionRef<void(int64_t, int64_t, int)> body);

// As ParallelFor, but calls `body` on at most `chunk_size` indices at a time, until it is
// cancelled.
void ParallelForChunks(int threads, int64_t count, int64_t chunk_size,
                       absl::FunctionRef<void(int64_t, int64_t, int)> body);

// About a millisecond of memory traffic.
inline constexpr int64_t kChunkElements = 1 << 20;

inline constexpr int64_t kCacheLine = 64;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace opwire::cpu
