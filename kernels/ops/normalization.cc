#include <algorithm>

#include "kernels/ops/registry.h"
#include "kernels/ops/window.h"

namespace opwire {
namespace {

// How many elements of x share one of `statistic`; 1 if there are none.
double SetSize(const Value& x, const TensorDesc& statistic) {
  const int64_t count = x.elements() == 0 ? 1 : x.elements() / statistic.elements();
  return static_cast<double>(count);
}

void CheckPerChannel(const OpCall& call, size_t index, int64_t channels) {
  if (call.inputs[index].shape != Shape{channels}) {
    call.RejectInput(index, "shape [", channels, "], one for each channel of x");
  }
}

// Appends the statistics that were taken from x, as flat tensors of its working type.
Lowered AppendStatistics(const OpCall& call, Lowered lowered, const Expr& mean,
                         const Value& variance) {
  if (!call.attrs.Bool("with_statistics", false)) return lowered;
  for (const Value& statistic : {call.builder.Map(mean, variance), variance}) {
    lowered.outputs.push_back(call.builder.Reshape(statistic, {statistic.elements()}));
  }
  return lowered;
}

// The parameters, shaped to broadcast against x.
struct BatchNorm {
  Value x;
  Value scale;
  Value bias;
  Value mean;
  Value variance;
  double epsilon;
  TensorDesc statistic;  // one working-type number for each channel

  // Gives a per-channel expression the type and shape of a parameter.
  Value AsParameter(Builder& b, const Expr& expression) const {
    return b.Reshape(b.Map(expression, scale), {scale.elements()});
  }
};

BatchNorm ReadBatchNorm(const OpCall& call) {
  const Value& x = call.inputs[0];
  if (x.rank() < 2 || x.rank() > 5) call.RejectInput(0, "a rank from 2 to 5");
  const bool channel_last = IsChannelLast(call.attrs);
  const int64_t channels = channel_last ? x.shape.back() : x.shape[1];
  const Shape shape = PerChannel(x.rank(), channels, channel_last);

  const auto parameter = [&](size_t index) {
    const Value& value = call.inputs[index];
    if (value.dtype != call.inputs[1].dtype ||
        (value.dtype != x.dtype && value.dtype != WorkingType(x.dtype))) {
      call.RejectInput(index, "all four parameters of x's type, ", NameOf(x.dtype),
                       SizeOf(x.dtype) == 2 ? ", or all of f32" : "");
    }
    CheckPerChannel(call, index, channels);
    return call.builder.Reshape(value, shape);
  };
  return {x,
          parameter(1),
          parameter(2),
          parameter(3),
          parameter(4),
          call.attrs.Float("epsilon", 1e-5, 0),
          {WorkingType(x.dtype), shape}};
}

Lowered WithRunningStatistics(Builder& b, const BatchNorm& n) {
  const Expr inverse_deviation = 1 / Sqrt(n.variance + n.epsilon);
  const Value gain = b.Map(n.scale * inverse_deviation, n.statistic);
  const Expr centred = n.x - n.mean;
  return {{b.Map(MultiplyAdd(centred, gain, n.bias), n.x)}, [=](Builder& b, const Value& dy) {
            const Value dx = b.Map(dy * gain, n.x);
            const Values sums = b.SumAll({dy * centred, dy}, n.statistic);
            return Gradients{dx, n.AsParameter(b, sums[0] * inverse_deviation),
                             n.AsParameter(b, sums[1])};
          }};
}

Lowered WithBatchStatistics(const OpCall& call, const BatchNorm& n, double momentum) {
  Builder& b = call.builder;
  const Values moments = b.Emit(Moments{}, {n.x}, {n.statistic, n.statistic, n.statistic});
  const Expr shifted = n.x - moments[0];
  const Value& offset = moments[1];
  const Expr inverse_deviation = 1 / Sqrt(moments[2] + n.epsilon);
  const Value gain = b.Map(n.scale * inverse_deviation, n.statistic);
  const Value shift = b.Map(n.bias - offset * gain, n.statistic);

  // An empty batch teaches the running statistics nothing.
  const bool empty = n.x.elements() == 0;
  const auto update = [&](const Value& old, const Expr& batch) {
    return n.AsParameter(b, empty ? old : momentum * old + (1 - momentum) * batch);
  };
  const Value mean = update(n.mean, moments[0] + offset);
  const Value variance = update(n.variance, moments[2]);
  const double count = SetSize(n.x, n.statistic);

  Lowered lowered{{b.Map(MultiplyAdd(shifted, gain, shift), n.x), mean, variance},
                  [=](Builder& b, const Value& dy) {
                    const Values means = b.SumAll({dy, dy * shifted}, n.statistic, count);
                    // The mean of dy times the normalised x.
                    const Expr alignment = (means[1] - offset * means[0]) * inverse_deviation;
                    const Expr slope = -(gain * alignment * inverse_deviation);
                    const Values line = b.MapAll({slope, -(slope * offset)}, n.statistic);
                    const Value dscale = n.AsParameter(b, alignment * count);
                    const Value dbias = n.AsParameter(b, means[0] * count);
                    const Expr dx =
                        MultiplyAdd(dy - means[0], gain, MultiplyAdd(shifted, line[0], line[1]));
                    return Gradients{b.Map(dx, n.x), dscale, dbias};
                  }};
  return AppendStatistics(call, std::move(lowered), moments[0] + offset, moments[2]);
}

Lowered LowerBatchNorm(const OpCall& call) {
  const BatchNorm norm = ReadBatchNorm(call);
  const double momentum = call.attrs.Float("momentum", 0.9, 0, 1);
  return call.attrs.Bool("is_test", true) ? WithRunningStatistics(call.builder, norm)
                                          : WithBatchStatistics(call, norm, momentum);
}

// x with mean 0 and variance 1 over each set of elements that share statistics, and the optional
// scale and bias that follow. Unlike batch norm's, these vary within such a set.
struct Standardized {
  Value x;
  Expr unit;
  Value inverse_deviation;
  Values parameters;  // shaped to broadcast against x
  std::vector<Shape> given_shapes;

