#include "kernels/graph/self_check.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <future>
#include <ranges>
#include <string_view>
#include <utility>

#include "kernels/core/element.h"
#include "kernels/core/error.h"
#include "kernels/ir/builder.h"

namespace opwire {
namespace {

// Twice the stated accuracy, since the reference may be off by as much in the other direction.
double Tolerance(DType dtype) {
  constexpr double kAccuracy[] = {1e-11, 5e-5, 2e-3, 1.2e-2};
  return IsFloat(dtype) ? 2 * kAccuracy[static_cast<int>(dtype)] : 0;
}

Window Square(int64_t kernel, int64_t padding, bool channel_last) {
  Window window{.batch = 2, .channels = 8, .rank = 2, .channel_last = channel_last};
  for (int i = 1; i < kWindowAxes; ++i) {
    const int64_t in = 8 + i;
    window.axes[i] = {in, (in + 2 * padding - kernel) / i + 1, kernel, i, 1, padding, padding};
  }
  return window;
}

TensorDesc Images(DType dtype, const Window& window, int64_t channels, int64_t WindowAxis::* size) {
  Shape shape = {window.batch, window.axes[1].*size, window.axes[2].*size};
  shape.insert(window.channel_last ? shape.end() : shape.begin() + 1, channels);
  return {dtype, shape};
}

Values Convolutions(Builder& builder, DType dtype, const ConvGeometry& geometry) {
  const Window& window = geometry.window;
  const int64_t channels = geometry.out_channels;
  const int64_t kernel = window.axes[2].kernel;
  const Value x = builder.Input(Images(dtype, window, window.channels, &WindowAxis::in));
  const Value dy = builder.Input(Images(dtype, window, channels, &WindowAxis::out));
  const Value filter =
      builder.Input({dtype, {channels, window.channels / geometry.groups, kernel, kernel}});
  return {builder.Emit(Conv{geometry}, {x, filter, builder.Input({dtype, {channels}})}, dy),
          builder.Emit(ConvGradInput{geometry}, {dy, filter}, x),
          builder.Emit(ConvGradFilter{geometry}, {x, dy}, filter)};
}

Values Pools(Builder& builder, DType dtype, const PoolGeometry& geometry) {
  const Window& window = geometry.window;
  const Value x = builder.Input(Images(dtype, window, window.channels, &WindowAxis::in));
  const Value dy = builder.Input(Images(dtype, window, window.channels, &WindowAxis::out));
  const Values max = builder.Emit(MaxPool{geometry}, {x}, {dy, {DType::kI32, dy.shape}});
  return {max[0], max[1], builder.Emit(MaxPoolGrad{geometry}, {dy, max[1]}, x),
          builder.Emit(AvgPool{geometry}, {x}, dy), builder.Emit(AvgPoolGrad{geometry}, {dy}, x)};
}

Values Formulas(Builder& builder, DType dtype) {
  const Value x = builder.Input({dtype, {70, 90}});
  const Value y = builder.Input({dtype, {90}});
  Values results = builder.MapAll(
      {Exp(-x) + Log(x * x + 1), Sqrt(Max(x, 0)) - Erfc(y), Sigmoid(x) / (Min(y, 0) - 1),
       Select(x < y, MultiplyAdd(x, y, 1), (x <= 0.5) + Equal(x, y))},
      x);
  results.insert(results.end(), {builder.Sum(x * x, y, 3), builder.Sum(x * x, {dtype, {70, 1}}),
                                 builder.Largest(x * y, y), builder.Emit(Softmax{1}, {x}, x),
                                 builder.Emit(SoftmaxGrad{1}, {x, builder.Input(x)}, x)});
  return results;
}

// Reductions that take several passes, and rows whose columns are summed too, as in layer norm.
Values Statistics(Builder& builder, DType dtype) {
  const DType wide = WorkingType(dtype);
  const TensorDesc column{wide, {1, 8}};
  const Values moments =
      builder.Emit(Moments{}, {builder.Input({dtype, {2000, 8}})}, {column, column, column});
  const Value x = builder.Input({dtype, {20, 1024}});
  const Expr centred = x - builder.Sum(x, {wide, {20, 1}}, 1024);
  return {builder.Map(moments[0] + moments[1], column), moments[2], builder.Map(centred, x),
          builder.Sum(centred, {dtype, {1, 1024}})};
}

// A depthwise convolution that also gives the statistics of its result.
Values ConvolutionStatistics(Builder& builder, DType dtype) {
  ConvGeometry geometry{Square(3, 1, /*channel_last=*/true), 8, 8};
  geometry.window.batch = 16;
  const TensorDesc channel{WorkingType(dtype), {1, 1, 1, 8}};
  const Values inputs = {builder.Input(Images(dtype, geometry.window, 8, &WindowAxis::in)),
                         builder.Input({dtype, {8, 1, 3, 3}})};
  const Value y =
      builder.Emit(Conv{geometry}, inputs, Images(dtype, geometry.window, 8, &WindowAxis::out));
  return {builder.Cast(builder.Emit(Moments{}, {y}, {channel, channel, channel})[2], dtype)};
}

// Enough launches for a GPU to record them, some of which it runs as a batch.
Values Chain(Builder& builder, DType dtype) {
  Values results;
  for (int i = 1; i <= 6; ++i) {
    const Value x = builder.Input({dtype, {100 * i}});
    results.push_back(builder.Map(x * 3, x));
  }
  Value x = builder.Input({dtype, {32, 32}});
  for (int i = 0; i < 9; ++i) x = builder.Map(builder.Transpose(x, {1, 0}) + 1, x);
  results.push_back(x);
  return results;
}

Values Movements(Builder& builder, DType dtype) {
  const Value x = builder.Input({dtype, {5, 7}});
  const Value wide = builder.Input({dtype, {5, 16}});
  const ResampleGeometry geometry{
      .axis = 1, .scale = 0.4375, .shift = -0.25, .filter = ResampleGeometry::Filter::kLinear};
  return {builder.Transpose(x, {1, 0}), builder.Copy({x}, {WholePiece(x.shape)}, wide.shape),
          builder.Emit(Iota{}, {}, TensorDesc{DType::kI32, {9}}),
          builder.Emit(Resample{geometry}, {x}, wide),
          builder.Emit(ResampleGrad{geometry}, {wide}, x)};
}

// One kernel of each serves all floating-point types.
Values AxisPrimitives(Builder& builder, DType dtype) {
  const Value x = builder.Input({dtype, {2, 40, 3}});
  const Value order = builder.Emit(Sort{}, {x}, {DType::kI64, x.shape});
  const Value halves = builder.Map(builder.Emit(Iota{}, {}, {DType::kI64, {1, 40, 1}}) / 2,
                                   {DType::kI64, {1, 40, 1}});
  return {builder.Emit(Gather{}, {x, order}, x),
          builder.Emit(Scatter{.accumulates = true}, {halves, x, x}, x),
          builder.Emit(Scan{.chunk_length = 16}, {x}, x),
          builder.Emit(Random{}, {builder.Input({DType::kI64, {2}})}, {DType::kF32, {50}})};
}

Values Products(Builder& builder, DType dtype) {
  const auto input = [&](Shape shape) { return builder.Input({dtype, std::move(shape)}); };
  const TensorDesc product{dtype, {2, 3, 8, 16}};
  return {builder.Emit(MatMul{.transpose_b = true},
                       {input({2, 3, 8, 24}), input({1, 1, 16, 24}), input({16})}, product),
          builder.Emit(MatMul{.transpose_a = true}, {input({2, 3, 24, 8}), input({2, 3, 24, 16})},
                       product),
          builder.Emit(MatMul{}, {input({2, 1, 8, 24}), input({1, 3, 24, 16})}, product)};
}

// Long enough for cuDNN's fused kernels.
Values EmitAttention(Builder& builder, DType dtype) {
  const Value query = builder.Input({dtype, {1, 2, 128, 16}});
  const Value key = builder.Input({dtype, {1, 1, 128, 16}});
  const Value value = builder.Input(key);
  const AttentionOptions options{.scale = 0.125, .is_causal = true};
  Values results = builder.Emit(AttentionGrad{options}, {query, key, value, builder.Input(query)},
                                {query, key, value});
  results.push_back(builder.Emit(Attention{options}, {query, key, value}, query));
  return results;
}

class Unattended : public RunContext {
 public:
  void ThrowIfCancelled() override {}
  const std::byte* Reuse(size_t /*input*/, const std::string& /*key*/, size_t /*bytes*/,
                         absl::FunctionRef<void(std::byte*)> /*fill*/) override {
    return nullptr;
  }
};

// The outputs, for inputs in [-2, 2] that have more bits than TF32 keeps.
std::vector<std::vector<double>> Evaluate(const Executable& executable, const Graph& graph,
                                          Stream& stream) {
  std::vector<Memory> held;
  std::vector<const std::byte*> inputs;
  double angle = 0;
  for (const ValueId id : graph.inputs) {
    const TensorDesc& desc = graph.values[id];
    std::vector<std::byte> bytes(desc.bytes());
    for (int64_t i = 0; i < desc.elements(); ++i, ++angle) {
      StoreElement(bytes.data(), desc.dtype, i, 2 * std::sin(angle * angle));
    }
    inputs.push_back(held.emplace_back(stream.Allocate(bytes.size())).get());
    stream.Upload(held.back().get(), bytes.data(), bytes.size());
    stream.Finish();
  }

  Unattended context;
  const std::vector<Memory> results = executable.Run(stream, inputs, context);
  std::vector<std::vector<double>> outputs;
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const TensorDesc& desc = graph.values[graph.outputs[i]];
    std::vector<std::byte> bytes(desc.bytes());
    stream.Download(bytes.data(), results[executable.output_sources()[i].index].get(),
                    bytes.size());
    stream.Finish();
    std::vector<double>& values = outputs.emplace_back(desc.elements());
    for (int64_t j = 0; j < desc.elements(); ++j) {
      values[j] = LoadElement<double>(bytes.data(), desc.dtype, j);
    }
  }
  return outputs;
}

}  // namespace

