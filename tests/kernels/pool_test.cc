#include <cmath>
#include <limits>
#include <random>

#include "gtest/gtest.h"
#include "kernels/ops/window.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Graph PoolGraph(const PoolGeometry& pool, DType dtype, bool is_max) {
  return MakeGraph([&](Builder& b) {
    const Window& window = pool.window;
    const Value x = b.Input({dtype, ShapeOf(window, window.channels, &WindowAxis::in)});
    const Value dy = b.Input({dtype, ShapeOf(window, window.channels, &WindowAxis::out)});
    if (!is_max) return Values{b.Emit(AvgPool{pool}, {x}, dy), b.Emit(AvgPoolGrad{pool}, {dy}, x)};
    const Values y = b.Emit(MaxPool{pool}, {x}, {dy, {DType::kI32, dy.shape}});
    return Values{y[0], y[1], b.Emit(MaxPoolGrad{pool}, {dy, y[1]}, x)};
  });
}

PoolGeometry RandomPool(std::mt19937& random) {
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  while (true) {
    PoolGeometry pool{.window = {.batch = pick({1, 2, 3}),
                                 .channels = pick({1, 3, 8, 16, 19, 40}),
                                 .rank = static_cast<int>(pick({1, 2, 3})),
                                 .channel_last = random() % 2 == 0},
                      .adaptive = random() % 4 == 0,
                      .exclusive = random() % 2 == 0};
    Window& window = pool.window;
    for (WindowAxis& axis : AxesOf(window)) {
      axis = {.in = pick({1, 2, 5, 8, 13, 37}), .out = pick({1, 2, 3, 7})};
      if (pool.adaptive) continue;
      axis = {axis.in,
              1,
              pick({1, 2, 3, 3, 5}),
              pick({1, 1, 2, 3}),
              pick({1, 1, 1, 1, 2, 3}),
              pick({0, 0, 1, 4}),
              pick({0, 0, 1, 4})};
    }
    if ((pool.adaptive || FitOutput(window, random() % 2 == 0)) &&
        window.batch * window.channels * std::max(window.InPlane(), window.OutPlane()) < 10000) {
      return pool;
    }
  }
}

TEST(Pool, LargeOverlappingWindowsMatchInTwoPasses) {
  for (int i = 0; i < 32; ++i) {
    SCOPED_TRACE(i);
    PoolGeometry pool{.window = {.batch = 2, .channels = 3, .rank = 2, .channel_last = i % 2 == 0},
                      .exclusive = i / 2 % 2 == 0};
    pool.window.axes[1] = {.in = 31, .kernel = 13, .pad_begin = 14, .pad_end = 2};
    pool.window.axes[2] = {.in = 40, .kernel = 17, .pad_begin = 3, .pad_end = 18};
    ASSERT_TRUE(FitOutput(pool.window, false));
    const bool is_max = i / 4 % 2 == 0;
    const Graph graph = PoolGraph(pool, kFloatTypes[i / 8], is_max);
    Tensors inputs = RandomInputs(graph);
    // Ties and NaN decide the indices.
    for (double& value : inputs[0]) value = is_max && value > 1.99 ? NAN : std::round(8 * value);
    EXPECT_EQ(ExpectMatchesPortable(graph, inputs).contains("pool_indices"), is_max);
  }
}

TEST(Pool, MatchesOnAnyGeometry) {
  std::mt19937 random(1);
  for (int i = 0; i < 500; ++i) {
    SCOPED_TRACE(i);
    const bool is_max = i / 4 % 2 == 0;
    const Graph graph = PoolGraph(RandomPool(random), kFloatTypes[i % 4], is_max);
    Tensors inputs = RandomInputs(graph, i + 1);
    for (double& x : inputs[0]) {
      // Ties, windows of -inf, and several NaN in a window.
      if (is_max && i % 3 == 0) x = x < 0 ? -kInfinity : x > 1.8 ? std::nan("") : std::round(x);
    }
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST(Pool, CutsLargeImagesIntoTiles) {
  for (const bool channel_last : {false, true}) {
    for (const Shape& size : {Shape{1, 1, 5001}, Shape{1, 83, 61}, Shape{9, 31, 21}}) {
      PoolGeometry pool{.window = {.channels = 17, .rank = 3, .channel_last = channel_last}};
      for (int i = 0; i < kWindowAxes; ++i) pool.window.axes[i] = {size[i], 1, 3, 2, 1, 1, 1};
      FitOutput(pool.window, true);
      for (const bool is_max : {false, true}) {
        const std::string kernels = ExpectMatchesPortable(PoolGraph(pool, DType::kF32, is_max));
        EXPECT_EQ(kernels.find("portable"), std::string::npos) << kernels;
      }
    }
  }
}

TEST(Pool, HugeKernelsCostOnlyTheirRealCells) {
  PoolGeometry pool{.window = {.channels = 3, .rank = 3}};
  for (WindowAxis& axis : pool.window.axes)
    axis = {5, 1, INT32_MAX, 1 << 29, 1, INT32_MAX, 1 << 30};
  ASSERT_TRUE(FitOutput(pool.window, false));
  for (const bool is_max : {false, true})
    ExpectMatchesPortable(PoolGraph(pool, DType::kF32, is_max));
}

TEST(Pool, LargeWindowsOfConstantDataStayAccurate) {
  PoolGeometry pool{.window = {.channels = 2, .rank = 1, .channel_last = true}, .adaptive = true};
  pool.window.axes[2] = {.in = 100000, .out = 2};
  ForEachCpuRun(PoolGraph(pool, DType::kF32, false),
                {std::vector<double>(200000, 1000.1), {1, 1, 1, 1}},
                [](const Tensors& outputs) { EXPECT_NEAR(outputs[0][3], 1000.1, 1e-3); });
}

}  // namespace
}  // namespace opwire
