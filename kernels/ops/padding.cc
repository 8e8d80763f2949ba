#include <algorithm>
#include <limits>

#include "kernels/ops/registry.h"
#include "kernels/ops/window.h"

namespace opwire {
namespace {

enum class Mode : uint8_t { kConstant, kReflect, kReplicate, kCircular };

struct Margin {
  int64_t begin = 0;
  int64_t end = 0;
};

Ints FlatPaddings(const AttrReader& attrs) {
  const Attr* attr = attrs.Find("paddings");
  const auto* nested = attr != nullptr ? std::get_if<std::vector<Ints>>(&attr->value) : nullptr;
  if (nested == nullptr) return attrs.IntList("paddings");
  Ints list;
  for (const Ints& pair : *nested) {
    if (pair.size() != 2) attrs.Reject("paddings", "(begin, end) pairs");
    list.insert(list.end(), pair.begin(), pair.end());
  }
  return list;
}

// One for each axis of x.
std::vector<Margin> ReadMargins(const OpCall& call, Mode mode) {
  const Value& x = call.inputs[0];
  const Ints list = FlatPaddings(call.attrs);
  const int last_spatial = x.rank() - (IsChannelLast(call.attrs) ? 2 : 1);
  const size_t pairs = list.size() / 2;
  if (list.size() % 2 != 0 || pairs > x.rank()) {
    call.attrs.Reject("paddings",
                      absl::StrCat("a (begin, end) pair for each of x's ", x.rank(),
                                   " axes, or fewer pairs, from the last spatial axis back"));
  }
  std::vector<Margin> margins(x.rank());
  for (size_t i = 0; i < pairs; ++i) {
    const size_t axis = pairs == x.rank() ? i : last_spatial - i;
    const int64_t size = x.shape[axis];
    const auto [begin, end] = margins[axis] = {list[2 * i], list[2 * i + 1]};
    const int64_t low = mode == Mode::kConstant ? -size : 0;
    int64_t high = mode == Mode::kReflect ? std::max<int64_t>(size - 1, 0) : size;
    if (mode == Mode::kConstant || (mode == Mode::kReplicate && size > 0)) high = kMaxElements;
    if (std::min(begin, end) < low || std::max(begin, end) > high || size + begin + end < 0) {
      call.attrs.Reject(
          "paddings",
          absl::StrCat("in this mode, from ", low, " to ", high, " on axis ", axis, " of ",
                       ToString(x), low < 0 ? ", and no more cut off than is there" : ""));
    }
  }
  return margins;
}

Lowered PadWithConstant(Builder& b, const Value& x, const std::vector<Margin>& margins,
                        double value) {
  Shape shape = x.shape;
  Copy::Piece inner = WholePiece(x.shape);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto [begin, end] = margins[axis];
    shape[axis] += begin + end;
    inner[axis].source_start = std::max<int64_t>(-begin, 0);
    inner[axis].target_start = std::clamp<int64_t>(begin, 0, shape[axis]);
    inner[axis].count = std::max<int64_t>(
        x.shape[axis] + std::min<int64_t>(begin, 0) + std::min<int64_t>(end, 0), 0);
  }
  Values sources = {x};
  std::vector<Copy::Piece> pieces = {inner};
  if (value != 0) {
    // By way of f64, the value saturates in an integer type instead of wrapping.
    const Value filler = b.Cast(
        b.Map(value, {IsFloat(x.dtype) ? x.dtype : DType::kF64, Shape(x.rank(), 1)}), x.dtype);
    // Each axis fills a slab on both sides of what the earlier axes have left.
    Copy::Piece left = WholePiece(shape);
    for (Copy::Range& range : left) range.source_step = 0;
    const auto fill = [&](int axis, int64_t start, int64_t count) {
      left[axis].target_start = start;
      left[axis].count = count;
    };
    for (int axis = 0; axis < x.rank(); ++axis) {
      const int64_t start = inner[axis].target_start;
      const int64_t stop = start + inner[axis].count;
      fill(axis, 0, start);
      pieces.push_back(left);
      fill(axis, stop, shape[axis] - stop);
      pieces.push_back(left);
      fill(axis, start, stop - start);
    }
    sources.resize(pieces.size(), filler);
  }
  return {{b.Copy(sources, pieces, shape)}, [=](Builder& b, const Value& dy) {
            return Gradients{b.Copy({dy}, {Reversed(inner)}, x.shape)};
          }};
}

// One axis, padded from x's own elements.
struct Extension {
  int axis;
  Shape unpadded;
  std::vector<Copy::Piece> pieces;  // the margin before, x itself, and the margin after

