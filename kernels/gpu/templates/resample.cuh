// Resample and ResampleGrad. A thread computes kLanes elements that lie together on the inner axes.
#pragma once

#include "kernels/gpu/templates/common.cuh"

namespace opwire::gpu {

template <typename Index, typename Real, DType kSourceType, DType kTargetType, int kLanes,
          bool kIsBackward>
struct ResampleKernel {
  struct Arguments {
    const void* source;
    void* target;
    ResampleGrid grid;
  };

  static void Run(const Arguments& arguments, uint32_t block) {
    const ResampleGrid& grid = arguments.grid;
    const Index index = Index{block} * kDefaultBlockSize + threadIdx.x;
    if (index >= grid.vector_count) return;
    Index outer = index;
    const Index inner = grid.inner_vectors.Split(outer);
    const Index position = grid.target_size.Split(outer);
    const auto source_size = static_cast<Index>(kIsBackward ? grid.axis.out : grid.axis.in);
    const auto inner_vectors = static_cast<Index>(grid.inner_vectors.divisor());

    portable::BlockedSum<Real> sums[kLanes];
    grid.axis.ForEachTerm<Real>(position, kIsBackward, [&](int64_t source, Real weight) {
      const Index row = outer * source_size + static_cast<Index>(source);
      const auto terms = Vector<kSourceType, kLanes>::Load(arguments.source,
                                                           (row * inner_vectors + inner) * kLanes);
      OPWIRE_UNROLLED_FOR(lane, kLanes) sums[lane].Add(terms.template Get<Real>(lane) * weight);
    });
    Vector<kTargetType, kLanes>::Round([&](int lane) {
      return sums[lane].Total();
    }).Store(arguments.target, index * kLanes);
  }
};

}  // namespace opwire::gpu
