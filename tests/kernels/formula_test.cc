#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "gtest/gtest.h"
#include "kernels/core/element.h"
#include "kernels/cpu/formula/map.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

double Rounded(double value, DType dtype) {
  double element = 0;
  StoreElement(&element, dtype, 0, value);
  return LoadElement<double>(&element, dtype, 0);
}

Shape Squashed(Shape shape, std::mt19937& random) {
  for (int64_t& size : shape) size = random() % 2 == 0 ? size : 1;
  return shape;
}

TEST(Formula, BroadcastsAndReducesAlongAnyAxes) {
  std::mt19937 random(1);
  for (int i = 0; i < 200; ++i) {
    const DType dtype = kFloatTypes[i % 4];
    const Shape shape = RandomShape(random);
    const Shape shapes[] = {Squashed(shape, random), Squashed(shape, random),
                            Squashed(shape, random)};
    SCOPED_TRACE(ToString(shape) + ToString(shapes[0]) + ToString(shapes[1]) + ToString(shapes[2]));
    ExpectMatchesPortable(MakeGraph([&](Builder& b) {
      const Value x = b.Input({dtype, shape});
      const Value p = b.Input({dtype, shapes[0]});
      const Value q = b.Input({WorkingType(dtype), shapes[1]});
      const Expr gain = 1 / Sqrt(q * q + 1);
      Values outputs = b.MapAll({MultiplyAdd(x - p, gain, p), p + gain, Select(x < p, x, 2)}, x);
      for (const Value& sum : b.SumAll({x * p + 5, Max(x, q) + 2}, {dtype, shapes[2]}, 64))
        outputs.push_back(sum);
      outputs.push_back(b.Largest(x - gain, {dtype, shapes[2]}));
      return outputs;
    }));
  }
}

