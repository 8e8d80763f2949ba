#include "kernels/cpu/conv/onednn_piece.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

using Dims = dnnl::memory::dims;
using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

// oneDNN adds a filter gradient up in one long f32 sum, whose error grows with its length.
constexpr int64_t kMaxSummedPixels = 1 << 15;
// What a thread can convert and still find in its cache.
constexpr int64_t kCachedElementsPerThread = 1 << 18;

// oneDNN generates code for each tap and each way to meet the padding, so extreme windows and sizes
// take it seconds or crash it.
bool IsOrdinary(const WindowAxis& axis) {
  constexpr int64_t kMaxSize = 4096;
  constexpr int64_t kMaxKernel = 16;
  constexpr int64_t kMaxSpan = 64;
  constexpr int64_t kMaxStride = 4;
  const int64_t span = (axis.kernel - 1) * axis.dilation + 1;
  return axis.in <= kMaxSize && axis.kernel <= kMaxKernel && span <= std::min(kMaxSpan, axis.in) &&
         axis.dilation <= kMaxSpan && axis.stride <= kMaxStride &&
         (axis.stride == 1 || axis.dilation == 1) && axis.pad_begin < span && axis.pad_end < span;
}

// How many images one primitive may take, by its arithmetic.
double CountImagesWithinFlopLimit(const ConvJob& job) {
  const double image_flops = 2.0 * static_cast<double>(job.geometry.window.OutPlane()) *
                             static_cast<double>(job.filter_elements());
  return job.threads * kMaxOneDnnFlopsPerThread / (image_flops * job.directions());
}

bool IsTrusted(const ConvJob& job) {
  constexpr int64_t kMaxGroups = 64;
  const Window& window = job.geometry.window;
  if (!OneDnnTakes(job.dtype) || job.geometry.groups > kMaxGroups ||
      CountImagesWithinFlopLimit(job) < 1 || !std::ranges::all_of(window.axes, IsOrdinary) ||
      std::max({job.image_inputs(), job.image_outputs(), job.filter_elements()}) >
          kMaxOneDnnElements) {
    return false;
  }
  if (!job.wants_dfilter()) return true;
  // The strided 1x1 kernel writes past its scratch when the channels do not fill its blocks.
  const bool is_strided_1x1 = window.Taps() == 1 && window.InPlane() != window.OutPlane();
  return window.OutPlane() <= kMaxSummedPixels && !(is_strided_1x1 && job.group_inputs() % 16 != 0);
}

int64_t ImagesPerPiece(const ConvJob& job) {
  const Window& window = job.geometry.window;
  int64_t images = kMaxOneDnnElements / std::max(job.image_inputs(), job.image_outputs());
  images = std::min(images, static_cast<int64_t>(CountImagesWithinFlopLimit(job)));
  if (job.wants_dfilter()) images = std::min(images, kMaxSummedPixels / window.OutPlane());
  if (!window.channel_last || (job.wants_y() && job.epilogue.run)) {
    // Each piece reads the whole filter, and so must be well larger than it.
    const int64_t elements =
        std::max(job.threads * kCachedElementsPerThread, 4 * job.filter_elements());
    images = std::min(images, CeilDiv(elements, job.image_inputs() + job.image_outputs()));
  }
  return CeilDiv(window.batch, CeilDiv(window.batch, images));
}

Dims PerAxis(const ConvJob& job, int64_t WindowAxis::* field, Dims dims = {}) {
  const Window& window = job.geometry.window;
  for (int a = kWindowAxes - window.rank; a < kWindowAxes; ++a)
    dims.push_back(window.axes[a].*field);
  return dims;
}

Layout RowMajor(const Dims& dims, DType dtype) {
  const Shape strides = StridesOf(dims);
  return {dims, OneDnnType(dtype), Dims(strides.begin(), strides.end())};
}

