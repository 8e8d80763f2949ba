// Ops that read or write by index, sorting, and running sums.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/ops/reference/tape.h"

namespace opwire::test::reference {
namespace {

// For each selected element, its offset in x.
using Selector = Array (*)(const Arrays& in, size_t first_index, const Attrs& attrs);

Array SelectAlongAxis(const Arrays& in, size_t first_index, const Attrs& attrs) {
  const int axis = AxisOf(attrs.Int({"axis"}, 0), in[0].rank());
  return Tabulate(in[first_index].shape, [&](Shape at) {
    at[axis] = static_cast<int64_t>(in[first_index][at].value);
    return static_cast<double>(in[0].Offset(at));
  });
}

Array SelectByCoordinates(const Arrays& in, size_t first_index, const Attrs& attrs) {
  const Shape& sizes = in[0].shape;
  const int axis = AxisOf(attrs.Int({"axis"}, 0), in[0].rank());
  Shape points;
  for (size_t i = first_index; i < in.size(); ++i) points = Broadcast(points, in[i].shape);
  Shape shape(sizes.begin(), sizes.begin() + axis);
  shape.append_range(points);
  shape.insert(shape.end(), sizes.begin() + axis + static_cast<int>(in.size() - first_index),
               sizes.end());
  return Tabulate(shape, [&](const Shape& at) {
    const auto rest = at.begin() + axis + std::ssize(points);
    Shape source(at.begin(), at.begin() + axis);
    for (size_t i = first_index; i < in.size(); ++i) {
      const auto index = static_cast<int64_t>(in[i][Shape(at.begin() + axis, rest)].value);
      source.push_back(index < 0 ? index + sizes[source.size()] : index);
    }
    source.insert(source.end(), rest, at.end());
    return static_cast<double>(in[0].Offset(source));
  });
}

Array SelectSlice(const Arrays& in, size_t /*first_index*/, const Attrs& attrs) {
  Values offsets = Zeros(in[0].shape);
  std::iota(offsets.data.begin(), offsets.data.end(), 0);
  const Values sliced = Evaluate({"slice", {offsets}, attrs.all()}).outputs[0];
  Array selected(sliced.shape);
  std::ranges::copy(sliced.data, selected.data.begin());
  return selected;
}

Array ReadOffsets(const Array& x, Array offsets) {
  for (Number& each : offsets.data) each = x.data[static_cast<size_t>(each.value)];
  return offsets;
}

Op MakeRead(Selector select) {
  return Recorded([=](const Arrays& in, const Attrs& attrs) {
    return ReadOffsets(in[0], select(in, 1, attrs));
  });
}

Op MakeWrite(Selector select) {
  return Recorded([=](const Arrays& in, const Attrs& attrs) {
    const Array offsets = select(in, 2, attrs);
    Array y = in[0];
    for (const Shape& at : Indices(offsets.shape)) {
      Number& target = y.data[static_cast<size_t>(offsets[at].value)];
      target = attrs.Flag({"accumulate"}, false) ? target + in[1][at] : in[1][at];
    }
    return y;
  });
}

// It has no slope in the padding row, and so is not checked by finite differences with one.
Array Embedding(const Arrays& in, const Attrs& attrs) {
  Shape shape = in[0].shape;
  shape.push_back(in[1].shape[1]);
  return Tabulate(shape, [&](const Shape& at) {
    const auto row = static_cast<int64_t>(in[0][Shape(at.begin(), at.end() - 1)].value);
    const Number weight = in[1][{row, at.back()}];
    return row == attrs.Int({"padding_idx"}, -1) ? Number(weight.value) : weight;
  });
}

Op MakeSort(bool is_topk) {
  return [=](const Inputs& inputs, const Attrs& attrs) {
    const bool is_descending = attrs.Flag({"descending", "largest"}, is_topk);
    const auto is_less = [](double a, double b) {
      return a < b || (!std::isnan(a) && std::isnan(b));
    };
    Values indices{.dtype = DType::kI64};
    Evaluation evaluation = Recorded([&](const Arrays& in, const Attrs&) {
      const Array& x = in[0];
      const int axis = AxisOf(attrs.Int({"axis"}, -1), x.rank());
      Shape rows = indices.shape = x.shape;
      rows[axis] = 1;
      indices.shape[axis] = attrs.Int({"k"}, x.shape[axis]);
      Array y(indices.shape);
      indices.data.resize(y.data.size());
      for (Shape at : Indices(rows)) {
        std::vector<Number> row;
        for (; at[axis] < x.shape[axis]; ++at[axis]) row.push_back(x[at]);
        Shape order(row.size());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
          return is_less(row[is_descending ? b : a].value, row[is_descending ? a : b].value);
        });
        for (at[axis] = 0; at[axis] < y.shape[axis]; ++at[axis]) {
          y[at] = row[order[at[axis]]];
          indices.data[y.Offset(at)] = static_cast<double>(order[at[axis]]);
        }
      }
      return y;
    })(inputs, attrs);
    evaluation.outputs.push_back(indices);
    return evaluation;
  };
}

Array Cumsum(const Arrays& in, const Attrs& attrs) {
  Array y = in[0];
  const int axis = AxisOf(attrs.Int({"axis"}, -1), y.rank());
  for (const Shape& at : Indices(y.shape)) {
    Shape previous = at;
    if (y.rank() > 0 && --previous[axis] >= 0) y[at] = y[at] + y[previous];
  }
  return y;
}

const Registration kOps[] = {
    {{"gather"}, MakeRead(SelectAlongAxis)},
    {{"scatter"}, MakeWrite(SelectAlongAxis)},
    {{"index"}, MakeRead(SelectByCoordinates)},
    {{"index_put"}, MakeWrite(SelectByCoordinates)},
    {{"slice_scatter"}, MakeWrite(SelectSlice)},
    {{"embedding"}, Recorded(Embedding)},
    {{"sort"}, MakeSort(/*is_topk=*/false)},
    {{"topk"}, MakeSort(/*is_topk=*/true)},
    {{"cumsum"}, Recorded(Cumsum)},
};

}  // namespace
}  // namespace opwire::test::reference