SelfCheck::SelfCheck(Backend& reference) {
  const auto stream = reference.OpenStream();
  for (const DType dtype : {DType::kF64, DType::kF32, DType::kF16, DType::kBF16}) {
    const auto add = [&](std::string_view name, const auto& emit, const auto&... arguments) {
      Trial trial{.name = absl::StrCat(NameOf(dtype), " ", name)};
      Builder builder(trial.graph);
      for (const Value& output : emit(builder, dtype, arguments...)) {
        trial.graph.outputs.push_back(output.id);
      }
      trial.expected = Evaluate(*reference.Compile(trial.graph, {}), trial.graph, *stream);
      trials_.push_back(std::move(trial));
    };
    add("formulas", Formulas);
    add("statistics", Statistics);
    add("statistics of a convolution", ConvolutionStatistics);
    if (dtype == DType::kF32) add("replayed chain", Chain);
    if (dtype == DType::kF32) add("indexing, sorting, scans and random numbers", AxisPrimitives);
    if (dtype == DType::kF16) add("attention", EmitAttention);
    add("copies and resampling", Movements);
    add("matrix products", Products);
    for (const bool last : {false, true}) {
      const std::string layout = last ? "channel-last " : "channel-first ";
      add(layout + "pooling", Pools, PoolGeometry{Square(3, 1, last)});
      add(layout + "depthwise convolution", Convolutions, ConvGeometry{Square(3, 1, last), 8, 8});
      add(layout + "convolution", Convolutions, ConvGeometry{Square(3, 1, last), 16});
      // A convolution that is nearly all padding is left to a GPU's general kernels.
      add(layout + "padded convolution", Convolutions, ConvGeometry{Square(2, 40, last), 4});
    }
  }
}

