// The one window geometry behind 1-D to 3-D convolution and pooling. NVRTC compiles this header
// too, so it uses no library.
#pragma once

#include <cstdint>

#include "kernels/core/dtype.h"

namespace opwire {

inline constexpr int kMaxRank = 8;
inline constexpr int kWindowAxes = 3;

// Tap k of output o reads input o * stride - pad_begin + k * dilation. Fields are below 2^31,
// except `in` and `out`. The last window may stop short of the padded input or, when pooling
// rounds its size up, hang over it.
struct WindowAxis {
  int64_t in = 1;
  int64_t out = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_begin = 0;
  int64_t pad_end = 0;

  bool operator==(const WindowAxis&) const = default;
};

struct Window {
  int64_t batch = 1;
  int64_t channels = 1;  // of the input
  // Depth, height and width. The last `rank` are real, and the others have size 1.
  WindowAxis axes[kWindowAxes];
  int rank = 0;
  bool channel_last = false;

  int64_t InPlane() const { return axes[0].in * axes[1].in * axes[2].in; }
  int64_t OutPlane() const { return axes[0].out * axes[1].out * axes[2].out; }
  int64_t Taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }

  bool operator==(const Window&) const = default;
};

// The filter is [out_channels, channels / groups, taps...] in both layouts.
struct ConvGeometry {
  Window window;
  int64_t out_channels = 1;
  int64_t groups = 1;

  bool operator==(const ConvGeometry&) const = default;
};

struct PoolGeometry {
  Window window;
  // Window o spans [floor(o * in / out), ceil((o + 1) * in / out)); only `in` and `out` count.
  bool adaptive = false;
  // An average divides by its real cells, rather than by its cells inside the padded input.
  bool exclusive = true;

  bool operator==(const PoolGeometry&) const = default;
};

// One axis of a tensor seen as [outer, in, inner] is resized to `out`. Output o lies at input
// position o * scale + shift.
struct ResampleGeometry {
  enum class Filter : uint8_t {
    kNearest,  // the cell at or below the position, which is rounded to f32 and clamped
    kLinear,   // the cells on either side of the clamped position
    kCubic,    // Keys's kernel with a = -0.75 on four cells, whose indices are clamped
  };

  int axis = 0;
  double scale = 1;
  double shift = 0;
  Filter filter = Filter::kNearest;

  bool operator==(const ResampleGeometry&) const = default;
};

}  // namespace opwire
