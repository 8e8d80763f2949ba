#include <algorithm>
#include <cstdint>
#include <ranges>

#include "kernels/portable/binding.h"

namespace opwire::portable {
namespace {

// The axis, among the first `candidates`, whose lanes would be idle least often. Near ties go to
// the outer one, which leaves longer runs of neighbouring memory.
int ChooseLaneAxis(const Shape& sizes, int candidates, int lanes) {
  constexpr double kGoodEnough = 0.9;
  int best = -1;
  double best_use = 0;
  for (int axis = 0; axis < candidates; ++axis) {
    const int64_t padded = (sizes[axis] + lanes - 1) / lanes * lanes;
    const double use =
        std::min(kGoodEnough, static_cast<double>(sizes[axis]) / static_cast<double>(padded));
    if (use < best_use) continue;
    best = axis;
    best_use = use;
  }
  return best;
}

LatticePlan PlanPiece(const Copy::Piece& piece, const Shape& source, const Shape& target,
                      int lanes) {
  const Shape source_strides = StridesOf(source);
  const Shape target_strides = StridesOf(target);
  Shape counts;
  Shape steps[2];
  int64_t starts[2] = {};
  for (size_t axis = 0; axis < piece.size(); ++axis) {
    const Copy::Range& range = piece[axis];
    counts.push_back(range.count);
    // A step that is never taken may be large enough to overflow.
    const int64_t moves = range.count > 1 ? 1 : 0;
    steps[0].push_back(moves * range.source_step * source_strides[range.source_axis]);
    steps[1].push_back(moves * range.target_step * target_strides[axis]);
    starts[0] += range.source_start * source_strides[range.source_axis];
    starts[1] += range.target_start * target_strides[axis];
  }
  LatticePlan plan = PlanLattice(counts, steps, lanes);
  for (int i = 0; i < 2; ++i) plan.layouts[i].start = starts[i];
  return plan;
}

}  // namespace

std::vector<CopyPass> PlanCopy(const Graph& graph, const Node& node, int lanes) {
  const Shape& target = graph.values[node.outputs[0]].shape;
  std::vector<CopyPass> passes;
  int64_t covered = 0;
  for (const auto& [input, piece] : std::views::enumerate(node.As<Copy>()->pieces)) {
    passes.push_back({static_cast<int>(input),
                      PlanPiece(piece, graph.values[node.inputs[input]].shape, target, lanes)});
    int64_t elements = 1;
    for (const Copy::Range& range : piece) elements *= range.count;
    covered += elements;
  }
  if (const Shape flat = {ElementCount(target)}; covered < flat[0]) {
    passes.insert(passes.begin(), {-1, PlanPiece({{.count = flat[0]}}, flat, flat, lanes)});
  }
  return passes;
}

Shape BroadcastStrides(const Shape& shape) {
  Shape strides = StridesOf(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

LatticePlan PlanLattice(const Shape& sizes, absl::Span<const Shape> strides, int lanes,
                        int outer_rank) {
  LatticePlan plan{.layouts = std::vector<Layout>(strides.size())};
  Shape merged;  // innermost first
  int inner_rank = 0;
  for (int axis = static_cast<int>(sizes.size()) - 1; axis >= 0; --axis) {
    if (sizes[axis] == 1) continue;
    const bool inner = axis >= outer_rank;
    bool continues = merged.size() > (inner ? 0 : inner_rank);
    for (size_t i = 0; continues && i < strides.size(); ++i) {
      continues = strides[i][axis] == plan.layouts[i].strides[merged.size() - 1] * merged.back();
    }
    if (continues) {
      merged.back() *= sizes[axis];
      continue;
    }
    for (size_t i = 0; i < strides.size(); ++i) {
      plan.layouts[i].strides[merged.size()] = strides[i][axis];
    }
    merged.push_back(sizes[axis]);
    inner_rank += inner ? 1 : 0;
  }

  Lattice& lattice = plan.lattice;
  lattice.lane_axis = ChooseLaneAxis(merged, inner_rank, lanes);
  if (lattice.lane_axis >= 0) {
    int64_t& size = merged[lattice.lane_axis];
    lattice.lane_extent = size;
    lattice.lane_gap = size = (size + lanes - 1) / lanes;
    for (Layout& layout : plan.layouts) {
      layout.lane_stride = layout.strides[lattice.lane_axis] * size;
    }
  }
  for (const int64_t size : merged) lattice.sizes[lattice.rank++] = Divider(size);
  plan.points = ElementCount(merged);
  return plan;
}

}  // namespace opwire::portable
