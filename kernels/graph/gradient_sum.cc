#include "kernels/graph/gradient_sum.h"

#include <algorithm>
#include <map>
#include <utility>

namespace opwire {
namespace {

// The first and last index that a range writes.
std::pair<int64_t, int64_t> GetTargetBounds(const Copy::Range& range) {
  const int64_t last = range.target_start + (range.count - 1) * range.target_step;
  return {std::min(range.target_start, last), std::max(range.target_start, last)};
}

}  // namespace

void GradientSum::Add(Builder& builder, const Graph& graph, const Value& gradient) {
  const Node* producer = graph.nodes.empty() ? nullptr : &graph.nodes.back();
  const Copy* copy =
      producer != nullptr && producer->outputs[0] == gradient.id ? producer->As<Copy>() : nullptr;
  // A box keeps its source alive until Finish, so only small ones are deferred.
  if (copy == nullptr || copy->pieces.size() > 1 ||
      2 * graph.values[producer->inputs[0]].elements() > gradient.elements()) {
    return AddDense(builder, gradient);
  }
  boxes_.emplace_back(gradient, builder.Get(producer->inputs[0]), copy->pieces[0]);
}

void GradientSum::AddDense(Builder& builder, const Value& gradient) {
  total_ = total_ ? builder.Map(*total_ + gradient, gradient) : gradient;
}

std::optional<Value> GradientSum::Finish(Builder& builder) {
  if (boxes_.empty()) return total_;
  const Shape shape = boxes_[0].gradient.shape;
  size_t axis = 0;  // where the first box is the thinnest part of the value
  for (size_t other = 1; other < shape.size(); ++other) {
    const Copy::Piece& piece = boxes_[0].piece;
    if (shape[other] / piece[other].count > shape[axis] / piece[axis].count) axis = other;
  }
  const auto get_bounds = [&](const Box& box) { return GetTargetBounds(box.piece[axis]); };
  std::ranges::stable_sort(boxes_, {}, get_bounds);

  // Interval partitioning: each box joins a layer that ends before it starts.
  std::multimap<int64_t, std::vector<const Box*>> layers_by_end;
  for (const Box& box : boxes_) {
    const auto [first, last] = get_bounds(box);
    std::vector<const Box*> layer;
    if (!layers_by_end.empty() && layers_by_end.begin()->first < first) {
      layer = std::move(layers_by_end.extract(layers_by_end.begin()).mapped());
    }
    layer.push_back(&box);
    layers_by_end.emplace(last, std::move(layer));
  }
  for (const auto& [end, layer] : layers_by_end) {
    Values sources;
    std::vector<Copy::Piece> pieces;
    for (const Box* box : layer) {
      sources.push_back(box->source);
      pieces.push_back(box->piece);
    }
    AddDense(builder, builder.Copy(sources, std::move(pieces), shape));
  }
  boxes_.clear();
  return total_;
}

}  // namespace opwire
