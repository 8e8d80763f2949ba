#include "kernels/cpu/conv/tiled_matmul.h"

#include <algorithm>
#include <array>

#include "kernels/core/memory.h"
#include "kernels/cpu/conv/packing.h"
#include "kernels/cpu/conv/product.h"
#include "kernels/cpu/kernel_name.h"
#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

// A block of each matrix, packed, stays in a second-level cache.
constexpr int64_t kMaxRows = 192;
constexpr int64_t kMaxDepth = 160;
constexpr int64_t kMaxRowBytes = 1024;

Shape BroadcastSteps(const Shape& shape) {
  Shape steps = StridesOf(shape);
  steps.resize(shape.size() - 2);
  for (size_t i = 0; i < steps.size(); ++i) steps[i] *= shape[i] == 1 ? 0 : 1;
  return steps;
}

class TiledProduct {
 public:
  explicit TiledProduct(const MatMulJob& job)
      : job_(job),
        packing_(PackingRoutinesFor(job.dtype)),
        product_(ProductRoutinesFor(job.dtype)) {
    const int64_t matrices = ElementCount(job.batch);
    int64_t row_parts = CeilDiv(job.m, kMaxRows);
    int64_t column_parts = CeilDiv(job.n * packing_.real_bytes(), kMaxRowBytes);
    const auto tasks = [&] { return matrices * row_parts * column_parts; };
    while (tasks() < 8 * job.threads && tasks() % job.threads != 0) {
      ++(job.m / row_parts > job.n / column_parts ? row_parts : column_parts);
    }
    rows_ = CeilDiv(job.m, row_parts);
    columns_ = RoundUp(CeilDiv(job.n, column_parts), packing_.lanes);
    depth_ = CeilDiv(job.k, CeilDiv(job.k, kMaxDepth));
    tasks_ = matrices * CeilDiv(job.m, rows_) * CeilDiv(job.n, columns_);

    // a is packed along whichever axis is dense in memory, which needs no transposition.
    const bool transposed = job.matmul.transpose_a;
    a_ = Place(transposed ? depth_ : rows_, transposed ? rows_ : depth_);
    b_ = Place(depth_, columns_);
    c_ = Place(rows_, columns_);
    bias_ = Place(1, columns_);
    for (int64_t i = 0; i < rows_; ++i) {
      row_table_[i] = {transposed ? Lane(a_, i) : Pixel(i), Pixel(i)};
    }
    for (int64_t i = 0; i < depth_; ++i) {
      term_table_[i] = {transposed ? Pixel(i) : Lane(a_, i), Pixel(i)};
    }
  }

  std::string name() const { return KernelName("matmul"); }
  size_t scratch_bytes() const { return std::min<int64_t>(job_.threads, tasks_) * worker_bytes_; }

  void operator()(const KernelArgs& args) const {
    ParallelFor(job_.threads, tasks_, [&](int64_t begin, int64_t end, int part) {
      for (int64_t task = begin; task < end && !IsCancelled(); ++task) {
        RunTask(args, task, args.scratch + part * worker_bytes_);
      }
    });
  }

 private:
  struct Block {
    size_t offset = 0;
    int64_t block_step = 0;
  };

  // One axis of a part of a matrix, in elements.
  struct Range {
    int64_t first;
    int64_t count;
    int64_t step;
  };

  Block Place(int64_t pixels, int64_t channels) {
    const Block block{worker_bytes_, Pixel(pixels | 1)};
    worker_bytes_ += AlignUp(CeilDiv(channels, packing_.lanes) * block.block_step);
    return block;
  }

  int64_t Pixel(int64_t i) const { return i * packing_.vector_bytes; }
  int64_t Lane(const Block& block, int64_t i) const {
    return i / packing_.lanes * block.block_step + i % packing_.lanes * packing_.real_bytes();
  }

