#include "tests/ops/random_layers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/ops/conformance.h"

namespace opwire::test {
namespace {

// Starts a call on an x of that channel-first shape, in either layout.
Case OnImage(Random& random, std::string op, const Shape& shape) {
  const std::string format = random.Pick({"NCHW", "NHWC"});
  return {std::move(op), {random.Uniform(InLayout(shape, format))}, {{"data_format", format}}};
}

Case RandomMatMul(Random& random) {
  const Shape stack = random.Ints(Rank(random, 0, 2), 1, 3);
  const int64_t depth = random.Int(1, 20);
  Case call{"matmul"};
  for (const char* name : {"transpose_x", "transpose_y"}) {
    const bool transposed = random.Chance();
    call.attrs[name] = transposed;
    Shape shape = Within(random, stack);
    shape.insert(shape.end(), {random.Int(1, 18), depth});
    if (transposed == call.inputs.empty()) std::iter_swap(shape.end() - 1, shape.end() - 2);
    call.inputs.push_back(random.Uniform(random.Chance(15) ? Shape{depth} : shape, -0.5, 1));
  }
  return call;
}

}  // namespace

int Rank(Random& random, int low, int high) { return static_cast<int>(random.Int(low, high)); }

Shape AnyShape(Random& random, int rank, int64_t smallest) {
  Shape shape = random.Ints(rank, smallest, 4);
  if (rank > 0 && random.Chance()) shape[random.Int(0, rank - 1)] = random.Int(5, 40);
  return shape;
}

Shape Within(Random& random, Shape shape) {
  if (random.Chance(30))
    shape.erase(shape.begin(), shape.begin() + random.Int(0, std::ssize(shape)));
  for (int64_t& size : shape) size = random.Chance(25) ? 1 : size;
  return shape;
}

int64_t FromEitherEnd(Random& random, int64_t axis, int rank) {
  return random.Chance() ? axis : axis - rank;
}

void Maybe(Random& random, Case& call, const char* name, const client::Attribute& value) {
  if (random.Chance()) call.attrs[name] = value;
}

Shape Shuffled(Random& random, int64_t count) {
  Shape order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < count; ++i) std::swap(order[i], order[random.Int(0, i)]);
  return order;
}

Case RandomFunction(Random& random) {
  Case call{random.Pick({"leaky_relu", "hard_sigmoid", "hard_swish", "silu", "gelu", "tanh",
                         "scale", "clip", "abs", "exp", "log", "sqrt", "rsqrt", "elu", "softplus",
                         "log_softmax", "pow"})};
  const bool positive = call.op == "log" || call.op == "pow" || call.op.ends_with("sqrt");
  call.inputs = {random.Uniform(AnyShape(random, Rank(random, 1, 4), 4), positive ? 0.01 : -5, 5)};
  if (call.op == "leaky_relu") Maybe(random, call, "negative_slope", random.Real(-1, 2));
  if (call.op == "elu") Maybe(random, call, "alpha", 0.5);
  if (call.op == "softplus") Maybe(random, call, random.Pick({"beta", "threshold"}), 2);
  if (call.op == "log_softmax") Maybe(random, call, "axis", 0);
  if (call.op == "pow") call.attrs["factor"] = random.Pick({1.0, 2.0, 3.0, 1.5});
  if (call.op == "gelu") Maybe(random, call, "approximate", true);
  if (call.op == "hard_sigmoid") {
    Maybe(random, call, "slope", 0.25);
    Maybe(random, call, "offset", 0.75);
  } else if (call.op == "clip") {
    Maybe(random, call, "min", -2);
    Maybe(random, call, "max", 1.5);
  } else if (call.op == "scale") {
    Maybe(random, call, "scale", random.Real(-2, 2));
    Maybe(random, call, "bias", random.Real(-2, 2));
    Maybe(random, call, "bias_after_scale", false);
  }
  return call;
}

