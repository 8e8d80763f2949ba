#include "kernels/gpu/codegen/stencil_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <format>

#include "kernels/gpu/codegen/launch.h"
#include "kernels/ir/geometry_queries.h"

namespace opwire::gpu {
namespace {

// Past a few channels in a group, cuDNN's matrix kernels win.
constexpr int64_t kMaxGroupWeights = 16;
// One thread adds this many terms in sequence, without blocks.
constexpr int64_t kMaxWindowTerms = 512;
constexpr int64_t kMaxAxisSize = 1 << 24;
constexpr int64_t kMaxAdaptiveAxisSize = 1 << 15;
constexpr int64_t kMaxImageElements = 1 << 30;

// These bound the registers, and the length of the unrolled code.
constexpr int kMaxRowWeights = 64;
constexpr int kMaxUnrolledWeights = 52;
constexpr int kMaxRowSpan = 24;
constexpr int kMaxColumnSpan = 160;
constexpr int kMaxUnrolledTerms = 1600;
constexpr int kMaxTileSize = 8;

// One spatial axis, in the direction of the kernel.
struct Axis {
  WindowAxis window;
  bool is_adaptive;
  bool is_backward;
  int tile = 1;
  bool is_unrolled = false;
  int vector = 1;

  int64_t GetSourceSize() const { return is_backward ? window.out : window.in; }
  int64_t GetTargetSize() const { return is_backward ? window.in : window.out; }
  int64_t CountTiles() const { return DivideUp(GetTargetSize(), tile); }
  // What an unrolled tile must be a multiple of.
  int64_t GetTileStep() const { return is_backward && !is_adaptive ? window.stride : 1; }

  int64_t CountTaps() const {
    if (!is_adaptive) return window.kernel;
    const int64_t source = GetSourceSize();
    const int64_t target = GetTargetSize();
    int64_t taps = 0;
    for (int64_t start = 0; start < target; start += tile) {
      taps = std::max(taps, DivideUp(std::min(start + tile, target) * source, target) -
                                start * source / target);
    }
    return taps;
  }

  // The source positions that an unrolled tile reads, to within one.
  int64_t CountSpan() const {
    if (is_adaptive) return CountTaps();
    const int64_t reach = (window.kernel - 1) * window.dilation;
    return is_backward ? DivideUp(tile + reach, window.stride)
                       : (tile - 1) * window.stride + reach + 1;
  }

  std::string Format() const {
    if (is_adaptive) {
      return std::format("AdaptiveAxis<{}, {}, {}, {}, {}, {}>", is_backward, window.in, window.out,
                         CountTaps(), tile, is_unrolled);
    }
    return std::format("SlidingAxis<{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}>", is_backward,
                       window.in, window.out, window.kernel, window.stride, window.dilation,
                       window.pad_begin, window.pad_end, tile, is_unrolled, vector);
  }
};

class StencilPlanner {
 public:
  StencilPlanner(const Graph& graph, const Node& node)
      : conv_(GetConvGeometry(node)),
        window_(conv_ != nullptr ? conv_->window : GetPoolGeometry(node)->window),
        dtype_(graph.values[node.outputs[0]].dtype),
        lanes_(static_cast<int>(kVectorBytes / SizeOf(dtype_))),
        group_count_(conv_ != nullptr ? conv_->groups : window_.channels),
        source_width_(window_.channels / group_count_),
        target_width_(conv_ != nullptr ? conv_->out_channels / group_count_ : 1),
        // Max pooling keeps an index beside each maximum.
        max_tile_values_((node.As<MaxPool>() != nullptr ? 16 : 32) /
                         (dtype_ == DType::kF64 ? 2 : 1)) {
    const bool is_backward = node.As<ConvGradInput>() != nullptr ||
                             node.As<MaxPoolGrad>() != nullptr || node.As<AvgPoolGrad>() != nullptr;
    if (is_backward) std::swap(source_width_, target_width_);
    for (int i = 0; i < kWindowAxes; ++i) {
      axes_[i] = {window_.axes[i], conv_ == nullptr && GetPoolGeometry(node)->adaptive,
                  is_backward};
    }
  }

  std::optional<StencilPlan> Plan() && {
    if (!IsWithinLimits()) return std::nullopt;
    if (window_.channel_last) {
      // A convolution also holds weights for each channel, so it takes at most four.
      const int64_t channels = conv_ != nullptr ? std::min(lanes_, 4) : lanes_;
      thread_groups_ =
          GetVectorSize(group_count_, std::bit_floor<uint64_t>(std::max<int64_t>(
                                          channels / std::max(source_width_, target_width_), 1)));
    }
    if (!ChooseTile()) return std::nullopt;

    const auto& [depth, height, width] = axes_;
    StencilPlan plan{
        .spec = std::format("static constexpr DType kType = {};\n"
                            "static constexpr int kIsChannelLast = {}, kGroupCount = {}, "
                            "kThreadGroups = {}, kSourceWidth = {}, kTargetWidth = {};\n"
                            "using Depth = {};\nusing Height = {};\nusing Width = {};\n",
                            FormatType(dtype_), window_.channel_last, group_count_, thread_groups_,
                            source_width_, target_width_, depth.Format(), height.Format(),
                            width.Format()),
        .group_slots = group_count_ / thread_groups_,
        .image_tiles = depth.CountTiles() * height.CountTiles() * width.CountTiles(),
        .tile_elements = height.tile * width.tile,
        .pass_count = depth.CountTaps() * (height.is_unrolled ? 1 : height.CountTaps()),
        .tap_weights = static_cast<int>(CountTapWeights())};
    if (window_.batch * plan.image_tiles * plan.group_slots > INT32_MAX) return std::nullopt;
    return plan;
  }

