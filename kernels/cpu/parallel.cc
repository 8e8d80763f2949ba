#include "kernels/cpu/parallel.h"

#include <algorithm>

namespace opwire::cpu {

void ParallelFor(int threads, int64_t count, absl::FunctionRef<void(int64_t, int64_t, int)> body) {
  const int parts = static_cast<int>(std::min<int64_t>(threads, count));
  if (parts <= 1) {
    if (parts == 1) body(0, count, 0);
    return;
  }
  const CancellationToken* token = CancellationScope::GetCurrentToken();
  // The team keeps its size even with fewer parts, since OpenMP ends the threads that one leaves
  // out.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    const CancellationScope scope(token);
    body(count * part / parts, count * (part + 1) / parts, part);
  }
}

void ParallelForChunks(int threads, int64_t count, int64_t chunk_size,
                       absl::FunctionRef<void(int64_t, int64_t, int)> body) {
  ParallelFor(threads, count, [&](int64_t begin, int64_t end, int part) {
    for (; begin < end && !IsCancelled(); begin += chunk_size) {
      body(begin, std::min(end, begin + chunk_size), part);
    }
  });
}

}  // namespace opwire::cpu