Case RandomElementaryFunction(Random& random) {
  const std::string op = kElementaryOps[random.Int(0, std::ssize(kElementaryOps) - 1)];
  const bool is_bounded = op == "asin" || op == "acos" || op == "log1p" || op == "tan";
  const double limit = is_bounded ? 0.98 : 5;
  return {op, {random.Uniform(AnyShape(random, Rank(random, 1, 4), 4), -limit, limit)}};
}

Case RandomArithmetic(Random& random) {
  Case call{random.Pick({"add", "subtract", "multiply", "divide", "maximum", "minimum"})};
  const Shape shape = AnyShape(random, Rank(random, 0, 5));
  call.inputs = {random.Uniform(Within(random, shape), -1, 2),
                 random.Uniform(Within(random, shape), call.op == "divide" ? 0.25 : -1, 2)};
  return call;
}

Case RandomReduction(Random& random) {
  const int rank = Rank(random, 0, 5);
  Case call{random.Pick({"sum", "mean", "max", "min"}),
            {random.Uniform(AnyShape(random, rank), -0.5, 1)}};
  Shape axes = Shuffled(random, rank);
  axes.resize(random.Int(0, rank));
  for (int64_t& axis : axes) axis = FromEitherEnd(random, axis, rank);
  if (random.Chance(90)) call.attrs["axis"] = axes;
  Maybe(random, call, "keepdim", true);
  return call;
}

Case RandomArgReduction(Random& random) {
  const int rank = Rank(random, 0, 4);
  Case call{random.Pick({"argmax", "argmin"}), {random.Uniform(AnyShape(random, rank), -9, 9)}};
  for (double& value : call.inputs[0].data) {
    value = random.Chance(1) ? std::numeric_limits<double>::quiet_NaN() : std::round(value);
  }
  if (rank > 0 && random.Chance(80)) {
    call.attrs["axis"] = FromEitherEnd(random, random.Int(0, rank - 1), rank);
  }
  Maybe(random, call, "keepdim", true);
  return call;
}

Case RandomProduct(Random& random) {
  if (random.Chance(70)) return RandomMatMul(random);
  const Shape x = AnyShape(random, Rank(random, 1, 3));
  const int64_t outputs = random.Int(1, 20);
  const bool transposed = random.Chance();
  Case call{"linear",
            {random.Uniform(x),
             random.Uniform(transposed ? Shape{outputs, x.back()} : Shape{x.back(), outputs})},
            {{"transpose_weight", transposed}}};
  if (random.Chance()) call.inputs.push_back(random.Uniform({outputs}));
  return call;
}

Case RandomMovement(Random& random) {
  const int rank = Rank(random, 1, 5);
  Shape shape = AnyShape(random, rank);
  Case call{random.Pick({"reshape", "transpose", "expand", "concat"}), {random.Uniform(shape)}};
  if (call.op == "reshape") {
    std::reverse(shape.begin() + 1, shape.end());
    if (random.Chance()) shape[0] = 0;
    shape.insert(shape.end() - (rank > 1 ? 1 : 0), 1);
    if (random.Chance()) shape.back() = -1;
    call.attrs["shape"] = shape;
  } else if (call.op == "transpose") {
    Shape order = Shuffled(random, rank);
    for (int64_t& axis : order) axis = FromEitherEnd(random, axis, rank);
    call.attrs["perm"] = order;
  } else if (call.op == "expand") {
    call.inputs = {random.Uniform(Within(random, shape))};
    if (call.inputs[0].rank() > 0 && random.Chance()) shape.back() = -1;
    call.attrs["shape"] = shape;
  } else {
    const int64_t axis = random.Int(0, rank - 1);
    for (int64_t more = random.Int(0, 4); more > 0; --more) {
      shape[axis] = random.Int(0, 5);
      call.inputs.push_back(random.Uniform(shape));
    }
    call.attrs["axis"] = FromEitherEnd(random, axis, rank);
  }
  return call;
}