 private:
  int64_t CountTapWeights() const { return thread_groups_ * source_width_ * target_width_; }

  bool IsWithinLimits() const {
    if (conv_ != nullptr &&
        (group_count_ == 1 || source_width_ * target_width_ > kMaxGroupWeights)) {
      return false;
    }
    auto image_elements =
        static_cast<double>(group_count_ * std::max(source_width_, target_width_));
    auto terms = static_cast<double>(source_width_);
    for (const Axis& axis : axes_) {
      const WindowAxis& window = axis.window;
      const int64_t extent = std::max({window.pad_begin + window.in + window.pad_end, window.out,
                                       window.kernel * window.dilation}) +
                             (window.in > 1 ? kMaxTileSize : 0) * window.stride;
      if (extent + window.stride > (axis.is_adaptive ? kMaxAdaptiveAxisSize : kMaxAxisSize))
        return false;
      image_elements *= static_cast<double>(extent);
      terms *= static_cast<double>(axis.CountTaps());
    }
    return image_elements <= kMaxImageElements && terms <= kMaxWindowTerms;
  }

  // The tile with the least loads for each target element.
  bool ChooseTile() {
    auto& [depth, best_height, best_width] = axes_;
    double best_cost = INFINITY;
    Axis height = best_height;
    Axis width = best_width;
    width.is_unrolled = true;
    for (width.tile = 1; width.tile <= kMaxTileSize; ++width.tile) {
      if (!SetColumnVector(width)) continue;
      // 0 stands for a height that is not unrolled.
      for (int rows = 0; rows <= kMaxTileSize; ++rows) {
        height.is_unrolled = rows > 0;
        height.tile = std::max(rows, 1);
        const double cost = EstimateCost(height, width);
        if (cost >= best_cost) continue;
        best_cost = cost;
        best_height = height;
        best_width = width;
      }
    }
    return best_cost < INFINITY;
  }

  bool SetColumnVector(Axis& width) const {
    if (width.tile % width.GetTileStep() != 0) return false;
    if (window_.channel_last) return true;
    // Adjacent threads must store adjacent vectors, or each store would fill only part of a sector.
    if (width.tile > width.GetTileStep() &&
        GetVectorSize(width.tile | width.GetTargetSize(), lanes_) != width.tile) {
      return false;
    }
    const int64_t stride = width.window.stride;
    const int64_t source_step = width.is_backward ? width.tile / stride : width.tile * stride;
    if (!width.is_adaptive)
      width.vector = GetVectorSize(source_step | width.GetSourceSize(), lanes_);
    return true;
  }

  double EstimateCost(const Axis& height, const Axis& width) const {
    const int64_t tile = height.tile * width.tile;
    const int64_t row_taps = height.is_unrolled ? height.CountTaps() : 1;
    const int64_t weights = conv_ != nullptr ? row_taps * width.CountTaps() * CountTapWeights() : 0;
    const int64_t rows = height.is_unrolled ? height.CountSpan() : 1;
    const int64_t columns = std::min(width.CountSpan(), width.tile * width.CountTaps());
    const int64_t vectors = width.vector == 1 ? columns : DivideUp(columns - 1, width.vector) + 1;
    // In 32-bit registers, were all of a pass's loads in flight at once.
    const int64_t loaded =
        rows * columns * DivideUp(thread_groups_ * source_width_ * SizeOf(dtype_), 4);
    const bool is_smallest = !height.is_unrolled && width.tile == width.GetTileStep();
    if (width.CountSpan() > kMaxColumnSpan || rows > kMaxRowSpan ||
        weights > (height.is_unrolled ? kMaxUnrolledWeights : kMaxRowWeights) ||
        (height.is_unrolled && height.tile % height.GetTileStep() != 0) ||
        (width.is_adaptive && !width.is_backward && tile > 1) ||
        tile * row_taps * width.CountTaps() * CountTapWeights() > kMaxUnrolledTerms ||
        (!is_smallest &&
         (tile * thread_groups_ * target_width_ > max_tile_values_ || loaded > 144))) {
      return INFINITY;
    }
    // Setting up a pass costs about as much as four loads.
    const int64_t passes = height.is_unrolled ? 1 : height.CountTaps();
    const int64_t tile_cost = passes * (rows * vectors + weights / CountTapWeights() + 4) + tile;
    return static_cast<double>(height.CountTiles() * width.CountTiles() * tile_cost);
  }

  const ConvGeometry* conv_;
  const Window& window_;
  const DType dtype_;
  const int lanes_;
  const int64_t group_count_;
  int64_t source_width_;
  int64_t target_width_;
  const int max_tile_values_;
  int thread_groups_ = 1;
  Axis axes_[kWindowAxes];
};

}  // namespace

std::optional<StencilPlan> PlanStencil(const Graph& graph, const Node& node) {
  return StencilPlanner(graph, node).Plan();
}

}  // namespace opwire::gpu
