#include "kernels/cpu/attention.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "kernels/cpu/conv/product.h"
#include "kernels/cpu/random.h"
#include "kernels/cpu/transpose.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kStep = kLanes<float>;
constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Row-major, with rows that are whole vectors.
struct Matrix {
  float* data = nullptr;
  int64_t pitch = 0;

  float* GetRow(int64_t row) const { return data + row * pitch; }
};

struct ProductShape {
  int64_t rows;
  int64_t terms;
  int64_t columns;
  bool transposes_a = false;
  bool adds_to_c = false;
};

void MultiplyMatrices(const Matrix& a, const Matrix& b, const Matrix& c,
                      const ProductShape& shape) {
  constexpr int64_t kTableSize = 144;
  constexpr int64_t kBytes = sizeof(float);
  static const auto kMultiply = ProductRoutinesFor(DType::kF32).multiply;
  OffsetPair rows[kTableSize];
  OffsetPair terms[kTableSize];
  const int64_t row_stride = kBytes * (shape.transposes_a ? 1 : a.pitch);
  const int64_t term_stride = kBytes * (shape.transposes_a ? a.pitch : 1);
  for (int64_t row = 0; row < shape.rows; row += kTableSize) {
    const int64_t row_count = std::min(kTableSize, shape.rows - row);
    for (int64_t i = 0; i < row_count; ++i) {
      rows[i] = {(row + i) * row_stride, (row + i) * c.pitch * kBytes};
    }
    for (int64_t term = 0; term < shape.terms; term += kTableSize) {
      if (row + term > 0 && IsCancelled()) return;
      const int64_t term_count = std::min(kTableSize, shape.terms - term);
      for (int64_t i = 0; i < term_count; ++i) {
        terms[i] = {(term + i) * term_stride, (term + i) * b.pitch * kBytes};
      }
      kMultiply({.rows = absl::MakeConstSpan(rows, row_count),
                 .terms = absl::MakeConstSpan(terms, term_count),
                 .columns = CeilDiv(shape.columns, kStep),
                 .a = reinterpret_cast<const std::byte*>(a.data),
                 .b = reinterpret_cast<const std::byte*>(b.data),
                 .b_step = kStep * kBytes,
                 .c = reinterpret_cast<std::byte*>(c.data),
                 .c_step = kStep * kBytes,
                 .adds_to_c = shape.adds_to_c || term > 0});
    }
  }
}

// Sets each vector of `row` to what `function` gives for its offset.
template <typename Function>
HWY_INLINE void AssignVectors(float* row, int64_t count, const Function& function) {
  for (int64_t i = 0; i < count; i += kStep) StoreNarrow(function(i), row + i);
}

// A row that is wholly masked becomes zeros.
void ApplySoftmax(float* row, int64_t count) {
  const Tag<float> d;
  Vector<float> largest = hn::Set(d, kMasked);
  for (int64_t i = 0; i < count; i += kStep) {
    const Vector<float> scores = LoadWide(row + i);
    largest = hn::IfThenElse(hn::Gt(scores, largest), scores, largest);
  }
  const float maximum = hn::ReduceMax(d, largest);
  const Vector<float> shift = hn::Set(d, maximum == kMasked ? 0 : maximum);
  Vector<float> sum = hn::Zero(d);
  AssignVectors(row, count, [&](int64_t i) HWY_ATTR {
    const Vector<float> weights = math::BoundedExp(hn::Sub(LoadWide(row + i), shift));
    sum = hn::Add(sum, weights);
    return weights;
  });
  const float total = hn::ReduceSum(d, sum);
  const Vector<float> factor = hn::Set(d, total == 0 ? 0 : 1 / total);
  AssignVectors(row, count, [&](int64_t i) HWY_ATTR { return hn::Mul(LoadWide(row + i), factor); });
}

// A head is one key head of one batch item, whose rows are those of all the query heads that share
// it. A block of rows holds its weights for every key, so that they stay in cache between products.
class AttentionKernel {
 public:
  AttentionKernel(const Graph& graph, const Node& node, int threads)
      : is_backward_(node.As<AttentionGrad>() != nullptr),
        options_(is_backward_ ? node.As<AttentionGrad>()->options : node.As<Attention>()->options),
        query_(graph.values[node.inputs[0]]),
        depth_(query_.shape[3]) {
    const Shape& value = graph.values[node.inputs[2]].shape;
    head_count_ = value[0] * value[1];
    key_count_ = value[2];
    value_depth_ = value[3];
    row_count_ = query_.shape[1] / value[1] * query_.shape[2];
    block_count_ = CeilDiv(row_count_, kMaxBlockRows);
    block_rows_ = CeilDiv(row_count_, block_count_);
    block_count_ = CeilDiv(row_count_, block_rows_);
    // The blocks of a head all add to the gradients of its keys.
    task_count_ = is_backward_ ? head_count_ : head_count_ * block_count_;
    threads_ = static_cast<int>(std::min<int64_t>(threads, task_count_));
    if (options_.has_mask) mask_ = graph.values[node.inputs[3]];
    Buffers buffers;
    scratch_floats_ = LayOut(nullptr, buffers);
  }