TEST(Formula, SharesLongReductionsAmongThreads) {
  const std::pair<Shape, Shape> cases[] = {
      {{40000}, {1}}, {{1500, 24}, {1, 24}}, {{30, 700}, {1, 700}}, {{26, 23, 49}, {1, 23, 1}}};
  for (const auto& [shape, kept] : cases) {
    const Graph graph = MakeGraph([&](Builder& b) {
      const Value x = b.Input({DType::kF32, shape});
      Values outputs = b.SumAll({x + 1, x * x}, {DType::kF32, kept}, 3);
      outputs.push_back(b.Largest(x, {DType::kF32, kept}));
      return outputs;
    });
    Tensors inputs = RandomInputs(graph);
    ExpectMatchesPortable(graph, inputs);
    inputs[0][inputs[0].size() / 2] = kNaN;
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST(Formula, HoldsAsManyLiveValuesAsAFormulaMayHave) {
  ExpectMatchesPortable(MakeGraph([](Builder& b) {
    const Value x = b.Input({DType::kF64, {5, 300}});
    Expr sum = x;
    for (int i = 1; i < kMaxFormulaInputs; ++i) {
      const Value p = b.Input({DType::kF64, {1, 300}});
      sum = MultiplyAdd(sum, p * (1.0 / i), -p);
    }
    return Values{b.Map(sum, x)};
  }));
}

TEST(Formula, FusionSkipsNoRounding) {
  const Graph graph = MakeGraph([](Builder& b) {
    const Value x = b.Input({DType::kBF16, {2}});
    const Value sum = b.Map(x + 0x1p-10, x);
    const Value clipped = b.Map(Min(x, 0.1), x);
    return Values{b.Map(sum - x, x), b.Map(clipped - 0.1, {DType::kF32, x.shape})};
  });
  ForEachCpuRun(graph, {{1, 1}}, [](const Tensors& outputs) {
    EXPECT_EQ(outputs[0][0], 0);
    EXPECT_NEAR(outputs[1][0], Rounded(0.1, DType::kBF16) - 0.1, 1e-8);
  });
}

TEST(Formula, ASliceTouchesOnlyItsOwnElementsAndMayWorkInPlace) {
  const Graph graph = MakeGraph([](Builder& b) {
    const Value x = b.Input({DType::kF32, {200, 24}});
    return Values{b.Map(x + b.Input({DType::kF32, {1, 24}}), x)};
  });
  const cpu::MapKernel map(graph, graph.nodes[0]);
  std::vector<float> x(4800, 100);
  std::vector<float> bias(24);
  std::iota(bias.begin(), bias.end(), 1);
  map.RunSlice({x.data(), bias.data()}, {x.data()}, 1001, 3333);
  for (int i = 0; i < x.size(); ++i)
    ASSERT_EQ(x[i], i >= 1001 && i < 3333 ? 101 + i % 24 : 100) << i;
}

TEST(Formula, RunsAnyMixOfInstructions) {
  std::mt19937 random(6);
  for (int i = 0; i < 300; ++i) {
    SCOPED_TRACE(i);
    const Graph graph = MakeGraph([&](Builder& b) {
      const Value x = b.Input({kFloatTypes[i % 4], {2, 70}});
      std::vector<Expr> terms = {0, 1, b.Input({x.dtype, {1, 70}}), b.Input(x), x};
      const auto pick = [&] {
        return terms[terms.size() - 1 - random() % (random() % 2 == 0 ? 2 : terms.size())];
      };
      while (terms.size() < 12) {
        const Expr p = pick();
        const Expr q = pick();
        const Expr r = pick();
        const Expr choices[] = {-p,
                                p + q,
                                p - q,
                                Max(p, q),
                                p < q,
                                MultiplyAdd(p < q, q, r),
                                MultiplyAdd(p, 1, r),
                                Select(p, q, r),
                                Select(p <= q, 0, r),
                                Min(Max(p, 0), 1)};
        terms.push_back(choices[random() % std::size(choices)]);
      }
      return b.MapAll({terms.back(), pick(), pick()}, x);
    });
    // Whole numbers keep the comparisons clear of rounding.
    Tensors inputs = RandomInputs(graph, i + 1);
    for (auto& input : inputs) {
      for (double& value : input) value = std::round(value);
    }
    ExpectMatchesPortable(graph, inputs);
  }
}

TEST(Formula, ComparesAndKeepsNaN) {
  const std::vector<double> special = {kNaN, -kInfinity, -1, 0, 1, kInfinity};
  for (const DType dtype : kFloatTypes) {
    ExpectMatchesPortable(MakeGraph([&](Builder& b) {
                            const Value x = b.Input({dtype, {6, 1}});
                            const Value y = b.Input({dtype, {1, 6}});
                            Values outputs;
                            for (const Expr& result :
                                 {Max(x, y), Min(x, y), x < y, x <= y, Equal(x, y), Select(x, y, 3),
                                  x / y, Min(Max(x, 0), 0.5), Select(x <= y, 0, y),
                                  Select(x >= 1, 0, y + 1), Select(x + 1 <= y, 0, x + 1)}) {
                              outputs.push_back(b.Map(result, {dtype, {6, 6}}));
                            }
                            return outputs;
                          }),
                          {special, special});
  }
}

TEST(Formula, FunctionsAreRelativelyAccurateEverywhere) {
  const std::pair<Function, long double (*)(long double)> functions[] = {
      {Function::kExp, expl},
      {Function::kLog, logl},
      {Function::kFloor, floorl},
      {Function::kRound, rintl},
      {Function::kSin, sinl},
      {Function::kCos, cosl},
      {Function::kAtan, atanl},
      {Function::kErf, erfl},
      {Function::kErfc, erfcl},
      {Function::kSigmoid, [](long double x) { return 1 / (1 + expl(-x)); }}};
  for (const DType dtype : {DType::kF32, DType::kF64}) {
    std::vector<double> points = {kNaN,   kInfinity, -kInfinity, 0,     1e-40,
                                  1e-310, 1e38,      -1e38,      1e308, -1e308};
    for (int i = -2000; i < 2000; ++i) points.insert(points.end(), {i * 0.0151, i * 0.377});
    for (double& point : points) point = Rounded(point, dtype);
    // Without fused multiply-add, erfc's tail loses half a unit in the last place of x * x.
    const double accuracy = dtype == DType::kF32 ? 5e-6 : 2e-13;
    const double smallest = dtype == DType::kF32 ? 0x1p-126 : 0x1p-1022;
    for (const auto& [function, exact] : functions) {
      const Graph graph = MakeGraph([&](Builder& b) {
        const Value x = b.Input({dtype, {std::ssize(points)}});
        return Values{b.Map(Expr(function, Expr(x)), x)};
      });
      ForEachCpuRun(graph, {points}, [&](const Tensors& outputs) {
        for (size_t i = 0; i < points.size(); ++i) {
          const double expected = Rounded(static_cast<double>(exact(points[i])), dtype);
          const double actual = outputs[0][i];
          ASSERT_TRUE(std::isnan(expected) ? std::isnan(actual)
                      : std::isinf(expected)
                          ? actual == expected
                          : std::abs(actual - expected) <=
                                accuracy * std::max(std::abs(expected), smallest))
              << "function " << static_cast<int>(function) << " of " << points[i] << " is "
              << actual << ", not " << expected;
        }
      });
    }
  }
}

TEST(Formula, CastsRoundOnceToNearestEven) {
  std::vector<double> points = {
      kNaN, kInfinity, -kInfinity,           65519, 65520, 3.4e38, 0x1p-133, 0x1.8p-133,
      255,  300,       1 + 0x1p-11 + 0x1p-40};
  for (int i = 0; i < 64; ++i)
    points.insert(points.end(), {1 + i * 0x1p-12, -1 - i * 0x1p-9, i * 0x1p-26});
  const DType types[] = {DType::kF64, DType::kF32, DType::kF16, DType::kBF16, DType::kI32,
                         DType::kI64, DType::kU8,  DType::kI16, DType::kI8,   DType::kBool};
  for (const DType from : types) {
    for (const DType to : types) {
      const Graph graph = MakeGraph(
          [&](Builder& b) { return Values{b.Cast(b.Input({from, {std::ssize(points)}}), to)}; });
      ForEachCpuRun(graph, {points}, [&](const Tensors& outputs) {
        for (size_t i = 0; i < points.size(); ++i) {
          const double source = Rounded(points[i], from);
          // Between integers a Map wraps, which the conformance suite checks.
          if (IsInteger(from) && IsInteger(to) && Rounded(source, to) != source) continue;
          const double expected = Rounded(source, to);
          ASSERT_TRUE(outputs[0][i] == expected ||
                      (std::isnan(expected) && std::isnan(outputs[0][i])))
              << points[i] << " from " << NameOf(from) << " to " << NameOf(to) << " is "
              << outputs[0][i];
        }
      });
    }
  }
}

TEST(Formula, LongSumsOfConstantDataStayAccurate) {
  for (const Shape& kept : {Shape{1, 1}, Shape{1, 3}}) {
    const Graph graph = MakeGraph([&](Builder& b) {
      return Values{b.Sum(b.Input({DType::kF32, {1 << 18, 3}}), {DType::kF32, kept},
                          (3.0 / kept[1]) * (1 << 18))};
    });
    ForEachCpuRun(graph, {std::vector<double>(3 << 18, 1000.1)},
                  [](const Tensors& outputs) { EXPECT_NEAR(outputs[0].back(), 1000.1, 2e-3); });
  }
}

Graph MomentsGraph(DType dtype, const Shape& shape, const Shape& kept) {
  return MakeGraph([&](Builder& b) {
    const TensorDesc statistic{WorkingType(dtype), kept};
    const Values moments =
        b.Emit(Moments{}, {b.Input({dtype, shape})}, {statistic, statistic, statistic});
    const TensorDesc mean{statistic.dtype, kept};
    return Values{b.Map(moments[0] + moments[1] + 3, mean), moments[2]};
  });
}

TEST(Moments, MatchAlongAnyAxes) {
  std::mt19937 random(2);
  for (int i = 0; i < 80; ++i) {
    const Shape shape = RandomShape(random);
    const Shape kept = Squashed(shape, random);
    SCOPED_TRACE(ToString(shape) + ToString(kept));
    ExpectMatchesPortable(MomentsGraph(kFloatTypes[i % 4], shape, kept));
  }
}

TEST(Moments, SurviveHugeConstantsOffsetsAndOutliers) {
  constexpr int64_t kCount = 40000;
  for (const bool channel_last : {false, true}) {
    const Graph graph = channel_last ? MomentsGraph(DType::kF32, {kCount, 3}, {1, 3})
                                     : MomentsGraph(DType::kF32, {3, kCount}, {3, 1});
    std::vector<double> x(3 * kCount);
    for (int64_t i = 0; i < kCount; ++i) {
      const double channels[] = {0x1.234p125, i % 2 == 0 ? 1e6 + 1 : 1e6 - 1, i == 0 ? 1e6 : 0};
      for (int64_t c = 0; c < 3; ++c) x[channel_last ? i * 3 + c : c * kCount + i] = channels[c];
    }
    ForEachCpuRun(graph, {x}, [](const Tensors& outputs) {
      EXPECT_EQ(outputs[0][0], 0x1.234p125);
      EXPECT_EQ(outputs[1][0], 0);
      EXPECT_NEAR(outputs[1][1], 1, 1e-5);
      EXPECT_NEAR(outputs[0][2], 25 + 3, 1e-3);
      EXPECT_NEAR(outputs[1][2], 25e6 - 625, 250);
    });
  }
}

}  // namespace
}  // namespace opwire