Layout ChannelLast(const Dims& dims, DType dtype) {
  constexpr Tag kTags[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {dims, OneDnnType(dtype), kTags[dims.size() - 3]};
}

Dims FilterDims(const ConvJob& job) {
  Dims dims = {job.group_outputs(), job.group_inputs()};
  if (job.geometry.groups > 1) dims.insert(dims.begin(), job.geometry.groups);
  return PerAxis(job, &WindowAxis::kernel, dims);
}

// With `like` set, the filters keep the layouts that they have there.
std::optional<Piece> MakePiece(const ConvJob& job, int64_t images, const Piece* like) {
  const Dims x_dims = PerAxis(job, &WindowAxis::in, {images, job.geometry.window.channels});
  const Dims y_dims = PerAxis(job, &WindowAxis::out, {images, job.geometry.out_channels});
  const Layout x = ChannelLast(x_dims, job.dtype);
  const Layout y = ChannelLast(y_dims, job.dtype);
  const Layout any_filter(FilterDims(job), OneDnnType(job.dtype), Tag::any);
  const Layout any_dfilter(FilterDims(job), OneDnnType(DType::kF32), Tag::any);
  const Layout bias =
      job.bias != kNoValue ? RowMajor({job.geometry.out_channels}, job.dtype) : Layout();
  const Dims strides = PerAxis(job, &WindowAxis::stride);
  const Dims begins = PerAxis(job, &WindowAxis::pad_begin);
  const Dims ends = PerAxis(job, &WindowAxis::pad_end);
  Dims gaps = PerAxis(job, &WindowAxis::dilation);
  for (int64_t& gap : gaps) --gap;
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  const auto forward = [&](const auto& engine, const auto& attributes, const Layout& filter) {
    return dnnl::convolution_forward::primitive_desc(engine, dnnl::prop_kind::forward_training,
                                                     kDirect, x, filter, bias, y, strides, gaps,
                                                     begins, ends, attributes, true);
  };
  const auto filter = [&](MaybePrimitive Piece::* direction, int argument) {
    if (like != nullptr) return (like->*direction)->LayoutOf(argument);
    return argument == DNNL_ARG_WEIGHTS ? any_filter : any_dfilter;
  };

  Piece piece{images};
  if (job.wants_y()) {
    piece.y = OneDnnPrimitive::Make(job.threads, [&](const auto& engine, const auto& attributes) {
      return forward(engine, attributes, filter(&Piece::y, DNNL_ARG_WEIGHTS));
    });
    if (!piece.y) return std::nullopt;
  }
  if (job.wants_dx()) {
    piece.dx = OneDnnPrimitive::Make(job.threads, [&](const auto& engine, const auto& attributes) {
      return dnnl::convolution_backward_data::primitive_desc(
          engine, kDirect, x, filter(&Piece::dx, DNNL_ARG_WEIGHTS), y, strides, gaps, begins, ends,
          forward(engine, attributes, any_filter), attributes, true);
    });
    if (!piece.dx) return std::nullopt;
  }
  if (job.wants_dfilter()) {
    piece.dfilter =
        OneDnnPrimitive::Make(job.threads, [&](const auto& engine, const auto& attributes) {
          return dnnl::convolution_backward_weights::primitive_desc(
              engine, kDirect, x, filter(&Piece::dfilter, DNNL_ARG_DIFF_WEIGHTS), y, strides, gaps,
              begins, ends, forward(engine, attributes, any_filter), attributes, true);
        });
    if (!piece.dfilter) return std::nullopt;
  }
  return piece;
}

}  // namespace

std::vector<Piece> MakePieces(const ConvJob& job) {
  if (!IsTrusted(job)) return {};
  const int64_t images = ImagesPerPiece(job);
  std::vector<Piece> pieces;
  for (const int64_t count : {images, job.geometry.window.batch % images}) {
    if (count == 0) break;
    std::optional<Piece> piece = MakePiece(job, count, pieces.empty() ? nullptr : pieces.data());
    if (!piece) return {};
    pieces.push_back(*std::move(piece));
  }
  return pieces;
}

Layout PlainFilterLayout(const ConvJob& job) { return RowMajor(FilterDims(job), job.dtype); }

}  // namespace opwire::cpu
