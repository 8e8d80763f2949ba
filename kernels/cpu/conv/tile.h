// One worker's hold on the tiles of a plan: where they lie, and how their buffers fill and empty.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "kernels/cpu/conv/conv_job.h"
#include "kernels/cpu/conv/tile_plan.h"

namespace opwire::cpu {

// A Product's rows or terms, in a worker's scratch.
class Table {
 public:
  Table() = default;
  explicit Table(OffsetPair* memory) : begin_(memory), end_(memory) {}

  void Add(int64_t a, int64_t other) { *end_++ = {a, other}; }
  absl::Span<const OffsetPair> entries() const { return absl::MakeConstSpan(begin_, end_); }

  // Lists where each output of a box lies in two buffers, which must be the same at each call.
  absl::Span<const OffsetPair> Pixels(const Coordinates& box, const TileBuffer& a,
                                      const TileBuffer& other);

 private:
  OffsetPair* begin_ = nullptr;
  OffsetPair* end_ = nullptr;
  Coordinates box_{};
};

// Steps through a worker's share of the tiles, on the calling thread. The plan and the tensors must
// outlive it.
class Tile {
 public:
  // Packs the bias, and clears the worker's part of the filter's gradient.
  Tile(const TilePlan& plan, const ConvTensors& tensors, int64_t worker);

  // Moves to the first tile, or the next. False if there is none, or if the run is cancelled.
  bool Next();

  // Gives `prefetcher` the memory of the tile after this one.
  void LookAhead(Prefetcher& prefetcher) const;

  Table NewTable(int64_t capacity);
  std::byte* scratch() const { return scratch_; }

  // The units of this tile's slice are [first_unit, end_unit).
  int64_t first_unit() const { return first_unit_; }
  int64_t end_unit() const { return end_unit_; }
  // How much of y or dx lies inside its tensor.
  Coordinates BoxOf(const TileBuffer& buffer) const { return OverlapOf(buffer).size; }

  std::byte* x(int64_t unit) const { return UnitOf(plan_.x, tensors_.x, unit); }
  std::byte* dy(int64_t unit) const { return UnitOf(plan_.dy, tensors_.dy, unit); }
  std::byte* y(int64_t unit) const { return UnitOf(plan_.y, tensors_.y, unit); }
  std::byte* dx(int64_t unit) const { return UnitOf(plan_.dx, tensors_.dx, unit); }
  // These are null if there is none.
  const std::byte* bias(int64_t unit) const;
  std::byte* CopyOf(const TileBuffer& output) const {
    return plan_.Copies(output) ? scratch_ + plan_.copy_offset : nullptr;
  }

  // These do nothing for a tensor that the job does not use.
  void PackX();
  void PackDy();

  // These also run the epilogue and take the sums.
  void UnpackY() const;
  void UnpackDx() const;

 private:
  // The cells of a buffer that lie inside its tensor.
  struct Overlap {
    Coordinates first{};  // in the buffer
    Coordinates size{};

    bool Contains(const Overlap& other) const;
  };

  // The stretches of its tensor that a run covers.
  Prefetcher::Region RegionOf(const PixelRun& run) const;
  Overlap OverlapOf(const TileBuffer& buffer) const;
  std::byte* UnitOf(const TileBuffer& buffer, const void* tensor, int64_t unit) const;
  void ForEachRun(const TileBuffer& buffer, const void* tensor,
                  absl::FunctionRef<void(const PixelRun&)> visit) const;
  void Pack(const TileBuffer& buffer, const void* tensor, Overlap& written) const;
  void Make(const TileBuffer& buffer, const PixelMap& maker, const PixelOperands& operands) const;
  void AddToSums() const;
  void RunEpilogue(const PixelRun& run) const;

  const TilePlan& plan_;
  const ConvTensors& tensors_;
  int64_t worker_;
  std::byte* scratch_;
  OffsetPair* free_table_;
  int64_t next_;
  int64_t end_;
  // Outside these the buffers are known to be zero, so padding is seldom written again.
  Overlap x_written_{.size = plan_.x.size};
  Overlap dy_written_{.size = plan_.dy.size};

  Coordinates corner_{};
  int64_t first_unit_ = 0;
  int64_t end_unit_ = 0;
};

}  // namespace opwire::cpu
