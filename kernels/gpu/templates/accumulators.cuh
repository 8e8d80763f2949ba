// The running state of each kind of reduction. They are trivial types, so that shared memory can
// hold them; Reset gives the state of no terms.
#pragma once

#include "kernels/gpu/templates/common.cuh"

namespace opwire::gpu {

// What all lanes of a vector share. Accumulators select on it rather than branch, since the
// compiler would repeat a term's whole computation in each branch.
struct TermInfo {
  bool is_valid;
  int earlier_count = 0;
  bool is_first = false;  // that earlier_count is 0, in a form that unrolling can mostly settle
};

template <typename Real>
struct SumAccumulator {
  Real total;

  void Reset() { total = 0; }
  void Add(Real term, TermInfo info) { total += info.is_valid ? term : 0; }
  void SetCount(int /*count*/) {}
  void Merge(const SumAccumulator& other) { total += other.total; }
};

template <typename Real>
struct MaxAccumulator {
  Real total;

  void Reset() { total = -INFINITY; }
  void Add(Real term, TermInfo info) {
    total = Apply<Function::kMax, Real>(total, info.is_valid ? term : -INFINITY);
  }
  void SetCount(int /*count*/) {}
  void Merge(const MaxAccumulator& other) { Add(other.total, {true}); }
};

// Welford's update and Chan's merge, on terms that are first shifted by one of them. Constant data
// then gives exactly zero, and a mean that dwarfs the spread costs no accuracy.
template <typename Real>
struct alignas(kVectorBytes) MomentsAccumulator {
  Real shift;
  Real sum;          // of term - shift
  Real squared_sum;  // of term - mean
  Real count;        // set by SetCount after the last Add, since all lanes share it until then

  static bool IsFinite(Real value) { return value - value == 0; }

  // Its error perturbs only a correction term. 0 gives 1.
  static Real Invert(Real number) { return portable::DivideRoughly<Real>(1, Max<Real>(number, 1)); }

  void Reset() { shift = sum = squared_sum = count = 0; }

  void Add(Real term, TermInfo info) {
    shift = info.is_first & IsFinite(term) ? term : shift;
    const auto earlier = static_cast<Real>(info.earlier_count);
    const Real weight = (info.is_valid ? earlier : 0) * Invert(earlier + 1);
    const Real shifted = info.is_valid ? term - shift : 0;
    const Real deviation = std::fma(-sum, Invert(earlier), shifted);
    sum += shifted;
    squared_sum = std::fma(deviation * weight, deviation, squared_sum);
  }

  void SetCount(int term_count) { count = static_cast<Real>(term_count); }

  void Merge(const MomentsAccumulator& other) {
    shift = count == 0 ? other.shift : shift;
    const Real distance = other.count == 0 ? 0 : other.shift - shift;
    const Real deviation = distance + other.sum * Invert(other.count) - sum * Invert(count);
    const Real weight = count * other.count * Invert(count + other.count);
    squared_sum += std::fma(deviation * weight, deviation, other.squared_sum);
    sum += std::fma(other.count, distance, other.sum);
    count += other.count;
  }

  // The outputs of the Moments primitive.
  Real GetPivot() const { return shift + sum / count; }
  Real GetOffset() const { return IsFinite(GetPivot()) ? shift - GetPivot() + sum / count : 0; }
  Real GetVariance() const { return squared_sum / count; }
};

// Merges kLanes accumulators of `thread_count` threads into those of the thread whose `slot` is 0.
// Their thread indices are `thread_stride` apart. Every thread of the block must call it.
template <int kLanes, int kBlockSize, typename Accumulator>
void MergeOverThreads(Accumulator* accumulators, int slot, int thread_count, int thread_stride) {
  auto& shared = GetSharedMemory<Accumulator[kLanes][kBlockSize]>();
  // In each round, the upper half of the threads that are left hands over to the lower half.
  for (int remaining = thread_count; remaining > 1;) {
    const int half = (remaining + 1) / 2;
    if (slot >= half && slot < remaining) {
      OPWIRE_UNROLLED_FOR(lane, kLanes) shared[lane][threadIdx.x] = accumulators[lane];
    }
    __syncthreads();
    if (slot + half < remaining) {
      OPWIRE_UNROLLED_FOR(lane, kLanes) {
        accumulators[lane].Merge(shared[lane][threadIdx.x + half * thread_stride]);
      }
    }
    remaining = half;
  }
  __syncthreads();
}

template <typename Tile>
Tile MakeAccumulators() {
  Tile tile;
  OPWIRE_UNROLL
  for (auto& item : tile.values) {
    OPWIRE_UNROLL
    for (auto& accumulator : item) accumulator.Reset();
  }
  return tile;
}

}  // namespace opwire::gpu
