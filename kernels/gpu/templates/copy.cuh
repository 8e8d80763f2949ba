// Strided copies. Axes are listed from the innermost, and Index is signed.
#pragma once

#include "kernels/gpu/templates/common.cuh"

namespace opwire::gpu {

template <int kBytes>
struct alignas(kBytes) Bits {
  UnsignedOf<Min(kBytes, 4)> words[DivideUp(kBytes, 4)];
};

template <typename Index, int kRank>
struct CopyBox {
  const void* source;
  void* target;
  CopyGrid grid;
  CopyAxis axes[kRank];

  void ComputeOffsets(Index index, Index& source_offset, Index& target_offset) const {
    source_offset = static_cast<Index>(grid.source_start);
    target_offset = static_cast<Index>(grid.target_start);
    UnsignedOf<sizeof(Index)> rest = index;
    OPWIRE_UNROLLED_FOR(axis, kRank) {
      const Index coordinate = axis + 1 == kRank ? rest : axes[axis].size.Split(rest);
      source_offset += coordinate * static_cast<Index>(axes[axis].source_stride);
      target_offset += coordinate * static_cast<Index>(axes[axis].target_stride);
    }
  }
};

// Moves units of kBytes, or writes zeros.
template <typename Index, int kRank, int kBytes, bool kWritesZeros>
struct CopyKernel {
  using Arguments = CopyBox<Index, kRank>;

  static void Run(const Arguments& box, uint32_t block) {
    const Index first = static_cast<Index>(block) * kCopyItems * kDefaultBlockSize + threadIdx.x;
    const auto is_valid = [&](int item) {
      return first + item * kDefaultBlockSize < static_cast<Index>(box.grid.element_count);
    };
    Bits<kBytes> values[kCopyItems] = {};
    Index target_offsets[kCopyItems] = {};
    OPWIRE_UNROLLED_FOR(item, kCopyItems) {
      if (!is_valid(item)) continue;
      Index offset = 0;
      box.ComputeOffsets(first + item * kDefaultBlockSize, offset, target_offsets[item]);
      if (!kWritesZeros) values[item] = static_cast<const Bits<kBytes>*>(box.source)[offset];
    }
    OPWIRE_UNROLLED_FOR(item, kCopyItems) {
      if (is_valid(item))
        static_cast<Bits<kBytes>*>(box.target)[target_offsets[item]] = values[item];
    }
  }
};

// A block transposes one tile through shared memory, so that both sides move whole cache lines, in
// vectors of kLanes elements of kType. The box holds the axes that are not tiled.
template <typename Index, int kRank, DType kType, int kLanes>
struct TransposeKernel {
  struct Arguments {
    CopyBox<Index, kRank> box;
    TransposeGrid grid;
  };

  static void Run(const Arguments& arguments, uint32_t block) {
    using Lanes = Vector<kType, kLanes>;
    constexpr int kLineVectors = kTransposeTile / kLanes;
    constexpr int kItems = kTransposeTile * kLineVectors / kDefaultBlockSize;
    // One word of padding spreads a column over all banks.
    constexpr int kPitch = kTransposeTile + DivideUp(4, SizeOf(kType));
    auto& tile = GetSharedMemory<Scalar<kType>[kTransposeTile][kPitch]>();

    const auto& [box, grid] = arguments;
    const Index first_column = static_cast<Index>(grid.column_tiles.Split(block)) * kTransposeTile;
    const Index first_row = static_cast<Index>(grid.row_tiles.Split(block)) * kTransposeTile;
    Index source = 0;
    Index target = 0;
    box.ComputeOffsets(block, source, target);
    const int start = threadIdx.x % kLineVectors * kLanes;
    const auto get_line = [](int item) {
      return static_cast<int>(item * kDefaultBlockSize + threadIdx.x) / kLineVectors;
    };

    Lanes vectors[kItems] = {};
    OPWIRE_UNROLLED_FOR(item, kItems) {
      const Index row = first_row + get_line(item);
      if (row >= grid.row_count || first_column + start >= grid.column_count) continue;
      vectors[item] =
          Lanes::Load(box.source, source + row * static_cast<Index>(grid.source_row_stride) +
                                      first_column + start);
    }
    OPWIRE_UNROLLED_FOR(item, kItems) OPWIRE_UNROLLED_FOR(lane, kLanes) {
      tile[get_line(item)][start + lane] = vectors[item].GetElement(lane);
    }
    __syncthreads();
    OPWIRE_UNROLLED_FOR(item, kItems) {
      const Index column = first_column + get_line(item);
      if (column >= grid.column_count || first_row + start >= grid.row_count) continue;
      Lanes::Gather([&](int lane) { return tile[start + lane][get_line(item)]; })
          .Store(box.target, target + column * static_cast<Index>(grid.target_column_stride) +
                                 first_row + start);
    }
  }
};

}  // namespace opwire::gpu
