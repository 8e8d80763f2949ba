#include "tests/ops/random_graph.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/ops/conformance.h"
#include "tests/ops/random_layers.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

// Large enough that normalising constant data does not magnify its rounding errors.
constexpr double kEpsilon = 0.1;
constexpr int64_t kLargestToGrow = 600;

std::string Name(size_t id) { return absl::StrCat("v", id); }

void AddTo(Values& total, const Values& term) {
  for (int64_t i = 0; i < total.size(); ++i) total.data[i] += term.data[i];
}

}  // namespace

RandomGraph::RandomGraph(Random& random) : random_(random) {
  images_ = {
      Input({random.Int(1, 3), random.Pick({1, 3, 4, 8}), random.Int(3, 7), random.Int(3, 7)})};
  for (int64_t layers = random.Int(3, 14); layers > 0; --layers) {
    const Id x =
        random.Chance(75) ? images_.back() : images_[random.Int(0, std::ssize(images_) - 1)];
    const auto layer =
        random.Pick({&RandomGraph::Convolve, &RandomGraph::Convolve, &RandomGraph::Convolve,
                     &RandomGraph::Resize, &RandomGraph::Normalize, &RandomGraph::Activate,
                     &RandomGraph::Activate, &RandomGraph::Combine, &RandomGraph::Combine,
                     &RandomGraph::Move, &RandomGraph::Detour});
    images_.push_back((this->*layer)(x));
  }
  outputs_ = {images_.back()};
  for (int64_t more = random.Int(0, 3); more > 0; --more) {
    const Id id = random.Chance(20) ? outputs_.back() : random.Int(0, std::ssize(values_) - 1);
    if (!constant_[id]) outputs_.push_back(id);
  }

  for (const Id id : inputs_) graph_.Input(Name(id));
  for (const int64_t index : Shuffled(random, std::ssize(steps_))) {
    const Step& step = steps_[index];
    client::Node node{.op = step.call.op, .outputs = {Name(step.output)}, .attrs = step.call.attrs};
    for (const Id id : step.inputs) node.inputs.push_back(Name(id));
    graph_.Add(std::move(node));
  }
  for (const Id id : outputs_) graph_.Output(Name(id));
}

std::vector<Values> RandomGraph::Gradients(const std::vector<uint32_t>& chosen,
                                           const std::vector<Values>& output_grads) const {
  std::vector<Values> totals;
  totals.reserve(values_.size());
  for (const Values& value : values_) totals.push_back(Zeros(value.shape));
  for (size_t i = 0; i < chosen.size(); ++i) AddTo(totals[outputs_[chosen[i]]], output_grads[i]);
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    const client::Tensor dy = ToTensor(totals[step->output], DType::kF64);
    const auto grads =
        Must(Conformance::Call(step->call, DType::kF64, {.output_grads = {dy}})).grads;
    for (size_t i = 0; i < grads.size(); ++i) {
      if (grads[i]) AddTo(totals[step->inputs[i]], FromTensor(grads[i]));
    }
  }
  std::vector<Values> grads;
  grads.reserve(inputs_.size());
  for (const Id id : inputs_) grads.push_back(totals[id]);
  return grads;
}

std::string RandomGraph::ToString() const {
  std::string text;
  for (const Step& step : steps_) {
    absl::StrAppend(&text, step.output, " from ", absl::StrJoin(step.inputs, ","), ": ",
                    test::ToString(step.call), "\n");
  }
  return absl::StrCat(text, "inputs ", absl::StrJoin(inputs_, ","), "; outputs ",
                      absl::StrJoin(outputs_, ","));
}

std::vector<Values> RandomGraph::ValuesOf(const std::vector<Id>& ids) const {
  std::vector<Values> values;
  values.reserve(ids.size());
  for (const Id id : ids) values.push_back(values_[id]);
  return values;
}

RandomGraph::Id RandomGraph::Input(const Shape& shape, double low, double high, bool constant) {
  // f32 holds them exactly, so that both types start from the same numbers.
  values_.push_back(Rounded(random_.Uniform(shape, low, high), DType::kF32));
  constant_.push_back(constant);
  return inputs_.emplace_back(values_.size() - 1);
}

RandomGraph::Id RandomGraph::Apply(const std::string& op, const std::vector<Id>& inputs,
                                   const client::Attributes& attrs) {
  const Step& step = steps_.emplace_back(Case{op, ValuesOf(inputs), attrs}, inputs, values_.size());
  const Values y = FromTensor(Must(Conformance::Call(step.call, DType::kF64)).outputs[0]);
  values_.push_back({y.shape, y.data});
  constant_.push_back(false);
  return step.output;
}

RandomGraph::Id RandomGraph::Partner(Id x, int free_axis) {
  std::vector<Id> partners;
  for (const Id id : images_) {
    Shape shape = ShapeOf(id);
    if (free_axis >= 0) shape[free_axis] = ShapeOf(x)[free_axis];
    if (shape == ShapeOf(x)) partners.push_back(id);
  }
  return partners[random_.Int(0, std::ssize(partners) - 1)];
}