  Extension(const Shape& shape, int axis, Margin margin, Mode mode)
      : axis(axis), unpadded(shape), pieces(3, WholePiece(shape)) {
    const int64_t size = shape[axis];
    Copy::Range& before = pieces[0][axis];
    Copy::Range& after = pieces[2][axis];
    before.count = pieces[1][axis].target_start = margin.begin;
    after.count = margin.end;
    after.target_start = margin.begin + size;
    if (mode == Mode::kCircular) {
      before.source_start = size - margin.begin;
    } else if (mode == Mode::kReflect) {
      before.source_start = margin.begin;
      after.source_start = size - 2;
      before.source_step = after.source_step = -1;
    } else {
      after.source_start = size - 1;
      before.source_step = after.source_step = 0;
    }
  }

  // Adds each element of `dy` to the place that it was copied from.
  Value Fold(Builder& b, const Value& dy, DType dtype) const {
    Expr total = b.Copy({dy}, {Reversed(pieces[1])}, unpadded);
    for (const Copy::Piece& piece : {pieces[0], pieces[2]}) {
      const Copy::Range& range = piece[axis];
      if (range.count == 0) continue;
      Copy::Piece back = Reversed(piece);
      Value source = dy;
      if (range.source_step == 0) {
        Shape shape = unpadded;
        shape[axis] = range.count;
        back[axis].target_start = 0;
        back[axis].target_step = 1;
        const Value margin = b.Copy({dy}, {back}, shape);
        shape[axis] = 1;
        source = b.Sum(margin, {WorkingType(dtype), shape});
        back = WholePiece(shape);
        back[axis].target_start = range.source_start;
      }
      total = total + b.Copy({source}, {back}, unpadded);
    }
    return b.Map(total, {dtype, unpadded});
  }
};

Lowered LowerPad(const OpCall& call) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const auto mode =
      static_cast<Mode>(call.attrs.Word("mode", {"constant", "reflect", "replicate", "circular"}));
  const double value = call.attrs.Float("value", 0, -kInfinity, kInfinity);
  const std::vector<Margin> margins = ReadMargins(call, mode);
  if (mode == Mode::kConstant) return PadWithConstant(call.builder, call.inputs[0], margins, value);

  Value y = call.inputs[0];
  std::vector<Extension> extensions;
  for (int axis = y.rank(); axis-- > 0;) {
    const int64_t added = margins[axis].begin + margins[axis].end;
    if (added == 0) continue;
    Shape shape = y.shape;
    extensions.emplace_back(shape, axis, margins[axis], mode);
    shape[axis] += added;
    y = call.builder.Copy({y, y, y}, extensions.back().pieces, shape);
  }
  return {{y}, [=](Builder& b, Value dy) {
            for (size_t i = extensions.size(); i-- > 0;) {
              dy = extensions[i].Fold(b, dy, i == 0 ? y.dtype : WorkingType(y.dtype));
            }
            return Gradients{dy};
          }};
}

}  // namespace

std::vector<OpDef> PaddingOps() {
  return {UnaryOp(
      "pad", "Adds cells at both ends of some axes", LowerPad,
      {{"paddings",
        "a (begin, end) pair for every axis, first to last; or fewer pairs, from the last spatial "
        "axis back, as in [left, right, top, bottom]",
        {"pad", "padding"}},
       {"mode", "constant (the default), reflect, replicate or circular"},
       {"value", "the constant; default 0", {"pad_value"}},
       DataFormatAttr()},
      TypeSet::kAny)};
}

}  // namespace opwire