  size_t scratch_bytes() const { return threads_ * scratch_floats_ * sizeof(float); }

  void operator()(const KernelArgs& args) const {
    ParallelFor(threads_, task_count_, [&](int64_t begin, int64_t end, int part) {
      Buffers buffers;
      LayOut(reinterpret_cast<float*>(args.scratch) + part * scratch_floats_, buffers);
      for (int64_t task = begin; task < end && !IsCancelled(); ++task) {
        if (is_backward_) {
          RunBackward(args, buffers, task);
          continue;
        }
        const int64_t head = task / block_count_;
        if (task == begin || task % block_count_ == 0) LoadHead(args, buffers, head);
        RunForward(args, buffers, GetBlock(head, task % block_count_));
      }
    });
  }

 private:
  static constexpr int64_t kMaxBlockRows = 72;

  struct Buffers {
    Matrix keys, transposed_keys, values, queries, outputs, weights, row;
    Matrix transposed_values, key_grads, value_grads, weight_grads;  // only backward
  };

  struct Block {
    int64_t first_row;  // among the rows of all heads
    int64_t row_count;
    int64_t key_count;  // that any of its rows may see
  };

  // Returns the floats that it takes.
  int64_t LayOut(float* scratch, Buffers& buffers) const {
    int64_t size = 0;
    const auto take = [&](Matrix& matrix, int64_t rows, int64_t columns) {
      // Rows a multiple of 1 KiB apart would compete for a few cache sets.
      const int64_t pitch = RoundUp(columns, kStep) + (RoundUp(columns, kStep) % 256 == 0 ? 16 : 0);
      matrix = {scratch == nullptr ? nullptr : scratch + size, pitch};
      size += RoundUp(rows * pitch + kStep, kCacheLine);
    };
    take(buffers.keys, key_count_, depth_);
    take(buffers.transposed_keys, depth_, key_count_);
    take(buffers.values, key_count_, value_depth_);
    take(buffers.queries, block_rows_, depth_);
    take(buffers.outputs, block_rows_, value_depth_);
    take(buffers.weights, block_rows_, key_count_);
    take(buffers.row, 1, key_count_);
    if (!is_backward_) return size;
    take(buffers.transposed_values, value_depth_, key_count_);
    take(buffers.key_grads, key_count_, depth_);
    take(buffers.value_grads, key_count_, value_depth_);
    take(buffers.weight_grads, block_rows_, key_count_);
    return size;
  }

  Block GetBlock(int64_t head, int64_t index) const {
    const int64_t first = index * block_rows_;
    const int64_t count = std::min(block_rows_, row_count_ - first);
    const int64_t visible_count = std::min(first % query_.shape[2] + count, query_.shape[2]);
    return {head * row_count_ + first, count,
            options_.is_causal ? std::min(key_count_, visible_count) : key_count_};
  }

  // The padding is zeros, since stale subnormals there would slow the products.
  void ReadRows(const void* tensor, int64_t first_row, int64_t row_count, int64_t length,
                const Matrix& to) const {
    for (int64_t row = 0; row < row_count; ++row) {
      Source{tensor, query_.dtype}.Read((first_row + row) * length, length, to.GetRow(row));
      std::fill(to.GetRow(row) + length, to.GetRow(row + 1), 0);
    }
  }

  void WriteRows(const Matrix& from, int64_t first_row, int64_t row_count, int64_t length,
                 void* tensor) const {
    for (int64_t row = 0; row < row_count; ++row) {
      Sink{tensor, query_.dtype}.Write(from.GetRow(row), (first_row + row) * length, length);
    }
  }

  void TransposeRows(const Matrix& from, int64_t length, const Matrix& to) const {
    Transpose(from.data, from.pitch, to.data, to.pitch, key_count_, length, sizeof(float));
    for (int64_t i = 0; i < length; ++i) std::fill(to.GetRow(i) + key_count_, to.GetRow(i + 1), 0);
  }