  // `centred` is x less its mean.
  Standardized(const OpCall& call, const Expr& centred, const Value& variance,
               const Shape& parameter)
      : x(call.inputs[0]), unit(0) {
    const double epsilon = call.attrs.Float("epsilon", 1e-5, 0);
    inverse_deviation = call.builder.Map(1 / Sqrt(variance + epsilon), variance);
    unit = centred * inverse_deviation;
    for (const Value& given : call.inputs.subspan(1)) {
      parameters.push_back(call.builder.Reshape(given, parameter));
      given_shapes.push_back(given.shape);
    }
  }

  Expr Scaled(const Expr& value) const {
    return parameters.empty() ? value : value * parameters[0];
  }

  Value Output(Builder& b) const {
    return b.Map(
        parameters.size() == 2 ? MultiplyAdd(unit, parameters[0], parameters[1]) : Scaled(unit), x);
  }

  // `means` are those of Scaled(dy) * unit and Scaled(dy) over each set. `terms` add up to the
  // gradients of the scale and the bias.
  Gradients Differentiate(Builder& b, const Value& dy, absl::Span<const Expr> means,
                          absl::Span<const Expr> terms) const {
    Gradients gradients = {b.Map((Scaled(dy) - means[1] - unit * means[0]) * inverse_deviation, x)};
    if (parameters.empty()) return gradients;
    const Values sums = b.SumAll(terms.first(parameters.size()), parameters[0]);
    for (size_t i = 0; i < sums.size(); ++i)
      gradients.push_back(b.Reshape(sums[i], given_shapes[i]));
    return gradients;
  }
};

// Layer norm, or without `kIsCentred` RMS norm.
template <bool kIsCentred>
Lowered LowerRowNorm(const OpCall& call) {
  const Value& x = call.inputs[0];
  const int first_axis = call.attrs.Axis("begin_norm_axis", kIsCentred ? 1 : -1, x.rank());
  const Shape normalized(x.shape.begin() + first_axis, x.shape.end());
  for (size_t i = 1; i < call.inputs.size(); ++i) {
    const Shape& shape = call.inputs[i].shape;
    if (shape == normalized || shape == Shape{ElementCount(normalized)}) continue;
    call.RejectInput(i, "shape ", ToString(normalized),
                     ", x's from begin_norm_axis on, or that flattened");
  }
  TensorDesc row{WorkingType(x.dtype), x.shape};
  std::fill(row.shape.begin() + first_axis, row.shape.end(), 1);

  if (!kIsCentred) {
    const Standardized s(call, x, call.builder.Sum(x * x, row, SetSize(x, row)), normalized);
    return {{s.Output(call.builder)}, [=](Builder& b, const Value& dy) {
              const Value alignment = b.Sum(s.Scaled(dy) * s.unit, row, SetSize(x, row));
              return s.Differentiate(b, dy, {alignment, 0}, {dy * s.unit, dy});
            }};
  }
  const Values moments = call.builder.Emit(Moments{}, {x}, {row, row, row});
  const Standardized s(call, x - moments[0] - moments[1], moments[2], normalized);
  Lowered lowered{{s.Output(call.builder)}, [=](Builder& b, const Value& dy) {
                    const Values means =
                        b.SumAll({s.Scaled(dy) * s.unit, s.Scaled(dy)}, row, SetSize(x, row));
                    return s.Differentiate(b, dy, {means[0], means[1]}, {dy * s.unit, dy});
                  }};
  return AppendStatistics(call, std::move(lowered), moments[0] + moments[1], moments[2]);
}

// Gives each channel the mean of `expression` over its group. `cell` has one number for each item
// and channel.
Value GroupMean(Builder& b, const Expr& expression, const TensorDesc& cell, int64_t groups) {
  const int64_t members = ElementCount(absl::MakeSpan(cell.shape).subspan(1)) / groups;
  const Value grouped = b.Reshape(b.Map(expression, cell), {cell.shape[0] * groups, members});
  const Value mean =
      b.Sum(grouped, {cell.dtype, {grouped.shape[0], 1}}, static_cast<double>(members));
  return b.Reshape(b.Map(mean, grouped), cell.shape);
}

// Statistics are taken by channel and then pooled, so x is never reshaped and may keep any layout.
Lowered LowerGroupNorm(const OpCall& call) {
  const Value& x = call.inputs[0];
  if (x.rank() < 2) call.RejectInput(0, "a rank of at least 2: batch, channels and any others");
  const bool channel_last = IsChannelLast(call.attrs);
  const int64_t channels = channel_last ? x.shape.back() : x.shape[1];
  const int64_t groups = call.attrs.Int("groups", std::nullopt, 1, std::max<int64_t>(channels, 1));
  if (channels % groups != 0) {
    call.attrs.Reject("groups", absl::StrCat("a divisor of the ", channels, " channels"));
  }
  for (size_t i = 1; i < call.inputs.size(); ++i) CheckPerChannel(call, i, channels);
  const Shape parameter = PerChannel(x.rank(), channels, channel_last);
  TensorDesc cell{WorkingType(x.dtype), parameter};
  cell.shape[0] = x.shape[0];

  Builder& b = call.builder;
  const Values moments = b.Emit(Moments{}, {x}, {cell, cell, cell});
  const Value rough = GroupMean(b, moments[0], cell, groups);
  const Expr above_rough = moments[0] - rough + moments[1];
  const Value rest = GroupMean(b, above_rough, cell, groups);
  const Expr above_mean = above_rough - rest;
  const Value variance =
      GroupMean(b, MultiplyAdd(above_mean, above_mean, moments[2]), cell, groups);
  const Standardized s(call, x - rough - rest, variance, parameter);
  Lowered lowered{{s.Output(b)}, [=](Builder& b, const Value& dy) {
                    const double count = SetSize(x, cell);
                    const Values means = b.SumAll({dy * s.unit, dy}, cell, count);
                    const Expr pooled[] = {GroupMean(b, s.Scaled(means[0]), cell, groups),
                                           GroupMean(b, s.Scaled(means[1]), cell, groups)};
                    return s.Differentiate(b, dy, pooled, {means[0] * count, means[1] * count});
                  }};
  if (!call.attrs.Bool("with_statistics", false)) return lowered;
  const auto take_first_channels = [&](const Expr& statistic) {
    const Shape grouped = {x.shape[0] * groups, channels / groups};
    return b.Slice(b.Reshape(b.Map(statistic, cell), grouped), 1, 0,
                   std::min<int64_t>(channels, 1));
  };
  return AppendStatistics(call, std::move(lowered), take_first_channels(rough + rest),
                          take_first_channels(variance));
}

}  // namespace

std::vector<OpDef> NormalizationOps() {
  const AttrDef epsilon = {"epsilon", "added to the variance; default 1e-5"};
  const std::vector<Port> affine = {
      {"x"}, {.name = "scale", .optional = true}, {.name = "bias", .optional = true}};
  const AttrDef with_statistics = {"with_statistics",
                                   "also give x's mean and variance; default false"};
  const Port mean = {.name = "x_mean", .differentiable = false, .optional = true};
  const Port variance = {.name = "x_variance", .differentiable = false, .optional = true};
  return {{"batch_norm",
           "Normalises each channel, by running statistics or by the batch's own",
           {{"x"},
            {.name = "scale", .own_type = true},
            {.name = "bias", .own_type = true},
            {.name = "mean", .differentiable = false, .own_type = true},
            {.name = "variance", .differentiable = false, .own_type = true}},
           {{"y"},
            {.name = "new_mean", .differentiable = false, .optional = true},
            {.name = "new_variance", .differentiable = false, .optional = true},
            mean,
            variance},
           {{"is_test", "true (the default) uses mean and variance; false uses the batch's"},
            epsilon,
            {"momentum", "the old statistics' share of the new ones; default 0.9"},
            with_statistics,
            DataFormatAttr()},
           LowerBatchNorm},
          {"layer_norm",
           "Normalises over the trailing axes",
           affine,
           {{"y"}, mean, variance},
           {{"begin_norm_axis", "the first of those axes; default 1"}, epsilon, with_statistics},
           LowerRowNorm<true>},
          {"rms_norm",
           "Divides by the root mean square over the trailing axes",
           affine,
           {{"y"}},
           {{"begin_norm_axis", "the first of those axes; default -1"}, epsilon},
           LowerRowNorm<false>},
          {"group_norm",
           "Normalises each item over each group of its channels",
           affine,
           {{"y"}, mean, variance},
           {{"groups", "a divisor of the channels", {"num_groups"}},
            epsilon,
            with_statistics,
            DataFormatAttr()},
           LowerGroupNorm}};
}

}  // namespace opwire
