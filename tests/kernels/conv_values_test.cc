// What every one of the CPU's convolution kernels must keep to, whatever the data.
#include <algorithm>
#include <cmath>

#include "gtest/gtest.h"
#include "tests/kernels/conv_cases.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

struct Route {
  const char* name;
  const char* f32_kernel;
  ConvGeometry conv;

  friend void PrintTo(const Route& route, std::ostream* out) { *out << route.name; }
};

class ConvRoute : public testing::TestWithParam<Route> {
 protected:
  static const ConvGeometry& conv() { return GetParam().conv; }
};

INSTANTIATE_TEST_SUITE_P(
    All, ConvRoute,
    testing::Values(Route{"OneDnnFirst", "onednn:conv",
                          MakeConv(2, 16, 32, 1, {Padded(21, 3, 2), Padded(19, 3, 2)}, false)},
                    Route{"OneDnnLast", "onednn:conv",
                          MakeConv(1, 49, 48, 1, {Padded(15, 3, 2), Padded(13, 3, 2)}, true)},
                    Route{"Stem", "onednn:conv",
                          MakeConv(1, 3, 64, 1, {Padded(24, 7, 2), Padded(24, 7, 2)}, false)},
                    Route{"Winograd", "winograd_conv",
                          MakeConv(3, 16, 16, 1, {Padded(14, 3), Padded(12, 3)}, true)},
                    Route{"DepthwiseFirst", "highway:conv",
                          MakeConv(2, 20, 20, 20, {Padded(14, 3), Padded(12, 3)}, false)},
                    Route{"DepthwiseLast", "depthwise_conv",
                          MakeConv(2, 20, 20, 20, {Padded(14, 3), Padded(12, 3)}, true)},
                    Route{"Grouped", "highway:conv",
                          MakeConv(2, 40, 60, 20, {Padded(9, 3), Padded(12, 3)}, true)},
                    Route{"Pointwise", "highway:conv",
                          MakeConv(2, 16, 32, 1, {Padded(9, 1), Padded(12, 1)}, true)}));

TEST_P(ConvRoute, KeepsNanAndInfinityInTheirWindows) {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const Graph graph = ConvGraph(conv(), dtype);
    Tensors inputs = RandomInputs(graph);
    inputs[0][inputs[0].size() / 3] = -INFINITY;
    ExpectMatchesPortable(graph, inputs);

    // The middle of the first image, since a gradient that meets the padding may give anything.
    const Window& window = conv().window;
    const int64_t pixel = window.axes[1].out / 2 * window.axes[2].out + window.axes[2].out / 2;
    inputs = RandomInputs(graph);
    inputs[2][pixel * (window.channel_last ? conv().out_channels : 1)] = NAN;
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST_P(ConvRoute, KeepsSubnormalAndHugeInputs) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const Graph graph = ConvGraph(conv(), dtype, kY);
    for (const int tiny : {0, 1}) {
      Tensors inputs = RandomInputs(graph);
      for (double& value : inputs[tiny]) value *= dtype == DType::kF32 ? 0x1p-140 : 0x1p-128;
      for (double& value : inputs[1 - tiny]) value *= 0x1p126;
      EXPECT_TRUE(Has(ExpectMatchesPortable(graph, inputs), GetParam().f32_kernel) ||
                  dtype != DType::kF32);
    }
  }
}

TEST_P(ConvRoute, FusesTheMapThatReadsIt) {
  for (const DType dtype : {DType::kF32, DType::kF64}) {
    const Graph graph = MakeGraph([&](Builder& builder) {
      const Value y = EmitConv(builder, conv(), dtype, kY | kBias)[0];
      TensorDesc per_channel{dtype, Shape(y.rank(), 1)};
      per_channel.shape[conv().window.channel_last ? y.rank() - 1 : 1] = conv().out_channels;
      const Value variance = builder.Input(per_channel);
      const Value factor = builder.Map(1 / Sqrt(variance + 3), variance);
      return Values{builder.Map(Max(builder.Input(y) + y * factor, 0), y)};
    });
    Tensors inputs = RandomInputs(graph);
    EXPECT_PRED2(Has, ExpectMatchesPortable(graph, inputs), "conv+map");
    inputs[0][inputs[0].size() / 3] = NAN;
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST_P(ConvRoute, KeepsAnOutputThatOthersRead) {
  const Graph graph = MakeGraph([&](Builder& builder) {
    const Value y = EmitConv(builder, conv(), DType::kF32, kY)[0];
    return Values{builder.Map(Max(y, 0), y), y};
  });
  EXPECT_FALSE(Has(ExpectMatchesPortable(graph), "conv+map"));
}

// Equal terms round the same way each time, so one long f32 sum of them would be off by 1e-3.
TEST(ConvValues, LongFilterGradientsKeepTheirAccuracy) {
  for (const ConvGeometry& conv :
       {MakeConv(1, 2, 3, 1, {Padded(400, 1), Padded(400, 1)}, false),
        MakeConv(4, 16, 16, 16, {Padded(150, 1), Padded(150, 1)}, true)}) {
    const Graph graph = ConvGraph(conv, DType::kF32, kDx | kDfilter);
    Tensors inputs = RandomInputs(graph);
    for (auto& input : inputs) std::ranges::fill(input, 1.1F);
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST(ConvValues, ExtremeGeometry) {
  constexpr int64_t kHuge = (int64_t{1} << 31) - 1;
  const WindowAxis axes[] = {
      {5, 0, 3, 1, 1, 40, 33},                // padding far past the kernel
      {5, 0, 2, kHuge, 1, 1, 0},              // one output
      {5, 0, 1, 1, kHuge},                    // a dilation with no effect
      {5, 0, 3, 1, kHuge, kHuge, kHuge},      // two taps that see only padding
      {5, 0, 2, kHuge, kHuge, kHuge, kHuge},  // likewise, and strided
      {5, 0, 2, 100'000, 3, 200'001, 200'000},
      {300, 0, 3, 70, 100, 100, 0},
      {310, 0, 300, 3, 1, 0, 5},
      {1, 0, 41, 1, 1, 20, 20},
  };
  for (const WindowAxis& axis : axes) {
    for (const bool channel_last : {false, true}) {
      CheckConv(MakeConv(2, 17, 16, 1, {axis, Padded(3, 3)}, channel_last), DType::kF32);
      CheckConv(MakeConv(3, 16, 16, 16, {Padded(3, 3), axis}, channel_last), DType::kF32);
    }
  }
  CheckConv(MakeConv(1, 6000, 9000, 3000, {Padded(5, 3)}, true), DType::kF32);
  CheckConv(MakeConv(1, 30'000, 1, 1, {Padded(2, 3)}, false), DType::kF32);
}

}  // namespace
}  // namespace opwire
