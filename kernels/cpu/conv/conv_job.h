// The directions of one convolution that a graph asks for together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "kernels/core/error.h"
#include "kernels/core/geometry.h"
#include "kernels/cpu/binder.h"
#include "kernels/cpu/formula/pixelwise.h"
#include "kernels/graph/kernel.h"
#include "kernels/ir/graph.h"

namespace opwire::cpu {

// Work on y, element by element and in place, that a kernel does on each piece while in cache.
struct Epilogue {
  ValueIds inputs;  // they follow the convolution's own, in the step
  // Does y's elements [begin, end), on the calling thread. Null if there is no epilogue.
  std::function<void(const void* const* inputs, void* y, int64_t begin, int64_t end)> run;
};

struct ConvJob {
  ConvGeometry geometry;
  DType dtype = DType::kF32;
  int threads = 1;
  bool streams = false;  // whether outputs are best written past the caches

  ValueId x = kNoValue;
  ValueId filter = kNoValue;
  ValueId bias = kNoValue;
  ValueId dy = kNoValue;

  ValueId y = kNoValue;
  ValueId dx = kNoValue;
  ValueId dfilter = kNoValue;
  Epilogue epilogue;

  // Only for the kernels that say that they take them. x and dy are then never stored whole: each
  // piece is made just before it is used.
  std::optional<PixelMap> x_maker, dy_maker;
  // Taken over each piece of `summed`, which is y or dx, once it is finished.
  std::optional<PixelSums> sums;
  ValueId summed = kNoValue;

  bool wants_y() const { return y != kNoValue; }
  bool wants_dx() const { return dx != kNoValue; }
  bool wants_dfilter() const { return dfilter != kNoValue; }
  bool sums_y() const { return sums && summed == y; }
  bool sums_dx() const { return sums && summed == dx; }
  bool has_passes() const { return x_maker || dy_maker || sums; }
  int directions() const { return int{wants_y()} + int{wants_dx()} + int{wants_dfilter()}; }

  int64_t group_inputs() const { return geometry.window.channels / geometry.groups; }
  int64_t group_outputs() const { return geometry.out_channels / geometry.groups; }
  // Elements of x and y for one image, and of the filter.
  int64_t image_inputs() const { return geometry.window.channels * geometry.window.InPlane(); }
  int64_t image_outputs() const { return geometry.out_channels * geometry.window.OutPlane(); }
  int64_t filter_elements() const {
    return geometry.out_channels * group_inputs() * geometry.window.Taps();
  }

  // Such as "conv+grad_filter".
  std::string Name() const;
};

// A job's tensors during one run. Those that it does not use are null.
struct ConvTensors {
  const void* x = nullptr;
  const void* dy = nullptr;
  const void* bias = nullptr;
  const void* filter = nullptr;
  // As the kernel has had them arranged.
  const void* filter_for_y = nullptr;
  const void* filter_for_dx = nullptr;

  void* y = nullptr;
  void* dx = nullptr;
  void* dfilter = nullptr;
  const void* const* epilogue_inputs = nullptr;
  std::byte* scratch = nullptr;

  PixelOperands x_maker = {};
  PixelOperands dy_maker = {};
  PixelOperands sums = {};
  std::byte* tallies = nullptr;  // one for each of the job's threads
};

struct ConvKernel {
  std::string name;
  size_t scratch_bytes = 0;
  ValueId filter_for_y = kNoValue;
  ValueId filter_for_dx = kNoValue;
  std::function<void(const ConvTensors&)> run;
  bool reads_plain_filter = false;
};

void AddConvStep(Binder& binder, const ConvJob& job, ConvKernel kernel);

// Adds a step that writes `bytes` from the job's filter alone, and so can be skipped for a resident
// one. Kernels of one name and equal `layout` must arrange equal filters alike.
ValueId AddFilterStep(Binder& binder, const ConvJob& job, Kernel kernel, size_t bytes,
                      const std::string& layout);

}  // namespace opwire::cpu
