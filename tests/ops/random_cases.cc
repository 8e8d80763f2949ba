#include "tests/ops/random_cases.h"

#include <algorithm>
#include <limits>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "tests/ops/conformance.h"
#include "tests/ops/reference/windows.h"

namespace opwire::test {
namespace {

using reference::WithBatchAndChannels;

struct Range {
  int64_t low, high;
};

std::string InAnyCase(Random& random, const std::string& word) {
  return random.Pick({word, absl::AsciiStrToLower(word), absl::AsciiStrToUpper(word)});
}

// Returns the layout's name.
std::string AddLayout(Random& random, Case& call) {
  if (random.Chance(10)) return "NCHW";
  std::string layout =
      InAnyCase(random, random.Chance() ? random.Pick({"NCW", "NCL", "NCHW", "NCDHW", "AnyLayout"})
                                        : random.Pick({"NWC", "NLC", "NHWC", "NDHWC"}));
  call.attrs[random.Pick({"data_format", "data_layout"})] = layout;
  return layout;
}

// As one number or as one for each axis.
Shape AddPerAxis(Random& random, std::initializer_list<const char*> names, int axes, Range range,
                 Case& call) {
  const bool one = random.Chance(40);
  Shape values = one ? Shape(axes, random.Int(range.low, range.high))
                     : random.Ints(axes, range.low, range.high);
  call.attrs[random.Pick(names)] = one ? client::Attribute(values[0]) : client::Attribute(values);
  return values;
}

// Returns the least padding that each axis gets, both ends together.
Shape AddPadding(Random& random, int axes, int64_t most, const std::string& layout, Case& call) {
  const char* name = random.Pick({"paddings", "padding"});
  Shape total(axes, 0);
  const int64_t form = random.Int(0, 7);
  if (form == 0) {
    if (random.Chance(70)) call.attrs[name] = InAnyCase(random, random.Pick({"SAME", "VALID"}));
    return total;
  }
  const Shape begins = form == 1 ? Shape(axes, random.Int(0, most)) : random.Ints(axes, 0, most);
  const Shape ends = form <= 3 ? begins : random.Ints(axes, 0, most);
  client::Attribute::NestedInts pairs;
  for (int axis = 0; axis < axes; ++axis) pairs.push_back({begins[axis], ends[axis]});
  if (form >= 6) {
    const bool channel_last = InLayout({0, 1, 2}, layout)[2] == 1;
    pairs.insert(channel_last ? pairs.end() : pairs.begin(), Shape{0, 0});
    pairs.insert(pairs.begin(), Shape{0, 0});
  }
  Shape flat;
  for (const Shape& pair : pairs) flat.insert(flat.end(), pair.begin(), pair.end());
  if (form == 1) call.attrs[name] = begins[0];
  if (form == 2) call.attrs[name] = begins;
  if (form == 3) call.attrs["padding_size"] = begins;
  if (form == 4 || form == 6) call.attrs[name] = flat;
  if (form == 5) {
    flat = begins;
    flat.insert(flat.end(), ends.begin(), ends.end());
    call.attrs["padding_size"] = flat;
  }
  if (form == 7) call.attrs[name] = pairs;

  const char* algorithm = random.Pick({"", "", "", "EXPLICIT", "SAME", "VALID"});
  if (*algorithm != '\0') call.attrs["padding_algorithm"] = InAnyCase(random, algorithm);
  if (*algorithm == 'S' || *algorithm == 'V') return total;
  for (int axis = 0; axis < axes; ++axis) total[axis] = begins[axis] + ends[axis];
  return total;
}

struct WindowRanges {
  Range size, kernel;
  int64_t stride, dilation, padding;
};

WindowRanges UsualRanges(int axes) {
  if (axes == 1) return {{1, 70}, {1, 7}, 4, 3, 4};
  return axes == 2 ? WindowRanges{{1, 24}, {1, 5}, 3, 2, 3} : WindowRanges{{1, 8}, {1, 3}, 2, 2, 2};
}

// Returns the input's spatial size, which the kernel fits.
Shape AddWindow(Random& random, const Shape& kernel, const WindowRanges& ranges,
                const std::string& layout, Case& call) {
  const int axes = static_cast<int>(kernel.size());
  if (random.Chance(80))
    AddPerAxis(random, {"strides", "stride", "stride_size"}, axes, {1, ranges.stride}, call);
  const Shape dilations = random.Chance() ? AddPerAxis(random, {"dilations", "dilation"}, axes,
                                                       {1, ranges.dilation}, call)
                                          : Shape(axes, 1);
  const Shape padding = AddPadding(random, axes, ranges.padding, layout, call);
  if (random.Chance(20)) {
    const char* hint = random.Pick({"use_cudnn", "use_onednn", "use_mkldnn", "exhaustive_search"});
    call.attrs[hint] = random.Chance();
  }
  Shape size = random.Ints(axes, ranges.size.low, ranges.size.high);
  for (int axis = 0; axis < axes; ++axis) {
    size[axis] = std::max(size[axis], dilations[axis] * (kernel[axis] - 1) + 1 - padding[axis]);
  }
  return size;
}

struct ChannelRanges {
  Range batch, groups, inputs, outputs;
};

Case Convolution(Random& random, int axes, bool depthwise, const ChannelRanges& channels,
                 const WindowRanges& window) {
  Case call{.op = depthwise ? "depthwise_conv2d" : absl::StrCat("conv", axes, "d")};
  const auto draw = [&](Range range) { return random.Int(range.low, range.high); };
  const int64_t batch = draw(channels.batch), groups = draw(channels.groups);
  const int64_t inputs = draw(channels.inputs), outputs = draw(channels.outputs);
  if (groups > 1 || random.Chance()) call.attrs["groups"] = groups;
  if (depthwise && random.Chance(30)) call.attrs["fuse_relu_before_depthwise_conv"] = true;
  const std::string layout = AddLayout(random, call);
  const Shape kernel = random.Ints(axes, window.kernel.low, window.kernel.high);
  const Shape size = AddWindow(random, kernel, window, layout, call);
  const bool multiplier_filter = depthwise && inputs == 1 && random.Chance();
  call.inputs = {
      random.Uniform(InLayout(WithBatchAndChannels(batch, groups * inputs, size), layout)),
      random.Uniform(multiplier_filter ? WithBatchAndChannels(groups, outputs, kernel)
                                       : WithBatchAndChannels(groups * outputs, inputs, kernel))};
  if (random.Chance()) call.inputs.push_back(random.Uniform({groups * outputs}));
  return call;
}

int Axes(Random& random) { return random.Pick({1, 2, 2, 3}); }

// With a few long axes, so that vector loops and their tails both run.
Shape AnyShape(Random& random, int rank) {
  Shape shape = random.Ints(rank, 1, 5);
  if (rank == 0) return shape;
  for (const int64_t most : {20, 70}) {
    const int64_t axis = random.Int(0, rank - 1);
    shape[axis] = random.Int(1, most);
  }
  return shape;
}

}  // namespace

Case RandomConvolution(Random& random) {
  const int axes = Axes(random);
  return Convolution(random, axes, false, {{1, 3}, {1, random.Pick({1, 3})}, {1, 18}, {2, 18}},
                     UsualRanges(axes));
}

Case RandomDepthwise(Random& random) {
  const int axes = Axes(random);
  const int64_t inputs = random.Pick({1, 1, 1, 2, 4, 8});
  const int64_t outputs = random.Chance(70) ? inputs : random.Int(1, 4);
  WindowRanges window = UsualRanges(axes);
  if (axes == 2) window.kernel.high = random.Pick({3, 7});
  return Convolution(random, axes, axes == 2 && random.Chance(),
                     {{1, 3}, {2, 40 / inputs}, {inputs, inputs}, {outputs, outputs}}, window);
}

Case RandomPaddleDepthwise(Random& random) {
  return Convolution(random, 2, true, {{1, 4}, {1, 3}, {2, 10}, {20, 25}},
                     {{20, 50}, {1, 4}, 4, 3, 4});
}

Case RandomPooling(Random& random) {
  const int axes = Axes(random);
  Case call{.op = absl::StrCat("pool", axes, "d")};
  if (random.Chance(35)) {
    call.op = axes == 2 && random.Chance() ? "max_pool2d_v2"
                                           : absl::StrCat("max_pool", axes, "d_with_index");
  } else if (random.Chance(90)) {
    const char* name = random.Pick({"pooling_type", "pool_type"});
    call.attrs[name] = InAnyCase(random, random.Pick({"max", "avg", "avg"}));
    if (random.Chance(70)) call.attrs["exclusive"] = random.Chance();
  }
  const std::string layout = AddLayout(random, call);
  const WindowRanges ranges = UsualRanges(axes);
  const Shape kernel = AddPerAxis(random, {"kernel_size", "ksize"}, axes, ranges.kernel, call);
  const Shape size = AddWindow(random, kernel, ranges, layout, call);
  if (random.Chance(70)) call.attrs["ceil_mode"] = random.Chance();
  for (const char* mode : {"adaptive", "global_pooling"}) {
    if (!random.Chance(15)) continue;
    call.attrs[mode] = true;
    // What a dilation would mean to these is left open.
    call.attrs.erase("dilations");
    call.attrs.erase("dilation");
  }
  const int64_t batch = random.Int(1, 3);
  call.inputs = {
      random.Uniform(InLayout(WithBatchAndChannels(batch, random.Int(1, 35), size), layout))};
  return call;
}

Case RandomBatchNorm(Random& random) {
  Case call{.op = "batch_norm"};
  const std::string layout = AddLayout(random, call);
  Shape shape = random.Ints(static_cast<int>(random.Int(2, 5)), 1, 7);
  // With only two values a channel, the gradient is all cancellation.
  shape[0] = random.Int(4, 9);
  const int64_t channels = shape[1] = random.Int(2, 40);
  if (random.Chance(80)) call.attrs["is_test"] = random.Chance(30);
  if (random.Chance()) call.attrs["epsilon"] = random.Pick<client::Attribute>({1e-3, 0.25, 1});
  if (random.Chance()) call.attrs["momentum"] = random.Pick<client::Attribute>({0, 0.3, 1});
  call.inputs = {random.Uniform(InLayout(shape, layout), -1, 3), random.Uniform({channels}),
                 random.Uniform({channels}), random.Uniform({channels}),
                 random.Uniform({channels}, 0.1, 2)};
  return call;
}

Case RandomActivation(Random& random) {
  Case call{.op = random.Pick({"relu", "relu6", "sigmoid", "dropout_infer"})};
  if (call.op == "dropout_infer") {
    if (random.Chance(80))
      call.attrs["dropout_prob"] = random.Pick<client::Attribute>({0, 0.1, 0.75, 1});
    if (random.Chance(70)) {
      call.attrs["dropout_implementation"] =
          InAnyCase(random, random.Pick({"downgrade_in_infer", "upscale_in_train"}));
    }
  }
  call.inputs = {random.Uniform(AnyShape(random, static_cast<int>(random.Int(0, 5))), -8, 8)};
  return call;
}

Case RandomSoftmax(Random& random) {
  const int64_t rank = random.Int(1, 5);
  Case call{"softmax", {random.Uniform(AnyShape(random, static_cast<int>(rank)), -4, 4)}};
  if (random.Chance(80)) call.attrs["axis"] = random.Int(-rank, rank - 1);
  return call;
}

Case RandomSlice(Random& random) {
  const int rank = static_cast<int>(random.Int(1, 5));
  const Shape shape = AnyShape(random, rank);
  const bool named = random.Chance(70), strided = random.Chance();
  const int64_t first = named ? random.Int(0, rank - 1) : 0;
  Shape axes, starts, ends, strides;
  for (int64_t i = 0, count = random.Int(1, rank); i < count; ++i) {
    const int64_t axis = (first + i) % rank, size = shape[axis];
    axes.push_back(random.Chance(80) ? axis : axis - rank);
    strides.push_back(strided ? random.Pick({-3, -1, 1, 2, 5}) : 1);
    // Mostly in the stride's direction, or nearly every result would be empty.
    int64_t low = random.Pick({random.Int(0, size / 2), random.Int(-size - 2, -size / 2),
                               std::numeric_limits<int64_t>::min()});
    int64_t high = random.Pick(
        {random.Int(size / 2, size + 2), int64_t{-1}, std::numeric_limits<int64_t>::max()});
    if ((strides.back() < 0) != random.Chance(3)) std::swap(low, high);
    starts.push_back(low);
    ends.push_back(high);
  }
  Case call{"slice", {random.Uniform(shape)}, {{"starts", starts}, {"ends", ends}}};
  if (named) call.attrs["axes"] = axes;
  if (strided) call.attrs["strides"] = strides;
  return call;
}

}  // namespace opwire::test