  void RunTask(const KernelArgs& args, int64_t task, std::byte* scratch) const {
    const int64_t row_parts = CeilDiv(job_.m, rows_);
    const int64_t column_parts = CeilDiv(job_.n, columns_);
    const int64_t column = task % column_parts * columns_;
    const int64_t row = task / column_parts % row_parts * rows_;
    const int64_t matrix = task / column_parts / row_parts;
    const int64_t rows = std::min(rows_, job_.m - row);
    const int64_t columns = std::min(columns_, job_.n - column);
    int64_t a_start = 0;
    int64_t b_start = 0;
    for (int64_t i = std::ssize(job_.batch) - 1, rest = matrix; i >= 0; rest /= job_.batch[i--]) {
      a_start += rest % job_.batch[i] * job_.a_steps[i];
      b_start += rest % job_.batch[i] * job_.b_steps[i];
    }
    const auto run = [&](const void* tensor, int64_t start, Range pixels, Range channels,
                         const Block& block) {
      start += pixels.first * pixels.step + channels.first * channels.step;
      return PixelRun{.tensor = ToPack(tensor) + start * SizeOf(job_.dtype),
                      .pixel_step = pixels.step,
                      .channel_step = channels.step,
                      .items = channels.count,
                      .width = pixels.count,
                      .packed = scratch + block.offset,
                      .block_step = block.block_step};
    };

    if (job_.has_bias)
      packing_.pack(run(args.inputs[2], 0, {0, 1, 1}, {column, columns, 1}, bias_));
    for (int64_t term = 0; term < job_.k; term += depth_) {
      if (term > 0 && IsCancelled()) return;
      const int64_t terms = std::min(depth_, job_.k - term);
      packing_.pack(job_.matmul.transpose_a
                        ? run(args.inputs[0], a_start, {term, terms, job_.m}, {row, rows, 1}, a_)
                        : run(args.inputs[0], a_start, {row, rows, job_.k}, {term, terms, 1}, a_));
      const bool transposed = job_.matmul.transpose_b;
      packing_.pack(run(args.inputs[1], b_start, {term, terms, transposed ? 1 : job_.n},
                        {column, columns, transposed ? job_.k : 1}, b_));
      product_.multiply({.rows = absl::MakeConstSpan(row_table_.data(), rows),
                         .terms = absl::MakeConstSpan(term_table_.data(), terms),
                         .columns = CeilDiv(columns, packing_.lanes),
                         .a = scratch + a_.offset,
                         .b = scratch + b_.offset,
                         .b_step = b_.block_step,
                         .c = scratch + c_.offset,
                         .c_step = c_.block_step,
                         .bias = job_.has_bias && term == 0 ? scratch + bias_.offset : nullptr,
                         .adds_to_c = term > 0});
    }
    packing_.unpack(run(args.outputs[0], matrix * job_.m * job_.n, {row, rows, job_.n},
                        {column, columns, 1}, c_));
  }

  MatMulJob job_;
  PackingRoutines packing_;
  ProductRoutines product_;
  int64_t rows_, columns_, depth_;  // of a block
  int64_t tasks_;
  size_t worker_bytes_ = 0;
  Block a_, b_, c_, bias_;
  std::array<OffsetPair, kMaxRows> row_table_;
  std::array<OffsetPair, kMaxDepth> term_table_;
};

}  // namespace

MatMulJob::MatMulJob(const Graph& graph, const Node& node, int threads)
    : matmul(*node.As<MatMul>()),
      dtype(graph.values[node.outputs[0]].dtype),
      threads(threads),
      has_bias(node.inputs.size() > 2),
      batch(graph.values[node.outputs[0]].shape) {
  const Shape& a = graph.values[node.inputs[0]].shape;
  m = batch[batch.size() - 2];
  n = batch.back();
  k = a[a.size() - (matmul.transpose_a ? 2 : 1)];
  batch.resize(batch.size() - 2);
  a_steps = BroadcastSteps(a);
  b_steps = BroadcastSteps(graph.values[node.inputs[1]].shape);
}

Kernel TiledMatMul(const MatMulJob& job) {
  const TiledProduct product(job);
  return {product.name(), product.scratch_bytes(), product};
}

}  // namespace opwire::cpu