  void LoadHead(const KernelArgs& args, const Buffers& buffers, int64_t head) const {
    ReadRows(args.inputs[1], head * key_count_, key_count_, depth_, buffers.keys);
    ReadRows(args.inputs[2], head * key_count_, key_count_, value_depth_, buffers.values);
    TransposeRows(buffers.keys, depth_, buffers.transposed_keys);
  }

  void ApplyMask(const void* mask, int64_t row, int64_t count, float* scores, float* buffer) const {
    int64_t offset = 0;
    int64_t stride = key_count_;
    for (int axis = 2; axis >= 0; --axis) {
      if (mask_.shape[axis] > 1) offset += row % query_.shape[axis] * stride;
      row /= query_.shape[axis];
      stride *= mask_.shape[axis];
    }
    Source{mask, mask_.dtype}.Read(offset, count, buffer);
    std::fill(buffer + count, buffer + RoundUp(count, kStep), 0);
    const Tag<float> d;
    AssignVectors(scores, count, [&](int64_t i) HWY_ATTR {
      return mask_.dtype != DType::kBool
                 ? hn::Add(LoadWide(scores + i), LoadWide(buffer + i))
                 : hn::IfThenElse(hn::Eq(LoadWide(buffer + i), hn::Zero(d)), hn::Set(d, kMasked),
                                  LoadWide(scores + i));
    });
  }

  void ComputeWeights(const KernelArgs& args, const Buffers& buffers, const Block& block) const {
    ReadRows(args.inputs[0], block.first_row, block.row_count, depth_, buffers.queries);
    MultiplyMatrices(buffers.queries, buffers.transposed_keys, buffers.weights,
                     {block.row_count, depth_, block.key_count});
    const Vector<float> scale = hn::Set(Tag<float>(), static_cast<float>(options_.scale));
    for (int64_t i = 0; i < block.row_count && !IsCancelled(); ++i) {
      const int64_t row = block.first_row + i;
      float* scores = buffers.weights.GetRow(i);
      const int64_t count =
          options_.is_causal ? std::min(block.key_count, row % query_.shape[2] + 1) : key_count_;
      AssignVectors(scores, count,
                    [&](int64_t j) HWY_ATTR { return hn::Mul(LoadWide(scores + j), scale); });
      if (options_.has_mask) ApplyMask(args.inputs[3], row, count, scores, buffers.row.data);
      std::fill(scores + count, scores + RoundUp(count, kStep), kMasked);
      ApplySoftmax(scores, count);
      std::fill(scores + count, scores + RoundUp(block.key_count, kStep), 0);
    }
  }

  // Fills `factors` with what dropout multiplies a row's weights by.
  void DrawDropout(const KernelArgs& args, int64_t row, int64_t count, float* factors) const {
    const void* state = args.inputs[options_.has_mask ? 4 : 3];
    FillUniform(*static_cast<const portable::RandomState*>(state), row * key_count_,
                RoundUp(count, kStep), factors);
    const Tag<float> d;
    const double probability = options_.dropout_probability;
    const Vector<float> threshold = hn::Set(d, static_cast<float>(probability));
    const Vector<float> gain = hn::Set(d, static_cast<float>(1 / (1 - probability)));
    AssignVectors(factors, count, [&](int64_t i) HWY_ATTR {
      return hn::IfThenElseZero(hn::Ge(LoadWide(factors + i), threshold), gain);
    });
  }

  static void MultiplyRow(float* row, const float* factors, int64_t count) {
    AssignVectors(row, count, [&](int64_t i) HWY_ATTR {
      return hn::Mul(LoadWide(row + i), LoadWide(factors + i));
    });
  }

  void RunForward(const KernelArgs& args, const Buffers& buffers, const Block& block) const {
    ComputeWeights(args, buffers, block);
    for (int64_t i = 0; i < block.row_count && options_.dropout_probability > 0; ++i) {
      DrawDropout(args, block.first_row + i, block.key_count, buffers.row.data);
      MultiplyRow(buffers.weights.GetRow(i), buffers.row.data, block.key_count);
    }
    MultiplyMatrices(buffers.weights, buffers.values, buffers.outputs,
                     {block.row_count, block.key_count, value_depth_});
    WriteRows(buffers.outputs, block.first_row, block.row_count, value_depth_, args.outputs[0]);
  }

