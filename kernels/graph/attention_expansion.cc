#include "kernels/graph/attention_expansion.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

namespace opwire {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();
constexpr int kRowAxis = 2;

int64_t ChooseBlockRows(const Shape& query, int64_t key_count) {
  constexpr int64_t kBlockElements = 1 << 24;
  constexpr int64_t kMinBlockRows = 128;
  // Bounds the size of the plan.
  constexpr int64_t kMaxBlockCount = 128;
  return std::max({kBlockElements / (query[0] * query[1]) / key_count, kMinBlockRows,
                   (query[kRowAxis] - 1) / kMaxBlockCount + 1});
}

// Everything is computed in the working type, where 16-bit scores cannot overflow.
class AttentionExpander {
 public:
  AttentionExpander(Builder& builder, const Node& node, const AttentionOptions& options)
      : b_(builder),
        options_(options),
        query_(builder.Get(node.inputs[0])),
        working_type_(WorkingType(query_.dtype)),
        key_(builder.Cast(builder.Get(node.inputs[1]), working_type_)),
        value_(builder.Cast(builder.Get(node.inputs[2]), working_type_)) {
    if (options.has_mask) mask_ = builder.Get(node.inputs[3]);
    if (options.dropout_probability > 0) state_ = builder.Get(node.inputs[mask_ ? 4 : 3]);
  }

  Values ExpandForward() {
    Values outputs;
    for (const Block& block : ListBlocks()) {
      const Expr weights = ComputeWeights(block, ReadRows(query_, block)) * DrawDropout(block);
      outputs.push_back(Ungroup(Multiply(GroupWeights(weights, block), value_, {}), block));
    }
    return {b_.Concat(outputs, kRowAxis)};
  }

  Values ExpandBackward(const Value& dy) {
    Values query_grads;
    Values mask_grads;
    std::optional<Value> key_grad;
    std::optional<Value> value_grad;
    std::optional<Value> shared_mask_grad;
    const auto accumulate = [&](std::optional<Value>& sum, const Value& term) {
      sum = sum ? b_.Map(*sum + term, term) : term;
    };
    for (const Block& block : ListBlocks()) {
      const Value queries = ReadRows(query_, block);
      const Value output_grads = ReadRows(dy, block);
      const Expr dropout = DrawDropout(block);
      const Value weights = b_.Map(ComputeWeights(block, queries), block.weights);
      accumulate(value_grad, Multiply(GroupWeights(weights * dropout, block), output_grads,
                                      {.transpose_a = true}));
      const Expr weight_grads =
          b_.Reshape(Multiply(output_grads, value_, {.transpose_b = true}), weights.shape) *
          dropout;
      const Expr score_grads =
          weights * (weight_grads - b_.Sum(weights * weight_grads, block.rows));
      const Value product_grads = GroupWeights(score_grads * options_.scale, block);
      query_grads.push_back(Ungroup(Multiply(product_grads, key_, {}), block));
      accumulate(key_grad, Multiply(product_grads, queries, {.transpose_a = true}));
      if (!mask_) continue;
      const Value mask_grad = b_.Sum(score_grads, {working_type_, ReadMask(block).shape});
      if (mask_->shape[kRowAxis] == 1) accumulate(shared_mask_grad, mask_grad);
      mask_grads.push_back(mask_grad);
    }
    Values gradients = {b_.Concat(query_grads, kRowAxis), b_.Cast(*key_grad, query_.dtype),
                        b_.Cast(*value_grad, query_.dtype)};
    if (mask_) {
      gradients.push_back(b_.Cast(
          shared_mask_grad ? *shared_mask_grad : b_.Concat(mask_grads, kRowAxis), query_.dtype));
    }
    return gradients;
  }

 private:
  struct Block {
    int64_t first_row;
    int64_t row_count;
    TensorDesc weights;  // [batch, heads, row_count, keys]
    TensorDesc rows;     // one number for each row of those
  };

  std::vector<Block> ListBlocks() const {
    const Shape& shape = query_.shape;
    const int64_t key_count = key_.shape[kRowAxis];
    const int64_t block_rows = ChooseBlockRows(shape, key_count);
    std::vector<Block> blocks;
    for (int64_t row = 0; row < shape[kRowAxis]; row += block_rows) {
      const int64_t count = std::min(block_rows, shape[kRowAxis] - row);
      blocks.push_back({row,
                        count,
                        {working_type_, {shape[0], shape[1], count, key_count}},
                        {working_type_, {shape[0], shape[1], count, 1}}});
    }
    return blocks;
  }