void SelfCheck::Run(Backend& backend) const {
  // All at once, so that a GPU's kernels compile in parallel.
  std::vector<std::future<std::shared_ptr<const Executable>>> executables;
  executables.reserve(trials_.size());
  for (const Trial& trial : trials_) {
    executables.push_back(
        std::async(std::launch::async, [&] { return backend.Compile(trial.graph, {}); }));
  }
  const auto stream = backend.OpenStream();
  for (auto&& [trial, compiled] : std::views::zip(trials_, executables)) {
    const auto executable = compiled.get();
    // A GPU records a long plan at its second run.
    for (int run = 0; run < 2; ++run) Compare(trial, Evaluate(*executable, trial.graph, *stream));
  }
}

void SelfCheck::Compare(const Trial& trial, const std::vector<std::vector<double>>& outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::vector<double>& expected = trial.expected[i];
    const double largest =
        std::abs(std::ranges::max(expected, {}, [](double value) { return std::abs(value); }));
    const double allowed = largest * Tolerance(trial.graph.values[trial.graph.outputs[i]].dtype);
    for (size_t j = 0; j < expected.size(); ++j) {
      if (std::abs(outputs[i][j] - expected[j]) <= allowed) continue;
      Fail(absl::StatusCode::kInternal, trial.name, " gave ", outputs[i][j], " at element ", j,
           " of result ", i, ", where the CPU gives ", expected[j]);
    }
  }
}

}  // namespace opwire