  // Turns weight_grads into the gradients of the unscaled scores, and applies dropout to weights.
  void DifferentiateSoftmax(const KernelArgs& args, const Buffers& buffers,
                            const Block& block) const {
    const Tag<float> d;
    const Vector<float> scale = hn::Set(d, static_cast<float>(options_.scale));
    const bool has_dropout = options_.dropout_probability > 0;
    const int64_t count = block.key_count;
    for (int64_t i = 0; i < block.row_count && !IsCancelled(); ++i) {
      float* weights = buffers.weights.GetRow(i);
      float* grads = buffers.weight_grads.GetRow(i);
      if (has_dropout) {
        DrawDropout(args, block.first_row + i, count, buffers.row.data);
        MultiplyRow(grads, buffers.row.data, count);
      }
      Vector<float> sum = hn::Zero(d);
      for (int64_t j = 0; j < count; j += kStep) {
        sum = hn::MulAdd(LoadWide(weights + j, count - j), LoadWide(grads + j, count - j), sum);
      }
      const Vector<float> mean = hn::SumOfLanes(d, sum);
      AssignVectors(grads, count, [&](int64_t j) HWY_ATTR {
        return hn::Mul(hn::Mul(LoadWide(weights + j), scale), hn::Sub(LoadWide(grads + j), mean));
      });
      if (has_dropout) MultiplyRow(weights, buffers.row.data, count);
    }
  }

  void RunBackward(const KernelArgs& args, const Buffers& buffers, int64_t head) const {
    LoadHead(args, buffers, head);
    TransposeRows(buffers.values, value_depth_, buffers.transposed_values);
    for (const Matrix& sums : {buffers.key_grads, buffers.value_grads}) {
      std::fill(sums.data, sums.GetRow(key_count_), 0);
    }
    for (int64_t index = 0; index < block_count_ && !IsCancelled(); ++index) {
      const Block block = GetBlock(head, index);
      const auto [first_row, rows, keys] = block;
      ComputeWeights(args, buffers, block);
      ReadRows(args.inputs.back(), first_row, rows, value_depth_, buffers.outputs);
      MultiplyMatrices(buffers.outputs, buffers.transposed_values, buffers.weight_grads,
                       {rows, value_depth_, keys});
      DifferentiateSoftmax(args, buffers, block);
      MultiplyMatrices(buffers.weights, buffers.outputs, buffers.value_grads,
                       {keys, rows, value_depth_, /*transposes_a=*/true, /*adds_to_c=*/true});
      MultiplyMatrices(buffers.weight_grads, buffers.queries, buffers.key_grads,
                       {keys, rows, depth_, /*transposes_a=*/true, /*adds_to_c=*/true});
      MultiplyMatrices(buffers.weight_grads, buffers.keys, buffers.queries, {rows, keys, depth_});
      WriteRows(buffers.queries, first_row, rows, depth_, args.outputs[0]);
    }
    WriteRows(buffers.key_grads, head * key_count_, key_count_, depth_, args.outputs[1]);
    WriteRows(buffers.value_grads, head * key_count_, key_count_, value_depth_, args.outputs[2]);
  }

  bool is_backward_;
  AttentionOptions options_;
  TensorDesc query_;
  TensorDesc mask_;
  int64_t depth_;
  int64_t value_depth_;
  int64_t head_count_;
  int64_t key_count_;
  int64_t row_count_;  // of a head
  int64_t block_rows_;
  int64_t block_count_;  // of a head
  int64_t task_count_;
  int64_t scratch_floats_;  // of a thread
  int threads_;
};

Kernel MakeAttentionKernel(const Graph& graph, const Node& node, int threads) {
  return KernelOf(node.As<Attention>() != nullptr ? "attention" : "attention_grad",
                  AttentionKernel(graph, node, threads));
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(MakeAttentionKernel);

bool HasAttentionKernel(const Graph& graph, const Node& node) {
  // Packing a head cannot be cancelled, and a row's sums are taken in one level.
  constexpr int64_t kMaxHeadElements = 1 << 23;
  constexpr int64_t kMaxKeyCount = 1 << 17;
  if (node.As<Attention>() == nullptr &&
      (node.As<AttentionGrad>() == nullptr || node.outputs.size() > 3)) {
    return false;
  }
  const TensorDesc& key = graph.values[node.inputs[1]];
  const int64_t depth = std::max(key.shape[3], graph.values[node.inputs[2]].shape[3]);
  return key.dtype != DType::kF64 && key.shape[2] <= kMaxKeyCount &&
         depth <= kMaxHeadElements / std::max<int64_t>(key.shape[2], 128);
}

bool BindAttention(Binder& binder, const Node& node) {
  if (!HasAttentionKernel(binder.graph(), node)) return false;
  binder.AddStep(
      HWY_DYNAMIC_DISPATCH(MakeAttentionKernel)(binder.graph(), node, binder.ThreadsFor(node)),
      node);
  return true;
}

}  // namespace opwire::cpu
#endif