Case RandomPad(Random& random) {
  const int rank = Rank(random, 2, 4);
  Case call = OnImage(random, "pad", AnyShape(random, rank));
  const std::string mode = random.Pick({"constant", "reflect", "replicate", "circular"});
  const bool channel_last = reference::Attrs(call.attrs).Word({"data_format"}, "") == "nhwc";
  const int pairs = Rank(random, 1, rank);
  Shape pads;
  for (int i = 0; i < pairs; ++i) {
    const int64_t size =
        call.inputs[0].shape[pairs == rank ? i : rank - (channel_last ? 2 : 1) - i];
    int64_t most = mode == "reflect" ? size - 1 : size;
    if (mode == "constant" || mode == "replicate") most = 3;
    for (const int64_t pad : random.Ints(2, mode == "constant" ? -size / 2 : 0, most))
      pads.push_back(pad);
  }
  call.attrs[random.Pick({"paddings", "pad"})] = pads;
  call.attrs["mode"] = mode;
  Maybe(random, call, "value", -1.5);
  return call;
}

Case RandomInterpolation(Random& random) {
  const int rank = Rank(random, 1, 3);
  Shape shape = {random.Int(1, 2), random.Pick({1, 3, 18})};
  for (const int64_t size : random.Ints(rank, 1, 12 / rank)) shape.push_back(size);
  Case call = OnImage(random, "interpolate", shape);
  if (random.Chance()) {
    call.attrs["size"] = random.Ints(rank, 1, 24 / rank);
  } else if (random.Chance()) {
    call.attrs["scale_factor"] = 2;
  } else {
    std::vector<double> factors(rank);
    for (int i = 0; i < rank; ++i) factors[i] = random.Real(shape[i + 2] > 2 ? 0.4 : 1, 2.5);
    call.attrs["scale_factor"] = factors;
  }
  if (random.Chance(60)) {
    call.attrs["mode"] = random.Pick({"linear", "bilinear", "trilinear", "cubic", "bicubic"});
    call.attrs["align_corners"] = random.Chance(30);
    Maybe(random, call, "align_mode", 1);
  } else {
    Maybe(random, call, "mode", "nearest-exact");
  }
  return call;
}

// Sets of one or two elements have a gradient of nearly 0, against which no error is small.
Case RandomNorm(Random& random) {
  const int rank = Rank(random, 2, 5);
  Shape shape = random.Ints(rank, 1, 3), parameter;
  Case call;
  if (random.Chance()) {
    const int64_t groups = random.Int(1, 4);
    shape[1] = groups * random.Int(rank == 2 ? 4 : 2, 6);
    if (rank > 2) shape.back() = random.Int(4, 20);
    call = OnImage(random, "group_norm", shape);
    call.attrs["groups"] = groups;
    parameter = {shape[1]};
  } else {
    const int first = Rank(random, 0, rank - 1);
    shape.back() = random.Int(4, 40);
    call = {random.Pick({"layer_norm", "rms_norm"}), {random.Uniform(shape)}};
    if (first != (call.op == "rms_norm" ? rank - 1 : 1))
      call.attrs["begin_norm_axis"] = FromEitherEnd(random, first, rank);
    parameter = random.Chance() ? Shape(shape.begin() + first, shape.end())
                                : Shape{ElementCount(shape, first)};
  }
  for (int64_t more = random.Int(0, 2); more > 0; --more)
    call.inputs.push_back(random.Uniform(parameter));
  Maybe(random, call, "epsilon", 0.1);
  return call;
}

