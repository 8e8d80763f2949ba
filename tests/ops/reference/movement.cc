// Ops whose outputs are inputs moved, or for interpolation blended.
#include <algorithm>
#include <cmath>
#include <string>
#include <variant>

#include "tests/ops/reference/tape.h"

namespace opwire::test::reference {
namespace {

Array Reshape(const Arrays& in, const Attrs& attrs) {
  Shape shape = attrs.Ints({"shape"}, 1, 0);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) shape[axis] = in[0].shape[axis];
  }
  for (int64_t& size : shape) {
    if (size == -1) size = std::ssize(in[0].data) / -ElementCount(shape);
  }
  return Reshaped(in[0], shape);
}

Array Transpose(const Arrays& in, const Attrs& attrs) {
  const auto permuted = [&](const Shape& list) {
    Shape result;
    for (const int64_t axis : attrs.Ints({"perm"}, 1, 0))
      result.push_back(list[AxisOf(axis, in[0].rank())]);
    return result;
  };
  Array y(permuted(in[0].shape));
  for (const Shape& at : Indices(in[0].shape)) y[permuted(at)] = in[0][at];
  return y;
}

Array Expand(const Arrays& in, const Attrs& attrs) {
  Shape shape = attrs.Ints({"shape"}, 1, 0);
  std::ranges::replace(shape, -1, 1);
  return Tabulate(Broadcast(shape, in[0].shape), [&](const Shape& at) { return in[0][at]; });
}

Array Concat(const Arrays& in, const Attrs& attrs) {
  const int axis = AxisOf(attrs.Int({"axis"}, 0), in[0].rank());
  Shape shape = in[0].shape;
  for (size_t i = 1; i < in.size(); ++i) shape[axis] += in[i].shape[axis];
  return Tabulate(shape, [&](Shape at) {
    auto x = in.begin();
    for (; at[axis] >= x->shape[axis]; ++x) at[axis] -= x->shape[axis];
    return (*x)[at];
  });
}

Array Pad(const Arrays& in, const Attrs& attrs) {
  const Array& x = in[0];
  const Shape pads = attrs.Ints({"paddings", "pad"}, 1, 0);
  const int pairs = static_cast<int>(pads.size() / 2);
  const int last = attrs.Word({"data_format"}, "nchw").ends_with('c') ? x.rank() - 2 : x.rank() - 1;
  Shape begins(x.rank()), shape = x.shape;
  for (int64_t i = 0; i < pairs; ++i) {
    const int64_t axis = pairs == x.rank() ? i : last - i;
    begins[axis] = pads[2 * i];
    shape[axis] += pads[2 * i] + pads[2 * i + 1];
  }
  const std::string mode = attrs.Word({"mode"}, "constant");
  return Tabulate(shape, [&](Shape at) -> Number {
    for (int axis = 0; axis < x.rank(); ++axis) {
      const int64_t size = x.shape[axis];
      int64_t& i = at[axis] -= begins[axis];
      if (i >= 0 && i < size) continue;
      if (mode == "constant") return attrs.Number({"value"}, 0);
      if (mode == "reflect") i = i < 0 ? -i : 2 * (size - 1) - i;
      if (mode == "replicate") i = i < 0 ? 0 : size - 1;
      if (mode == "circular") i = (i + size) % size;
    }
    return x[at];
  });
}

// Where output `i` of `out` reads an axis of `in` cells, before clamping.
double SourceOf(double i, double in, double out, double ratio, const Attrs& attrs) {
  const std::string mode = attrs.Word({"mode"}, "nearest");
  if (in == out) return i;
  if (mode.starts_with("nearest")) {
    const double centre = mode == "nearest" ? i : i + 0.5;
    return std::floor(static_cast<float>(centre * static_cast<float>(ratio)));
  }
  if (attrs.Flag({"align_corners"}, false)) return out == 1 ? 0 : i * (in - 1) / (out - 1);
  return attrs.Int({"align_mode"}, 0) == 1 ? i * ratio : (i + 0.5) * ratio - 0.5;
}

// Keys's kernel, with a = -0.75.
double ComputeCubicWeight(double distance) {
  const double square = distance * distance, cube = square * distance;
  return distance <= 1 ? 1.25 * cube - 2.25 * square + 1
                       : -0.75 * cube + 3.75 * square - 6 * distance + 3;
}

Array Interpolate(const Arrays& in, const Attrs& attrs) {
  Array x = in[0];
  const Shape sizes = attrs.Ints({"size"}, x.rank() - 2, 0);
  const auto* factors = std::get_if<client::Attribute::Floats>(attrs.Find({"scale_factor"}));
  for (int axis = 2; axis < x.rank(); ++axis) {
    const auto cells = static_cast<double>(x.shape[axis]);
    const double factor =
        factors != nullptr ? (*factors)[axis - 2] : attrs.Number({"scale_factor"}, 0);
    const double out =
        factor > 0 ? std::floor(cells * factor) : static_cast<double>(sizes[axis - 2]);
    const double ratio = factor > 0 ? 1 / factor : cells / out;
    Shape shape = x.shape;
    shape[axis] = static_cast<int64_t>(out);
    x = Tabulate(shape, [&](Shape at) {
      const double position = SourceOf(static_cast<double>(at[axis]), cells, out, ratio, attrs);
      if (attrs.Word({"mode"}, "").ends_with("cubic")) {
        Number sum = 0;
        for (const int tap : {-1, 0, 1, 2}) {
          const double cell = std::floor(position) + tap;
          at[axis] = static_cast<int64_t>(std::clamp(cell, 0.0, cells - 1));
          sum = sum + x[at] * ComputeCubicWeight(std::abs(position - cell));
        }
        return sum;
      }
      const double source = std::clamp(position, 0.0, cells - 1);
      const double share = source - std::floor(source);
      at[axis] = static_cast<int64_t>(source);
      const Number below = x[at];
      ++at[axis];
      return share == 0 ? below : below * (1 - share) + x[at] * share;
    });
  }
  return x;
}

const Registration kOps[] = {
    {{"reshape"}, Recorded(Reshape)}, {{"transpose"}, Recorded(Transpose)},
    {{"expand"}, Recorded(Expand)},   {{"concat"}, Recorded(Concat)},
    {{"pad"}, Recorded(Pad)},         {{"interpolate"}, InEitherLayout(Recorded(Interpolate))},
};

}  // namespace
}  // namespace opwire::test::reference
