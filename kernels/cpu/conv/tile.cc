#include "kernels/cpu/conv/tile.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/core/cancellation.h"
#include "kernels/cpu/conv/packed_filter.h"

namespace opwire::cpu {

absl::Span<const OffsetPair> Table::Pixels(const Coordinates& box, const TileBuffer& a,
                                           const TileBuffer& other) {
  if (std::exchange(box_, box) == box) return entries();
  end_ = begin_;
  ForEachPoint({box[0], box[1], box[2], 1}, [&](const Coordinates& row) {
    const OffsetPair start{a.OffsetOfOutput(row), other.OffsetOfOutput(row)};
    const OffsetPair step{a.scale[3] * a.steps[3], other.scale[3] * other.steps[3]};
    for (int64_t i = 0; i < box[3]; ++i) Add(start.a + i * step.a, start.other + i * step.other);
  });
  return entries();
}

Tile::Tile(const TilePlan& plan, const ConvTensors& tensors, int64_t worker)
    : plan_(plan),
      tensors_(tensors),
      worker_(worker),
      scratch_(tensors.scratch + worker * plan.worker_bytes),
      free_table_(reinterpret_cast<OffsetPair*>(scratch_ + plan.tables_offset)),
      next_(plan.tiles() * worker / plan.workers),
      end_(plan.tiles() * (worker + 1) / plan.workers) {
  if (tensors.bias != nullptr) PackBias(plan, tensors.bias, scratch_ + plan.bias_offset);
  if (plan.job.wants_dfilter()) {
    std::memset(scratch_ + plan.dfilter_offset, 0, plan.dfilter_bytes());
  }
}

bool Tile::Next() {
  if (next_ == end_ || IsCancelled()) return false;
  int64_t tile = next_++;
  first_unit_ = tile % plan_.slices * plan_.slice_units;
  end_unit_ = std::min(first_unit_ + plan_.slice_units, plan_.units);
  tile /= plan_.slices;
  for (int a = kTileAxes - 1; a >= 0; --a) {
    corner_[a] = tile % plan_.tile_counts[a] * plan_.tile[a];
    tile /= plan_.tile_counts[a];
  }
  return true;
}

void Tile::LookAhead(Prefetcher& prefetcher) const {
  prefetcher.StartTile();
  Tile next = *this;
  if (!next.Next()) return;
  const auto add = [&](const TileBuffer& buffer, const void* tensor) {
    if (tensor == nullptr) return;
    bool is_first = true;
    next.ForEachRun(buffer, tensor, [&](const PixelRun& run) {
      if (std::exchange(is_first, false)) prefetcher.Add(RegionOf(run));
    });
  };
  if (!plan_.Streams(plan_.dx)) add(plan_.dx, tensors_.dx);
  if (!plan_.Streams(plan_.y)) add(plan_.y, tensors_.y);
  if (plan_.job.sums_dx() && tensors_.sums[kX] != tensors_.x_maker[kX])
    add(plan_.dx, tensors_.sums[kX]);
  add(plan_.dy, tensors_.dy);
  for (const Role role : {kX, kDy}) add(plan_.dy, tensors_.dy_maker[role]);
  add(plan_.x, tensors_.x);
  for (const Role role : {kX, kDy}) add(plan_.x, tensors_.x_maker[role]);
}

Table Tile::NewTable(int64_t capacity) {
  return Table(std::exchange(free_table_, free_table_ + capacity));
}

const std::byte* Tile::bias(int64_t unit) const {
  if (tensors_.bias == nullptr) return nullptr;
  return scratch_ + plan_.bias_offset + unit * plan_.y.unit_blocks * plan_.packing.vector_bytes;
}

void Tile::PackX() {
  const auto& maker = plan_.job.x_maker;
  maker ? Make(plan_.x, *maker, tensors_.x_maker) : Pack(plan_.x, tensors_.x, x_written_);
}

void Tile::PackDy() {
  const auto& maker = plan_.job.dy_maker;
  maker ? Make(plan_.dy, *maker, tensors_.dy_maker) : Pack(plan_.dy, tensors_.dy, dy_written_);
}

void Tile::UnpackY() const {
  if (!plan_.y.is_view || plan_.job.epilogue.run) {
    ForEachRun(plan_.y, tensors_.y, [&](const PixelRun& run) {
      if (!plan_.y.is_view) plan_.packing.unpack(run);
      if (plan_.job.epilogue.run) RunEpilogue(run);
    });
  }
  if (plan_.job.sums_y()) AddToSums();
}

void Tile::UnpackDx() const {
  if (!plan_.dx.is_view) ForEachRun(plan_.dx, tensors_.dx, plan_.packing.unpack);
  if (plan_.job.sums_dx()) AddToSums();
}

void Tile::Make(const TileBuffer& buffer, const PixelMap& maker,
                const PixelOperands& operands) const {
  maker.Run(operands, {corner_[3], BoxOf(buffer)[3]},
            {scratch_ + buffer.offset, buffer.steps[3], buffer.block_step, /*pads=*/true});
}

void Tile::AddToSums() const {
  if (const auto& sums = plan_.job.sums) {
    const TileBuffer& buffer = plan_.job.sums_y() ? plan_.y : plan_.dx;
    const void* summed = plan_.job.sums_y() ? tensors_.y : tensors_.dx;
    sums->Add(tensors_.sums, {corner_[3], BoxOf(buffer)[3]}, {summed, CopyOf(buffer)},
              tensors_.tallies, worker_);
  }
}

bool Tile::Overlap::Contains(const Overlap& other) const {
  for (int a = 0; a < kTileAxes; ++a) {
    if (other.first[a] < first[a] || other.first[a] + other.size[a] > first[a] + size[a]) {
      return false;
    }
  }
  return true;
}

Tile::Overlap Tile::OverlapOf(const TileBuffer& buffer) const {
  Overlap overlap;
  for (int a = 0; a < kTileAxes; ++a) {
    const int64_t start = corner_[a] * buffer.scale[a] + buffer.shift[a];
    overlap.first[a] = std::max<int64_t>(0, -start);
    const int64_t end = std::min(buffer.size[a], buffer.tensor_size[a] - start);
    overlap.size[a] = std::max<int64_t>(0, end - overlap.first[a]);
  }
  return overlap;
}

std::byte* Tile::UnitOf(const TileBuffer& buffer, const void* tensor, int64_t unit) const {
  if (!buffer.is_view) return scratch_ + buffer.offset + (unit - first_unit_) * buffer.unit_step();
  const int64_t channel = unit * plan_.unit_groups * buffer.group_channels;
  return ToPack(tensor) + buffer.OffsetOfOutput(corner_) + channel * SizeOf(plan_.job.dtype);
}

void Tile::ForEachRun(const TileBuffer& buffer, const void* tensor,
                      absl::FunctionRef<void(const PixelRun&)> visit) const {
  const Overlap overlap = OverlapOf(buffer);
  if (Volume(overlap.size) == 0) return;
  const ConvGeometry& geometry = plan_.job.geometry;
  const int64_t plane = Volume(buffer.tensor_size) / buffer.tensor_size[0];
  const int64_t channels = buffer.group_channels * geometry.groups;
  const int64_t first_group = first_unit_ * plan_.unit_groups;
  const int64_t groups = std::min(end_unit_ * plan_.unit_groups, geometry.groups) - first_group;
  PixelRun run{.pixel_step = geometry.window.channel_last ? channels : 1,
               .channel_step = geometry.window.channel_last ? 1 : plane,
               .items = plan_.is_lanewise() ? groups : buffer.group_channels,
               .interleave = plan_.is_lanewise() ? buffer.group_channels : 1,
               .width = overlap.size[3],
               .rows = overlap.size[3] == buffer.tensor_size[3] ? overlap.size[2] : 1,
               .block_step = buffer.block_step,
               .row_step = buffer.steps[2]};
  const Coordinates runs = {overlap.size[0], overlap.size[1], overlap.size[2] / run.rows, 1};
  ForEachPoint(runs, [&](Coordinates cell) {
    Coordinates at;
    for (int a = 0; a < kTileAxes; ++a) {
      cell[a] += overlap.first[a];
      at[a] = corner_[a] * buffer.scale[a] + buffer.shift[a] + cell[a];
    }
    const int64_t pixel = (at[1] * buffer.tensor_size[2] + at[2]) * buffer.tensor_size[3] + at[3];
    const int64_t element = at[0] * plane * channels + pixel * run.pixel_step +
                            first_group * buffer.group_channels * run.channel_step;
    run.tensor = ToPack(tensor) + element * SizeOf(plan_.job.dtype);
    if (!buffer.is_view) run.packed = scratch_ + buffer.offset + buffer.OffsetOf(cell);
    visit(run);
  });
}

void Tile::Pack(const TileBuffer& buffer, const void* tensor, Overlap& written) const {
  if (tensor == nullptr || buffer.is_view) return;
  const Overlap overlap = OverlapOf(buffer);
  if (!overlap.Contains(std::exchange(written, overlap))) {
    std::memset(scratch_ + buffer.offset, 0, buffer.bytes);
  }
  ForEachRun(buffer, tensor, plan_.packing.pack);
}

Prefetcher::Region Tile::RegionOf(const PixelRun& run) const {
  int64_t count = run.items * run.interleave;
  int64_t length = run.rows * run.width;
  int64_t step = run.channel_step;
  if (run.channel_step == 1) {
    std::swap(count, length);
    step = run.pixel_step;
  }
  if (step == length) length *= std::exchange(count, 1);
  const auto bytes = static_cast<int64_t>(SizeOf(plan_.job.dtype));
  return {run.tensor, length * bytes, step * bytes, count};
}

void Tile::RunEpilogue(const PixelRun& run) const {
  const Prefetcher::Region region = RegionOf(run);
  const size_t bytes = SizeOf(plan_.job.dtype);
  for (int64_t i = 0; i < region.count; ++i) {
    const int64_t start = region.start + i * region.step - static_cast<std::byte*>(tensors_.y);
    plan_.job.epilogue.run(tensors_.epilogue_inputs, tensors_.y, start / bytes,
                           (start + region.bytes) / bytes);
  }
}

}  // namespace opwire::cpu
