#include "kernels/cpu/copy.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/transpose.h"

namespace opwire::cpu {
namespace {

struct Stride {
  int64_t count = 1;
  int64_t from = 0;
  int64_t to = 0;
};

// A box, as a matrix of `rows` by `run` at each step of the loops. Matrices are cut into tiles,
// which threads share.
class BoxCopy {
 public:
  BoxCopy(const Copy::Piece& piece, const Shape& source, const Shape& target) {
    const Shape from = StridesOf(source);
    const Shape to = StridesOf(target);
    for (size_t axis = 0; axis < piece.size(); ++axis) {
      const Copy::Range& range = piece[axis];
      from_ += range.source_start * from[range.source_axis];
      to_ += range.target_start * to[axis];
      if (range.count == 1) continue;
      elements_ *= range.count;
      Stride step{range.count, range.source_step * from[range.source_axis],
                  range.target_step * to[axis]};
      if (!loops_.empty() && loops_.back().from == step.from * step.count &&
          loops_.back().to == step.to * step.count) {
        step.count *= loops_.back().count;
        loops_.pop_back();
      }
      loops_.push_back(step);
    }

    if (!loops_.empty()) run_ = Take(loops_.end() - 1);
    const auto dense = std::ranges::find(loops_, 1, &Stride::from);
    transposes_ = run_.to == 1 && run_.from != 1 && dense != loops_.end();
    if (!loops_.empty()) rows_ = Take(transposes_ ? dense : loops_.end() - 1);
    constexpr int64_t kTileElements = 16384;
    constexpr int64_t kSquareSide = 128;
    tile_run_ = std::min(run_.count,
                         kTileElements / (transposes_ ? std::min(rows_.count, kSquareSide) : 1));
    tile_rows_ = std::min(rows_.count, kTileElements / tile_run_);
  }

  int64_t elements() const { return elements_; }

  // Does share number `part` of `parts`.
  template <typename T>
  void Run(const T* source, T* target, int64_t part, int64_t parts) const {
    const int64_t across = CeilDiv(run_.count, tile_run_);
    const int64_t down = CeilDiv(rows_.count, tile_rows_);
    const int64_t tiles = elements_ / (run_.count * rows_.count) * across * down;
    for (int64_t tile = tiles * part / parts; tile < tiles * (part + 1) / parts; ++tile) {
      if (IsCancelled()) return;
      const int64_t start = tile % across * tile_run_;
      const int64_t row = tile / across % down * tile_rows_;
      const T* from = source + from_ + start * run_.from + row * rows_.from;
      T* to = target + to_ + start * run_.to + row * rows_.to;
      int64_t rest = tile / (across * down);
      for (auto loop = loops_.rbegin(); loop != loops_.rend(); rest /= loop++->count) {
        from += rest % loop->count * loop->from;
        to += rest % loop->count * loop->to;
      }
      CopyTile(from, to, std::min(tile_rows_, rows_.count - row),
               std::min(tile_run_, run_.count - start));
    }
  }

 private:
  using Strides = absl::InlinedVector<Stride, 3>;

  Stride Take(Strides::iterator loop) {
    const Stride step = *loop;
    loops_.erase(loop);
    return step;
  }

  template <typename T>
  void CopyTile(const T* from, T* to, int64_t rows, int64_t count) const {
    // NOLINTNEXTLINE(readability-suspicious-call-argument): rows of the target are columns here.
    if (transposes_) return Transpose(from, run_.from, to, rows_.to, count, rows, sizeof(T));
    const Stride run = run_;
    for (int64_t row = 0; row < rows; ++row) {
      const T* in = from + row * rows_.from;
      T* out = to + row * rows_.to;
      if (run.from == 1 && run.to == 1 && count > 4) {
        std::memcpy(out, in, count * sizeof(T));
      } else {
        for (int64_t i = 0; i < count; ++i) out[i * run.to] = in[i * run.from];
      }
    }
  }

  int64_t from_ = 0;
  int64_t to_ = 0;
  int64_t elements_ = 1;
  Strides loops_;
  Stride rows_;
  Stride run_;
  bool transposes_;
  int64_t tile_rows_;
  int64_t tile_run_;
};

}  // namespace

bool BindCopy(Binder& binder, const Node& node) {
  const auto* copy = node.As<Copy>();
  if (copy == nullptr) return false;
  const TensorDesc target = binder.desc(node.outputs[0]);
  std::vector<BoxCopy> boxes;
  int64_t uncovered = target.elements();
  for (size_t i = 0; i < copy->pieces.size(); ++i) {
    uncovered -=
        boxes.emplace_back(copy->pieces[i], binder.desc(node.inputs[i]).shape, target.shape)
            .elements();
  }

  // A slice reads only a part of its source.
  const int threads = binder.ThreadsFor(Cost{.bytes = 2.0 * static_cast<double>(target.bytes())});
  auto run = [boxes = std::move(boxes), threads, size = SizeOf(target.dtype),
              zeros = uncovered > 0 ? target.bytes() : 0](const KernelArgs& args) {
    ParallelForChunks(threads, static_cast<int64_t>(zeros), kChunkElements,
                      [&](int64_t begin, int64_t end, int) {
                        std::memset(static_cast<char*>(args.outputs[0]) + begin, 0, end - begin);
                      });
    ParallelFor(threads, threads, [&](int64_t, int64_t, int part) {
      WithElementOfSize(size, [&]<typename T>(T) {
        // Rotating the shares spreads boxes of one tile over the threads.
        for (size_t i = 0; i < boxes.size(); ++i) {
          boxes[i].Run(static_cast<const T*>(args.inputs[i]), static_cast<T*>(args.outputs[0]),
                       static_cast<int64_t>((part + i) % threads), threads);
        }
      });
    });
  };
  binder.AddStep({.name = "cpu:copy", .run = std::move(run)}, node);
  return true;
}

}  // namespace opwire::cpu
