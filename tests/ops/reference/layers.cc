// Layer and group norm, transposed convolution, the loss and the optimiser steps.
#include <algorithm>
#include <cmath>
#include <string>

#include "tests/ops/reference/tape.h"

namespace opwire::test::reference {
namespace {

// Standardises each run of `length` elements. A scale and a bias serve `repeat` elements in a row.
Array Standardize(const Arrays& in, const Attrs& attrs, int64_t length, int64_t repeat,
                  bool is_centred = true) {
  Array y = in[0];
  const auto count = static_cast<double>(length);
  for (int64_t first = 0; first < std::ssize(y.data); first += length) {
    Number sum = 0, squares = 0;
    for (int64_t i = first; is_centred && i < first + length; ++i) sum = sum + y.data[i];
    for (int64_t i = first; i < first + length; ++i) {
      y.data[i] = y.data[i] - sum / count;
      squares = squares + y.data[i] * y.data[i];
    }
    const Number deviation = Sqrt(squares / count + attrs.Number({"epsilon"}, 1e-5));
    for (int64_t i = first; i < first + length; ++i) {
      y.data[i] = y.data[i] / deviation;
      if (in.size() > 1) y.data[i] = y.data[i] * in[1].data[i / repeat % in[1].data.size()];
      if (in.size() > 2) y.data[i] = y.data[i] + in[2].data[i / repeat % in[2].data.size()];
    }
  }
  return y;
}

Array LayerNorm(const Arrays& in, const Attrs& attrs) {
  const int axis = AxisOf(attrs.Int({"begin_norm_axis"}, 1), in[0].rank());
  return Standardize(in, attrs, ElementCount(in[0].shape, axis), 1);
}

Array RmsNorm(const Arrays& in, const Attrs& attrs) {
  const int axis = AxisOf(attrs.Int({"begin_norm_axis"}, -1), in[0].rank());
  return Standardize(in, attrs, ElementCount(in[0].shape, axis), 1, /*is_centred=*/false);
}

Array GroupNorm(const Arrays& in, const Attrs& attrs) {
  const Shape& shape = in[0].shape;
  return Standardize(in, attrs, ElementCount(shape, 1) / attrs.Int({"groups"}, 1),
                     ElementCount(shape, 2));
}

// Each element of x adds a copy of its filters to y. Reads paddings as (begin, end) pairs.
Array ConvTranspose(const Arrays& in, const Attrs& attrs) {
  const Array &x = in[0], &filter = in[1];
  const int rank = x.rank() - 2;
  const int64_t groups = attrs.Int({"groups"}, 1);
  const Shape strides = attrs.Ints({"strides"}, rank, 1),
              dilations = attrs.Ints({"dilations"}, rank, 1);
  const Shape pads = attrs.Ints({"paddings"}, 2 * rank, 0),
              extra = attrs.Ints({"output_padding"}, rank, 0);
  const auto place = [&](size_t axis, int64_t cell, int64_t tap) {
    return cell * strides[axis] + tap * dilations[axis] - pads[2 * axis];
  };
  Shape shape = {x.shape[0], filter.shape[1] * groups};
  for (size_t i = 0; i < rank; ++i) {
    shape.push_back(attrs.Find({"output_size"}) != nullptr
                        ? attrs.Ints({"output_size"}, rank, 0)[i]
                        : place(i, x.shape[i + 2] - 1, filter.shape[i + 2] - 1) + 1 -
                              pads[2 * i + 1] + extra[i]);
  }

  Array y = Tabulate(shape, [&](const Shape& at) { return in.size() > 2 ? in[2].data[at[1]] : 0; });
  const std::vector<Shape> taps = Indices(filter.shape);
  for (const Shape& at : Indices(x.shape)) {
    for (const Shape& tap : taps) {
      if (tap[0] != at[1]) continue;
      Shape to = {at[0], at[1] / (x.shape[1] / groups) * filter.shape[1] + tap[1]};
      for (int i = 0; i < rank; ++i) to.push_back(place(i, at[i + 2], tap[i + 2]));
      const auto within = [](int64_t index, int64_t size) { return index >= 0 && index < size; };
      if (std::ranges::equal(to, shape, within)) y[to] = y[to] + x[at] * filter[tap];
    }
  }
  return y;
}

Array CrossEntropy(const Arrays& in, const Attrs& attrs) {
  const Array& x = in[0];
  const int axis = AxisOf(attrs.Int({"axis"}, -1), x.rank());
  Shape items = x.shape;
  items[axis] = 1;
  const Array labels = Reshaped(in[1], items);
  Number total = 0;
  double counted = 0;
  const Array losses = Tabulate(items, [&](Shape at) -> Number {
    const auto label = static_cast<int64_t>(labels[at].value);
    if (label == attrs.Int({"ignore_index"}, -100)) return 0;
    const auto get_weight = [&](int64_t index) {
      return in.size() > 2 ? in[2].data[index].value : 1;
    };
    const auto compute_loss = [&](int64_t index) {
      at[axis] = index;
      const Number chosen = x[at];
      Number odds = 0;
      for (at[axis] = 0; at[axis] < x.shape[axis]; ++at[axis]) odds = odds + Exp(x[at] - chosen);
      return Log(odds) * get_weight(index);
    };
    const double smoothing = attrs.Number({"label_smoothing"}, 0);
    Number loss = compute_loss(label) * (1 - smoothing);
    for (int64_t index = 0; smoothing > 0 && index < x.shape[axis]; ++index) {
      loss = loss + compute_loss(index) * smoothing / static_cast<double>(x.shape[axis]);
    }
    total = total + loss;
    counted += get_weight(label);
    return loss;
  });
  const std::string reduction = attrs.Word({"reduction"}, "none");
  if (reduction == "none") return Reshaped(losses, in[1].shape);
  return Tabulate({}, [&](const Shape&) { return reduction == "sum" ? total : total / counted; });
}

// The class weights have no gradient.
Evaluation EvaluateCrossEntropy(const Inputs& inputs, const Attrs& attrs) {
  const Evaluation evaluation = Recorded(CrossEntropy)(inputs, attrs);
  return {evaluation.outputs,
          [=](const Values& dy) { return std::vector{evaluation.backward(dy)[0]}; }};
}

Evaluation Sgd(const Inputs& in, const Attrs& attrs) {
  const double momentum = attrs.Number({"momentum"}, 0);
  const bool resumed = in.size() > 3;
  Values param = in[0], velocity = resumed ? in[3] : Zeros(param.shape);
  for (int64_t i = 0; i < param.size(); ++i) {
    double g = attrs.Flag({"maximize"}, false) ? -in[1].data[i] : in[1].data[i];
    g += attrs.Number({"weight_decay"}, 0) * param.data[i];
    if (momentum != 0) {
      double& v = velocity.data[i];
      v = resumed ? momentum * v + (1 - attrs.Number({"dampening"}, 0)) * g : g;
      g = attrs.Flag({"use_nesterov"}, false) ? g + momentum * v : v;
    }
    param.data[i] -= in[2].data[0] * g;
  }
  if (momentum == 0 && !resumed) return {{param}};
  return {{param, velocity}};
}

Evaluation AdamW(const Inputs& in, const Attrs& attrs) {
  const double beta1 = attrs.Number({"beta1"}, 0.9), beta2 = attrs.Number({"beta2"}, 0.999);
  std::vector<Values> out = in;
  out.erase(out.begin() + 1, out.begin() + 3);
  const double rate = in[2].data[0], step = ++out[3].data[0];
  for (int64_t i = 0; i < in[0].size(); ++i) {
    const double g = attrs.Flag({"maximize"}, false) ? -in[1].data[i] : in[1].data[i];
    const double m = out[1].data[i] = beta1 * out[1].data[i] + (1 - beta1) * g;
    double v = out[2].data[i] = beta2 * out[2].data[i] + (1 - beta2) * g * g;
    if (out.size() > 4) v = out[4].data[i] = std::max(out[4].data[i], v);
    out[0].data[i] *= 1 - rate * attrs.Number({"weight_decay"}, 0.01);
    out[0].data[i] -=
        rate * m / (1 - std::pow(beta1, step)) /
        (std::sqrt(v / (1 - std::pow(beta2, step))) + attrs.Number({"epsilon"}, 1e-8));
  }
  return {out};
}

const Registration kOps[] = {
    {{"layer_norm"}, Recorded(LayerNorm)},
    {{"rms_norm"}, Recorded(RmsNorm)},
    {{"group_norm"}, InEitherLayout(Recorded(GroupNorm))},
    {{"conv1d_transpose", "conv2d_transpose", "conv3d_transpose"},
     InEitherLayout(Recorded(ConvTranspose))},
    {{"softmax_cross_entropy"}, EvaluateCrossEntropy},
    {{"sgd"}, Sgd},
    {{"adamw"}, AdamW},
};

}  // namespace
}  // namespace opwire::test::reference