// Often with the sum and the activation that a back end may fuse into it.
RandomGraph::Id RandomGraph::Convolve(Id x) {
  const int64_t channels = ShapeOf(x)[1], kernel = random_.Pick({1, 3});
  const int64_t groups = random_.Chance(25) ? channels : 1;
  const int64_t outputs = groups > 1 || random_.Chance() ? channels : random_.Pick({1, 2, 5, 8});
  const bool transposed = random_.Chance(15);
  const int64_t fan_in = channels / groups * kernel * kernel;
  const double bound = std::sqrt(3 / static_cast<double>(fan_in));
  std::vector<Id> inputs = {x, Input({transposed ? channels : outputs,
                                      (transposed ? outputs : channels) / groups, kernel, kernel},
                                     -bound, bound)};
  if (random_.Chance()) inputs.push_back(Input({outputs}));
  Id y = Apply(
      transposed ? "conv2d_transpose" : "conv2d", inputs,
      {{"groups", groups}, {"paddings", kernel / 2}, {"strides", random_.Chance(15) ? 2 : 1}});
  if (ShapeOf(y) != ShapeOf(x)) return y;
  if (random_.Chance(20))
    y = Apply("conv2d", {y, inputs[1]}, {{"groups", groups}, {"paddings", kernel / 2}});
  if (random_.Chance(40)) y = Apply("add", {y, Partner(x)});
  return random_.Chance(40) ? Activate(y) : y;
}

RandomGraph::Id RandomGraph::Resize(Id x) {
  if (random_.Chance(30)) {
    return Apply(
        "interpolate", {x},
        {{"size", random_.Ints(2, 1, 7)}, {"mode", random_.Pick({"nearest", "bilinear"})}});
  }
  return Apply("pool2d", {x},
               {{"pooling_type", random_.Pick({"max", "avg"})},
                {"kernel_size", 3},
                {"paddings", 1},
                {"strides", random_.Int(1, 2)},
                {"adaptive", random_.Chance(15)}});
}

RandomGraph::Id RandomGraph::Normalize(Id x) {
  const Shape shape = ShapeOf(x), channels = {shape[1]};
  if (random_.Chance(20)) {
    return Apply("layer_norm", {x, Input({shape[3]})},
                 {{"begin_norm_axis", 3}, {"epsilon", kEpsilon}});
  }
  std::vector<Id> inputs = {x, Input(channels), Input(channels)};
  if (random_.Chance(30)) {
    return Apply("group_norm", inputs, {{"groups", 2 - shape[1] % 2}, {"epsilon", kEpsilon}});
  }
  inputs.push_back(Input(channels, -1, 1, /*constant=*/true));
  inputs.push_back(Input(channels, 0.5, 2, /*constant=*/true));
  return Apply("batch_norm", inputs, {{"is_test", random_.Chance(30)}, {"epsilon", kEpsilon}});
}

RandomGraph::Id RandomGraph::Activate(Id x) {
  if (random_.Chance(15)) return Apply("softmax", {x}, {{"axis", random_.Int(0, 3)}});
  return Apply(random_.Pick({"relu", "relu", "relu6", "leaky_relu", "sigmoid", "tanh", "silu",
                             "gelu", "hard_swish", "hard_sigmoid", "dropout_infer"}),
               {x});
}

RandomGraph::Id RandomGraph::Combine(Id x) {
  Shape shape = ShapeOf(x), axes;
  for (int axis = 0; axis < 4; ++axis) {
    if (random_.Chance()) shape[axes.emplace_back(axis)] = 1;
  }
  switch (random_.Int(0, 3)) {
    case 0:
      shape.erase(shape.begin(), shape.begin() + random_.Int(0, 4));
      return Apply(random_.Pick({"add", "multiply", "divide", "maximum"}),
                   {x, Input(shape, 0.5, 1.5)});
    case 1: {
      const Id gate = Apply("sigmoid", {Apply("mean", {x}, {{"axis", axes}, {"keepdim", true}})});
      if (random_.Chance(25)) return Apply("expand", {gate}, {{"shape", ShapeOf(x)}});
      return Apply(random_.Pick({"multiply", "subtract"}), {gate, x});
    }
    default:
      return Apply(random_.Pick({"add", "subtract", "multiply"}), {Partner(x), x});
  }
}

RandomGraph::Id RandomGraph::Move(Id x) {
  const auto axis = static_cast<int>(random_.Int(0, 3));
  switch (random_.Int(0, values_[x].size() > kLargestToGrow ? 1 : 3)) {
    case 0:
      return Apply(
          "slice", {x},
          {{"axes", axis}, {"starts", -1}, {"ends", -100}, {"strides", -random_.Int(1, 2)}});
    case 1:
      return Apply("transpose", {x}, {{"perm", Shuffled(random_, 4)}});
    case 2:
      return Apply("concat", {x, Partner(x, axis)}, {{"axis", axis}});
    default:
      return Apply("pad", {x},
                   {{"paddings", random_.Ints(2 * random_.Pick({2, 4}), 0, 1)},
                    {"mode", random_.Pick({"constant", "replicate", "circular"})},
                    {"value", random_.Pick({0.0, 0.25})}});
  }
}

// Leaves the image's layout, and comes back to it.
RandomGraph::Id RandomGraph::Detour(Id x) {
  const Shape shape = ShapeOf(x);
  const int64_t channels = shape[1];
  const double bound = std::sqrt(3 / static_cast<double>(channels));
  if (random_.Chance()) {
    Id y = Apply("transpose", {x}, {{"perm", {0, 2, 3, 1}}});
    if (random_.Chance())
      y = Apply("layer_norm", {y}, {{"begin_norm_axis", -1}, {"epsilon", kEpsilon}});
    y = Apply("linear", {y, Input({channels, channels}, -bound, bound), Input({channels})});
    return Apply("transpose", {y}, {{"perm", {0, 3, 1, 2}}});
  }
  Id y = Apply("reshape", {x}, {{"shape", {0, 0, -1}}});
  if (random_.Chance()) y = Apply("matmul", {Input({channels, channels}, -bound, bound), y});
  return Apply("reshape", {y}, {{"shape", shape}});
}

}  // namespace opwire::test
