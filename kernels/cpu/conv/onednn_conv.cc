#include "kernels/cpu/conv/onednn_conv.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/core/memory.h"
#include "kernels/cpu/conv/moderate_bf16.h"
#include "kernels/cpu/conv/onednn_piece.h"
#include "kernels/cpu/conv/product.h"
#include "kernels/cpu/conv/tiled_conv.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/transpose.h"

namespace opwire::cpu {
namespace {

using Layout = dnnl::memory::desc;

void RunReorder(const OneDnnPrimitive& reorder, const void* from, void* to, std::byte* scratch) {
  reorder.Run({{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}, scratch);
}

class OneDnnConv {
 public:
  OneDnnConv(const ConvJob& job, std::vector<Piece> pieces)
      : job_(job), pieces_(std::move(pieces)) {
    const Piece& first = pieces_[0];
    for (const Piece& piece : pieces_) {
      for (const MaybePrimitive* primitive : {&piece.y, &piece.dx, &piece.dfilter}) {
        if (*primitive) scratch_bytes_ = std::max(scratch_bytes_, (*primitive)->scratch_bytes());
      }
    }
    if (first.dfilter) {
      const Layout layout = first.dfilter->LayoutOf(DNNL_ARG_DIFF_WEIGHTS);
      dfilter_out_ = OneDnnPrimitive::Reorder(job.threads, layout, PlainFilterLayout(job));
      scratch_bytes_ = std::max(scratch_bytes_, dfilter_out_->scratch_bytes());
      dfilter_bytes_ = AlignUp(layout.get_size());
      total_offset_ = Take(dfilter_bytes_);
      if (first.images < job.geometry.window.batch) addend_offset_ = Take(dfilter_bytes_);
    }
    if (!job.geometry.window.channel_last) {
      x_offset_ = Take(first.images * job.image_inputs() * SizeOf(job.dtype));
      y_offset_ = Take(first.images * job.image_outputs() * SizeOf(job.dtype));
    }
  }

  const Piece& first_piece() const { return pieces_[0]; }
  size_t scratch_bytes() const { return scratch_bytes_; }

  bool CanTake(const ConvTensors& tensors) const {
    const auto is_moderate = [&](const void* data, int64_t elements) {
      return data == nullptr || IsModerateBF16(data, elements, job_.threads);
    };
    const int64_t batch = job_.geometry.window.batch;
    return is_moderate(tensors.filter, job_.filter_elements()) &&
           is_moderate(tensors.bias, job_.geometry.out_channels) &&
           is_moderate(tensors.dy, batch * job_.image_outputs()) &&
           is_moderate(tensors.x, batch * job_.image_inputs());
  }

  void Run(const ConvTensors& tensors) const {
    const int64_t batch = job_.geometry.window.batch;
    const int64_t step = pieces_[0].images;
    for (int64_t image = 0; image < batch && !IsCancelled(); image += step) {
      RunPiece(image + step <= batch ? pieces_[0] : pieces_[1], image, tensors);
    }
    if (dfilter_out_) {
      RunReorder(*dfilter_out_, tensors.scratch + total_offset_, tensors.dfilter, tensors.scratch);
    }
  }

 private:
  // x and dx, or y and dy.
  struct Side {
    int64_t channels;
    int64_t pixels;
    void* converted;
  };

  size_t Take(size_t bytes) {
    return std::exchange(scratch_bytes_, scratch_bytes_ + AlignUp(bytes));
  }

  // Between channel-first and channel-last. Threads share the pixels, as they do in oneDNN.
  void Convert(const void* from, void* to, int64_t images, const Side& side, bool to_last) const {
    const size_t bytes = SizeOf(job_.dtype);
    ParallelFor(job_.threads, images * side.pixels, [&](int64_t begin, int64_t end, int) {
      while (begin < end) {
        const int64_t pixel = begin % side.pixels;
        const int64_t count = std::min(end - begin, side.pixels - pixel);
        const int64_t first = (begin - pixel) * side.channels + pixel;
        const int64_t last = begin * side.channels;
        const auto* source = static_cast<const std::byte*>(from) + (to_last ? first : last) * bytes;
        auto* target = static_cast<std::byte*>(to) + (to_last ? last : first) * bytes;
        to_last
            ? Transpose(source, side.pixels, target, side.channels, side.channels, count, bytes)
            : Transpose(source, side.channels, target, side.pixels, count, side.channels, bytes);
        begin += count;
      }
    });
  }

  void RunPiece(const Piece& piece, int64_t image, const ConvTensors& tensors) const {
    std::byte* scratch = tensors.scratch;
    const Window& window = job_.geometry.window;
    const Side in{window.channels, window.InPlane(), scratch + x_offset_};
    const Side out{job_.geometry.out_channels, window.OutPlane(), scratch + y_offset_};
    const auto start = [&](const Side& side) {
      return image * side.channels * side.pixels * SizeOf(job_.dtype);
    };
    const auto read = [&](const void* tensor, const Side& side) -> const void* {
      if (tensor == nullptr) return nullptr;
      const void* source = static_cast<const std::byte*>(tensor) + start(side);
      if (window.channel_last) return source;
      Convert(source, side.converted, piece.images, side, true);
      return side.converted;
    };
    const auto write = [&](void* tensor, const Side& side, const auto& compute) {
      void* target = static_cast<std::byte*>(tensor) + start(side);
      compute(window.channel_last ? target : side.converted);
      if (!window.channel_last) Convert(side.converted, target, piece.images, side, false);
    };

    const void* x = read(tensors.x, in);
    if (piece.y) {
      write(tensors.y, out, [&](void* y) {
        piece.y->Run({{DNNL_ARG_SRC, x},
                      {DNNL_ARG_WEIGHTS, tensors.filter_for_y},
                      {DNNL_ARG_BIAS, tensors.bias},
                      {DNNL_ARG_DST, y}},
                     scratch);
      });
      if (job_.epilogue.run) {
        const int64_t y_start = image * job_.image_outputs();
        ParallelFor(job_.threads, piece.images * job_.image_outputs(),
                    [&](int64_t begin, int64_t end, int) {
                      job_.epilogue.run(tensors.epilogue_inputs, tensors.y, y_start + begin,
                                        y_start + end);
                    });
      }
    }
    const void* dy = read(tensors.dy, out);
    if (piece.dfilter) {
      std::byte* sum = scratch + (image == 0 ? total_offset_ : addend_offset_);
      piece.dfilter->Run({{DNNL_ARG_SRC, x}, {DNNL_ARG_DIFF_DST, dy}, {DNNL_ARG_DIFF_WEIGHTS, sum}},
                         scratch);
      if (image > 0) AddToTotal(scratch);
    }
    if (piece.dx) {
      write(tensors.dx, in, [&](void* dx) {
        piece.dx->Run({{DNNL_ARG_DIFF_DST, dy},
                       {DNNL_ARG_WEIGHTS, tensors.filter_for_dx},
                       {DNNL_ARG_DIFF_SRC, dx}},
                      scratch);
      });
    }
  }

  void AddToTotal(std::byte* scratch) const {
    constexpr int64_t kBlock = kMemoryAlignment;
    ParallelFor(job_.threads, dfilter_bytes_ / kBlock, [&](int64_t begin, int64_t end, int) {
      product_.add(scratch + addend_offset_ + begin * kBlock,
                   scratch + total_offset_ + begin * kBlock, (end - begin) * kBlock);
    });
  }

  ConvJob job_;
  std::vector<Piece> pieces_;
  MaybePrimitive dfilter_out_;
  ProductRoutines product_ = ProductRoutinesFor(DType::kF32);
  size_t dfilter_bytes_ = 0;
  // The primitives' own scratch comes first.
  size_t total_offset_ = 0, addend_offset_ = 0, x_offset_ = 0, y_offset_ = 0;
  size_t scratch_bytes_ = 0;
};

ValueId AddFilterReorder(Binder& binder, const ConvJob& job, const OneDnnPrimitive& reader) {
  Layout layout = reader.LayoutOf(DNNL_ARG_WEIGHTS);
  const auto reorder = OneDnnPrimitive::Reorder(job.threads, PlainFilterLayout(job), layout);
  const auto list = [](const dnnl::memory::dims& dims) { return absl::StrJoin(dims, ",") + ";"; };
  return AddFilterStep(binder, job,
                       {"onednn:reorder_filter", reorder.scratch_bytes(),
                        [reorder](const KernelArgs& args) {
                          RunReorder(reorder, args.inputs[0], args.outputs[0], args.scratch);
                        }},
                       layout.get_size(),
                       absl::StrCat(list(layout.get_dims()), list(layout.get_padded_dims()),
                                    list(layout.get_strides()), list(layout.get_inner_blks()),
                                    list(layout.get_inner_idxs())));
}

}  // namespace

bool AddOneDnnConv(Binder& binder, const TilePlan& direct) {
  const ConvJob& job = direct.job;
  std::vector<Piece> pieces = MakePieces(job);
  if (pieces.empty()) return false;
  const auto conv = std::make_shared<const OneDnnConv>(job, std::move(pieces));
  const Piece& piece = conv->first_piece();
  std::vector<std::string> names;
  for (const MaybePrimitive* primitive : {&piece.y, &piece.dx, &piece.dfilter}) {
    if (*primitive) names.push_back((*primitive)->name());
  }
  ConvKernel kernel{absl::StrCat("onednn:", job.Name(), ":", absl::StrJoin(names, "+")),
                    conv->scratch_bytes()};
  if (piece.y) kernel.filter_for_y = AddFilterReorder(binder, job, *piece.y);
  if (piece.dx) kernel.filter_for_dx = AddFilterReorder(binder, job, *piece.dx);
  if (job.dtype == DType::kF32) {
    kernel.run = [conv](const ConvTensors& tensors) { conv->Run(tensors); };
  } else {
    const auto attempt = [conv](const ConvTensors& tensors) {
      if (!conv->CanTake(tensors)) return false;
      conv->Run(tensors);
      return true;
    };
    SetRunWithFallback(kernel, attempt, direct);
  }
  AddConvStep(binder, job, std::move(kernel));
  return true;
}

}  // namespace opwire::cpu
