// Seeded random geometries for each of the CPU's convolution kernels.
#include <array>
#include <random>

#include "gtest/gtest.h"
#include "tests/kernels/conv_cases.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

class Dice {
 public:
  int64_t operator()(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  std::vector<WindowAxis> Axes(int64_t max_in) {
    Dice& roll = *this;
    std::vector<WindowAxis> axes(roll(1, 3));
    for (WindowAxis& axis : axes) {
      axis = {roll(1, max_in / std::ssize(axes)),
              0,
              roll(1, 4),
              roll(1, 3),
              roll(1, 3),
              roll(0, 3),
              roll(0, 3)};
      axis.in = std::max(axis.in, (axis.kernel - 1) * axis.dilation + 1 - axis.pad_begin);
    }
    return axes;
  }

  // Large enough for oneDNN, and with a geometry that it is given.
  ConvGeometry ForOneDnn(int64_t min_channels, int64_t max_channels) {
    Dice& roll = *this;
    std::vector<WindowAxis> axes = Axes(24);
    for (WindowAxis& axis : axes) {
      if (axis.stride > 1) axis.dilation = 1;
      axis.in = std::max(axis.in, axis.kernel * axis.dilation);
      axis.pad_begin %= axis.kernel;
      axis.pad_end %= axis.kernel;
    }
    const int64_t groups = roll(0, 4) == 0 ? 2 : 1;
    const int64_t inputs = roll(min_channels, max_channels);
    const int64_t outputs = groups * roll(min_channels, max_channels);
    ConvGeometry conv = MakeConv(1, groups * inputs, outputs, groups, axes, roll(0, 1) == 0);
    conv.window.batch +=
        1'000'000 / (conv.window.OutPlane() * conv.window.Taps() * outputs * inputs);
    return conv;
  }

 private:
  std::mt19937 random_{7};
};

TEST(Conv, RandomGeometry) {
  Dice roll;
  for (int i = 0; i < 400 && !HasFailure(); ++i) {
    const bool is_narrow = i % 2 == 0;
    const int64_t groups = is_narrow ? roll(3, 36) : roll(1, 2);
    const int64_t most = is_narrow ? 4 : 40;
    const int64_t batch = roll(1, 3);
    const int64_t inputs = groups * roll(1, most);
    const int64_t outputs = groups * roll(1, most);
    const ConvGeometry conv = MakeConv(batch, inputs, outputs, groups, roll.Axes(20), i % 4 < 2);
    CheckConv(conv, kFloatTypes[i / 4 % 4],
              static_cast<int>(roll(1, 7)) | (i % 3 == 0 ? kBias : 0));
  }
}

TEST(Conv, EachNarrowWidthChannelLast) {
  Dice roll;
  for (int64_t width = 2; width <= 9; ++width) {
    for (const DType dtype : kFloatTypes) {
      const int64_t groups = roll(15, 36);
      CheckConv(MakeConv(1, groups, groups * width, groups, roll.Axes(20), true), dtype, 7);
      CheckConv(MakeConv(1, groups * width, groups, groups, roll.Axes(20), true), dtype, 7);
    }
  }
}

TEST(Conv, RandomChannelLastDepthwise) {
  Dice roll;
  for (int i = 0; i < 120 && !HasFailure(); ++i) {
    const int64_t channels = roll(16, 50);
    std::vector<WindowAxis> axes = roll.Axes(20);
    axes.back().in += roll(0, 1) * roll(1, 40);
    const int parts =
        std::array{int{kY}, int{kDx}, kDx | kDfilter, int{kAllDirections}}[roll(0, 3)];
    const std::string kernels = CheckConv(MakeConv(3, channels, channels, channels, axes, true),
                                          kFloatTypes[i % 4], parts | (i % 3 == 0 ? kBias : 0));
    EXPECT_PRED2(Has, kernels, "depthwise_conv");
  }
}

// Whole vectors of channels, which are read and written where they lie.
TEST(Conv, RandomAlignedChannelLast) {
  Dice roll;
  for (int i = 0; i < 120 && !HasFailure(); ++i) {
    std::vector<WindowAxis> axes = roll.Axes(12);
    for (WindowAxis& axis : axes) {
      if (i % 4 > 0) axis = {axis.in, 0, i % 4 == 1 ? 1 : axis.stride, roll(1, axis.stride)};
      if (i % 4 > 0) axis.in = axis.stride * (axis.in + axis.kernel);
    }
    const int64_t groups = std::array{1, 1, 2, 32}[roll(0, 3)];
    const auto channels = [&] {
      return groups * (groups == 32 ? roll(1, 2) : roll(0, 3) > 0 ? 16 : 3);
    };
    const int64_t inputs = channels();
    CheckConv(MakeConv(1, inputs, channels(), groups, axes, true), kFloatTypes[roll(0, 1)],
              static_cast<int>(roll(1, 7)) | kBias);
  }
}

TEST(Conv, RandomWinograd) {
  Dice roll;
  for (int i = 0; i < 20 && !HasFailure(); ++i) {
    std::vector<WindowAxis> axes(i % 5 == 0 ? 3 : 2);
    for (WindowAxis& axis : axes) axis = {roll(13, 17), 0, 3, 1, 1, roll(0, 3), roll(0, 2)};
    if (i % 3 == 0) axes.assign(axes.size(), Padded(12, 3));
    if (axes.size() == 3) axes[0] = {roll(3, 4), 0, roll(1, 3), 1, 1, roll(0, 1), roll(0, 1)};
    const int64_t groups = i % 9 == 1 ? 2 : 1;
    const int64_t inputs = groups * (i % 3 == 0 ? 16 : roll(16, 20));
    const int64_t outputs = groups * (i % 3 == 0 ? 32 : roll(16, 20));
    const std::string kernels =
        CheckConv(MakeConv(3, inputs, outputs, groups, axes, i / 4 % 2 == 0), kFloatTypes[i % 4],
                  (i % 7 + 1) | kBias);
    EXPECT_PRED2(Has, kernels, "winograd_conv");
  }
}

TEST(Conv, RandomForOneDnn) {
  Dice roll;
  int on_onednn = 0;
  // Our own kernels take some, and how many depends on the instruction set.
  for (int i = 0; i < 100 && on_onednn < 24 && !HasFailure(); ++i) {
    const std::string kernels =
        CheckConv(roll.ForOneDnn(1, 50), DType::kF32, static_cast<int>(roll(1, 7)) | kBias);
    on_onednn += Has(kernels, "onednn:conv") ? 1 : 0;
  }
  EXPECT_EQ(on_onednn, 24);
}

// These run on oneDNN where the processor has bf16 instructions.
TEST(Conv, RandomBF16) {
  Dice roll;
  for (int i = 0; i < 28 && !HasFailure(); ++i) {
    CheckConv(roll.ForOneDnn(1, 70), DType::kBF16, (i % 7 + 1) | kBias);
  }
}

}  // namespace
}  // namespace opwire