  // The query heads that share a key head become the rows of one matrix.
  Value Group(const Value& value) {
    const Shape& shape = value.shape;
    const int64_t key_heads = key_.shape[1];
    return b_.Reshape(value, {shape[0], key_heads, shape[1] / key_heads * shape[2], shape[3]});
  }

  Value GroupWeights(const Expr& weights, const Block& block) {
    return Group(b_.Map(weights, block.weights));
  }

  Value Ungroup(const Value& value, const Block& block) {
    Shape shape = block.rows.shape;
    shape.back() = value.shape.back();
    return b_.Cast(b_.Reshape(value, shape), query_.dtype);
  }

  Value ReadRows(const Value& value, const Block& block) {
    return Group(
        b_.Cast(b_.Slice(value, kRowAxis, block.first_row, block.row_count), working_type_));
  }

  Value ReadMask(const Block& block) {
    return mask_->shape[kRowAxis] == 1
               ? *mask_
               : b_.Slice(*mask_, kRowAxis, block.first_row, block.row_count);
  }

  Value Multiply(const Value& a, const Value& b, const MatMul& product) {
    return b_.Emit(product, {a, b},
                   {working_type_,
                    {a.shape[0], a.shape[1], a.shape[product.transpose_a ? 3 : 2],
                     b.shape[product.transpose_b ? 2 : 3]}});
  }

  Expr ComputeWeights(const Block& block, const Value& queries) {
    Expr scores = b_.Reshape(Multiply(queries, key_, {.transpose_b = true}), block.weights.shape) *
                  options_.scale;
    if (mask_) {
      const Value mask = ReadMask(block);
      scores = mask.dtype == DType::kBool ? Select(mask, scores, kMasked) : scores + mask;
    }
    if (options_.is_causal) {
      const Expr row =
          b_.Enumerate({block.row_count, 1}, working_type_) + static_cast<double>(block.first_row);
      scores = Select(b_.Enumerate({key_.shape[kRowAxis]}, working_type_) <= row, scores, kMasked);
    }
    // A row that is wholly masked becomes zeros.
    const Value largest = b_.Largest(scores, block.rows);
    const Expr weights =
        Exp(scores - b_.Map(Select(Equal(largest, kMasked), 0, largest), block.rows));
    const Value total = b_.Sum(weights, block.rows);
    return weights * b_.Map(Select(Equal(total, 0), 0, 1 / total), block.rows);
  }

  Expr DrawDropout(const Block& block) {
    if (!state_) return 1;
    const int64_t key_count = key_.shape[kRowAxis];
    const Random random{.start = block.first_row * key_count,
                        .row_length = block.row_count * key_count,
                        .row_stride = query_.shape[kRowAxis] * key_count,
                        .threshold = static_cast<float>(options_.dropout_probability)};
    return Select(b_.Emit(random, {*state_}, {DType::kBool, block.weights.shape}),
                  1 / (1 - options_.dropout_probability), 0);
  }

  Builder& b_;
  const AttentionOptions options_;
  const Value query_;
  const DType working_type_;
  const Value key_;
  const Value value_;
  std::optional<Value> mask_;
  std::optional<Value> state_;
};

}  // namespace

int64_t CountAttentionBlocks(const Graph& graph, const Node& node) {
  const Shape& query = graph.values[node.inputs[0]].shape;
  const int64_t key_count = graph.values[node.inputs[1]].shape[kRowAxis];
  return (query[kRowAxis] - 1) / ChooseBlockRows(query, key_count) + 1;
}

Values ExpandAttention(Builder& builder, const Node& node) {
  if (const auto* forward = node.As<Attention>()) {
    return AttentionExpander(builder, node, forward->options).ExpandForward();
  }
  Values gradients = AttentionExpander(builder, node, node.As<AttentionGrad>()->options)
                         .ExpandBackward(builder.Get(node.inputs.back()));
  gradients.resize(node.outputs.size());
  return gradients;
}

}  // namespace opwire
