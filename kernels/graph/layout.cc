#include <algorithm>
#include <numeric>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/graph/passes.h"
#include "kernels/ir/builder.h"
#include "kernels/ir/geometry_queries.h"

namespace opwire {
namespace {

constexpr ValueId kNone = -1;

// Puts what a list has for the channel axis last.
template <typename List>
List Rotated(List list) {
  std::rotate(list.begin() + 1, list.begin() + 2, list.end());
  return list;
}

int RotatedAxis(int axis, int rank) {
  if (axis == 1) return rank - 1;
  return axis == 0 ? 0 : axis - 1;
}

Window* WindowOf(Primitive& primitive) {
  return std::visit(
      [](auto& each) -> Window* {
        if constexpr (requires { each.geometry.window; }) return &each.geometry.window;
        return nullptr;
      },
      primitive);
}

bool IsChannelFirstConvolution(const Node& node) {
  const ConvGeometry* geometry = GetConvGeometry(node);
  return geometry != nullptr && !geometry->window.channel_last;
}

// Rewrites a primitive for operands of `rank` whose channel axis has moved last, if it can be.
bool Rotate(Primitive& primitive, int rank) {
  if (Window* window = WindowOf(primitive)) return !std::exchange(window->channel_last, true);
  return std::visit(
      [&]<typename T>(T& each) {
        if constexpr (requires { each.axis; }) {
          each.axis = RotatedAxis(each.axis, rank);
        } else if constexpr (requires { each.geometry.axis; }) {
          each.geometry.axis = RotatedAxis(each.geometry.axis, rank);
        } else if constexpr (std::is_same_v<T, Copy>) {
          for (Copy::Piece& piece : each.pieces) {
            piece = Rotated(piece);
            for (auto& range : piece) range.source_axis = RotatedAxis(range.source_axis, rank);
          }
        } else {
          return std::is_same_v<T, Map> || std::is_same_v<T, Reduce> || std::is_same_v<T, Moments>;
        }
        return true;
      },
      primitive);
}

// Every value may exist in two forms. A node runs on the form that its large operands were made
// in, and the other form is made when something needs it.
class LayoutRewriter {
 public:
  explicit LayoutRewriter(Graph& graph)
      : graph_(graph),
        builder_(graph),
        plain_(graph.values.size(), kNone),
        last_(graph.values.size(), kNone),
        leaning_(graph.values.size(), Leaning::kPlain) {
    for (const ValueId id : graph.inputs) plain_[id] = id;
  }

  void Run() {
    for (const Node& node : std::exchange(graph_.nodes, {})) Rewrite(node);
    for (ValueId& id : graph_.outputs) id = Plain(id);
    for (Assertion& assertion : graph_.assertions)
      assertion.violations = Plain(assertion.violations);
  }

 private:
  enum class Leaning : uint8_t { kEither, kPlain, kLast };

  Leaning LeaningOf(ValueId id) const {
    const Shape& shape = graph_.values[id].shape;
    const bool same_bytes =
        shape.size() < 3 || shape[1] == 1 || ElementCount(absl::MakeSpan(shape).subspan(2)) == 1;
    return same_bytes ? Leaning::kEither : leaning_[id];
  }

  // A model that itself transposes into or out of channel-last form, as ConvNeXt does around each
  // block, only names the other form of a value.
  bool RewriteAsAlias(const Node& node) {
    const auto* copy = node.As<Copy>();
    if (copy == nullptr || node.inputs.size() != 1 || copy->pieces[0].size() < 3) return false;
    const ValueId from = node.inputs[0];
    const ValueId to = node.outputs[0];
    const Copy::Piece whole = WholePiece(graph_.values[from].shape);
    if (graph_.values[from].elements() != graph_.values[to].elements()) return false;
    if (copy->pieces[0] == Rotated(whole) && LeaningOf(from) == Leaning::kLast) {
      plain_[to] = last_[from];
      return true;
    }
    if (Rotated(copy->pieces[0]) != whole || LeaningOf(from) == Leaning::kLast) return false;
    last_[to] = Plain(from);
    leaning_[to] = Leaning::kLast;
    return true;
  }

  void Rewrite(const Node& node) {
    if (RewriteAsAlias(node)) return;
    const int rank = graph_.values[node.outputs[0]].rank();
    Primitive rotated = node.primitive;
    Leaning leaning = Leaning::kPlain;
    if (rank >= 3 && Rotate(rotated, rank)) {
      leaning = IsChannelFirstConvolution(node) ? Leaning::kLast : Leaning::kEither;
      for (const ValueId id : node.inputs) leaning = std::max(leaning, LeaningOf(id));
      if (leaning == Leaning::kEither && LeaningOf(node.outputs[0]) == Leaning::kEither) {
        leaning = Leaning::kPlain;
      }
    }
    // With no leaning, as when a small tensor is broadcast, both are written and one is dropped.
    if (leaning != Leaning::kLast) EmitPlain(node);
    if (leaning != Leaning::kPlain) EmitRotated(node, std::move(rotated));
    for (const ValueId id : node.outputs)
      leaning_[id] = last_[id] == kNone ? Leaning::kPlain : leaning;
  }

  void EmitPlain(Node node) {
    for (ValueId& id : node.inputs) id = Plain(id);
    for (const ValueId id : node.outputs) plain_[id] = id;
    graph_.nodes.push_back(std::move(node));
  }

  // Filters and biases are the same in both layouts.
  void EmitRotated(const Node& node, Primitive primitive) {
    const bool reads_filter = node.As<Conv>() != nullptr || node.As<ConvGradInput>() != nullptr;
    Node rotated{std::move(primitive), {}, {}};
    for (const ValueId id : node.inputs) {
      rotated.inputs.push_back(reads_filter && !rotated.inputs.empty() ? Plain(id) : Last(id));
    }
    for (const ValueId id : node.outputs) {
      const TensorDesc desc = graph_.values[id];
      rotated.outputs.push_back(node.As<ConvGradFilter>() != nullptr
                                    ? plain_[id] = id
                                    : last_[id] =
                                          graph_.AddValue({desc.dtype, Rotated(desc.shape)}));
    }
    graph_.nodes.push_back(std::move(rotated));
  }

  ValueId Last(ValueId id) {
    if (last_[id] == kNone) {
      last_[id] = builder_.Transpose(builder_.Get(plain_[id]), Rotated(AllAxes(id))).id;
    }
    return last_[id];
  }

  ValueId Plain(ValueId id) {
    if (plain_[id] == kNone) {
      Shape order = AllAxes(id);
      std::rotate(order.begin() + 1, order.end() - 1, order.end());
      plain_[id] = builder_.Transpose(builder_.Get(last_[id]), order).id;
    }
    return plain_[id];
  }

  Shape AllAxes(ValueId id) const {
    Shape axes(graph_.values[id].rank());
    std::iota(axes.begin(), axes.end(), 0);
    return axes;
  }

  Graph& graph_;
  Builder builder_;
  std::vector<ValueId> plain_;  // this and the next two by original value
  std::vector<ValueId> last_;
  std::vector<Leaning> leaning_;
};

}  // namespace

size_t CountChannelFirstConvolutions(const Graph& graph) {
  return std::ranges::count_if(graph.nodes, IsChannelFirstConvolution);
}

void MoveChannelsLast(Graph& graph) {
  LayoutRewriter(graph).Run();
  RemoveDeadNodes(graph);
}

}  // namespace opwire