Case RandomTransposedConvolution(Random& random) {
  const int rank = Rank(random, 1, 3);
  const int64_t groups = random.Pick({1, 1, 2, 3});
  Shape x = {random.Int(1, 2), groups * random.Int(1, 3)}, filter = {x[1], random.Int(1, 3)};
  const Shape strides = random.Ints(rank, 1, 3), dilations = random.Ints(rank, 1, 4 - rank);
  Shape pads, extra, sizes;
  for (int i = 0; i < rank; ++i) {
    x.push_back(random.Int(1, 9 / rank));
    filter.push_back(random.Int(1, 5 - rank));
    const int64_t full = (x.back() - 1) * strides[i] + (filter.back() - 1) * dilations[i] + 1;
    const Shape pair = random.Ints(2, 0, (full - 1) / 2);
    pads.insert(pads.end(), pair.begin(), pair.end());
    extra.push_back(random.Int(0, std::max(strides[i], dilations[i]) - 1));
    sizes.push_back(full - pair[0] - pair[1] + extra.back());
  }
  Case call = OnImage(random, absl::StrCat("conv", rank, "d_transpose"), x);
  call.inputs.push_back(random.Uniform(filter));
  if (random.Chance()) call.inputs.push_back(random.Uniform({filter[1] * groups}));
  call.attrs.insert(
      {{"groups", groups}, {"strides", strides}, {"dilations", dilations}, {"paddings", pads}});
  if (random.Chance()) {
    call.attrs["output_size"] = sizes;
  } else {
    Maybe(random, call, "output_padding", extra);
  }
  return call;
}

Case RandomLoss(Random& random) {
  const int rank = Rank(random, 1, 4);
  const int64_t axis = random.Int(0, rank - 1), classes = random.Int(2, 40);
  Shape shape = random.Ints(rank, 1, 5);
  shape[axis] = classes;
  Case call{"softmax_cross_entropy",
            {random.Uniform(shape, -2, 2)},
            {{"axis", FromEitherEnd(random, axis, rank)},
             {"reduction", random.Pick({"none", "mean", "sum"})}}};
  const int ignored = random.Pick({-100, -1, 1, 255});
  if (ignored != -100) call.attrs["ignore_index"] = ignored;

  shape[axis] = 1;
  if (random.Chance()) shape.erase(shape.begin() + axis);
  Values& labels = call.inputs.emplace_back(Zeros(shape));
  labels.dtype = random.Pick({DType::kI32, DType::kI64});
  // The first item always counts, so that the mean exists.
  for (int64_t i = 1; i < labels.size(); ++i) {
    labels.data[i] = static_cast<double>(random.Chance(20) ? ignored : random.Int(0, classes - 1));
  }
  if (random.Chance(40)) call.inputs.push_back(random.Uniform({classes}, 0.25, 2));
  if (random.Chance(40)) call.attrs["label_smoothing"] = random.Pick({0.1, 1.0});
  return call;
}

Case RandomOptimizerStep(Random& random) {
  const Shape shape = AnyShape(random, Rank(random, 0, 4));
  Values rate = random.Uniform(Shape(random.Int(0, 1), 1), 0.1, 0.5);
  rate.dtype = random.Pick({DType::kNone, DType::kF32, DType::kF64});
  Case call{random.Pick({"sgd", "adamw"}), {random.Uniform(shape), random.Uniform(shape), rate}};
  Maybe(random, call, "weight_decay", 0.25);
  Maybe(random, call, "maximize", true);
  if (call.op == "sgd") {
    if (random.Chance()) call.inputs.push_back(random.Uniform(shape));
    if (random.Chance(80)) call.attrs["momentum"] = 0.9;
    Maybe(random, call, "dampening", 0.3);
    Maybe(random, call, "use_nesterov", true);
    return call;
  }
  Values step = Constant(Shape(random.Int(0, 1), 1), random.Pick({0, 1, 9, 100000}));
  step.dtype = random.Pick({DType::kI32, DType::kI64, DType::kF32, DType::kF64});
  call.inputs.insert(call.inputs.end(),
                     {random.Uniform(shape), random.Uniform(shape, 0, 0.01), step});
  if (random.Chance()) call.inputs.push_back(random.Uniform(shape, 0, 0.01));
  Maybe(random, call, "beta1", random.Pick({0.0, 0.5}));
  Maybe(random, call, "beta2", random.Pick({0.0, 0.999999}));
  Maybe(random, call, "epsilon", 0.1);
  return call;
}

}  // namespace opwire::test
