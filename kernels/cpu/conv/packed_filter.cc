#include "kernels/cpu/conv/packed_filter.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

// Below this, waking the other threads costs more than it saves.
constexpr int64_t kMinSharedElements = 1 << 15;

int ThreadsFor(const TilePlan& plan) {
  return plan.job.filter_elements() < kMinSharedElements ? 1 : plan.job.threads;
}

// Visits a tensor of [output channels, terms] in pieces of one vector's worth of lanes.
template <typename Visit>
void ForEachPiece(const TilePlan& plan, int threads, std::byte* tensor, int64_t terms,
                  std::byte* packed, Visit&& visit) {
  const int64_t lanes = plan.packing.lanes;
  const int64_t outputs = plan.job.group_outputs();
  const int64_t interleave = plan.is_lanewise() ? outputs : 1;
  const int64_t items = plan.is_lanewise() ? plan.job.geometry.groups : outputs;
  const int64_t pieces = CeilDiv(items, lanes);  // for each group, unless lanes are groups
  const int64_t block_step = terms * plan.packing.vector_bytes;
  const int64_t count = plan.is_lanewise() ? pieces : plan.units * pieces;
  ParallelFor(threads, count, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end && !IsCancelled(); ++i) {
      const int64_t item = i % pieces * lanes;
      const int64_t channel = i / pieces * outputs + item * interleave;
      visit(PixelRun{.tensor = tensor + channel * terms * SizeOf(plan.job.dtype),
                     .channel_step = terms,
                     .items = std::min(lanes, items - item),
                     .interleave = interleave,
                     .width = terms,
                     .packed = packed + i * interleave * block_step,
                     .block_step = block_step});
    }
  });
}

void PackTransposedFilter(const TilePlan& plan, const void* filter, std::byte* packed) {
  const int64_t outputs = plan.job.group_outputs();
  const int64_t block_step = plan.transposed_block_bytes();
  ParallelFor(
      ThreadsFor(plan), plan.job.geometry.out_channels, [&](int64_t begin, int64_t end, int) {
        for (int64_t channel = begin; channel < end && !IsCancelled(); ++channel) {
          plan.packing.pack(
              {.tensor = ToPack(filter) + channel * plan.filter_terms() * SizeOf(plan.job.dtype),
               .channel_step = plan.taps(),
               .items = plan.job.group_inputs(),
               .width = plan.taps(),
               .packed = packed + channel / outputs * plan.dx.unit_blocks * block_step +
                         channel % outputs * plan.taps() * plan.packing.vector_bytes,
               .block_step = block_step});
        }
      });
}

}  // namespace

size_t PackedFilterBytes(const TilePlan& plan, bool transposed) {
  return plan.units * (transposed ? plan.dx.unit_blocks * plan.transposed_block_bytes()
                                  : plan.filter_unit_bytes());
}

std::string PackedFilterLayout(const TilePlan& plan, bool transposed) {
  return absl::StrCat(transposed ? "transposed" : "",
                      ToString({plan.unit_groups, plan.job.geometry.groups,
                                plan.job.group_outputs(), plan.job.group_inputs(), plan.taps()}));
}

void PackFilter(const TilePlan& plan, bool transposed, const void* filter, std::byte* packed) {
  if (transposed) return PackTransposedFilter(plan, filter, packed);
  ForEachPiece(plan, ThreadsFor(plan), ToPack(filter), plan.filter_terms(), packed,
               plan.packing.pack);
}

void UnpackFilter(const TilePlan& plan, std::byte* packed, void* filter) {
  ForEachPiece(plan, ThreadsFor(plan), static_cast<std::byte*>(filter), plan.filter_terms(), packed,
               plan.packing.unpack);
}

void UnpackFilterGradient(const TilePlan& plan, std::byte* scratch, void* dfilter) {
  ForEachPiece(plan, ThreadsFor(plan), static_cast<std::byte*>(dfilter), plan.filter_terms(),
               scratch + plan.dfilter_offset, [&](const PixelRun& run) {
                 AddOtherWorkers(plan, run.packed, run.interleave * run.block_step);
                 plan.packing.unpack(run);
               });
}

void AddOtherWorkers(const TilePlan& plan, std::byte* first, int64_t bytes) {
  for (int worker = 1; worker < plan.workers; ++worker) {
    plan.product.add(first + worker * plan.worker_bytes, first, bytes);
  }
}

void PackBias(const TilePlan& plan, const void* bias, std::byte* packed) {
  ForEachPiece(plan, 1, ToPack(bias), 1, packed, plan.packing.pack);
}

}  // namespace opwire::cpu
