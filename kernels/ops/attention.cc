#include <algorithm>
#include <cmath>

#include "kernels/ops/creation.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

constexpr size_t kMask = 3;

void CheckShapes(const OpCall& call) {
  const Shape& query = call.inputs[0].shape;
  const Shape& key = call.inputs[1].shape;
  const Shape& value = call.inputs[2].shape;
  if (query.size() != 4 || query[3] == 0)
    call.RejectInput(0, "shape [batch, heads, queries, depth], with a depth above 0");
  if (key.size() != 4 || key[0] != query[0] || key[3] != query[3] ||
      (key[1] == 0 ? query[1] != 0 : query[1] % key[1] != 0)) {
    call.RejectInput(1, "shape [", query[0], ", a divisor of ", query[1], ", keys, ", query[3],
                     "], since query is ", ToString(call.inputs[0]));
  }
  if (value.size() != 4 || !std::equal(key.begin(), key.end() - 1, value.begin())) {
    call.RejectInput(2, "key's shape, ", ToString(key), ", except on the last axis");
  }
}

// With rank 4, and an element for each key.
Value ReadMask(const OpCall& call, const Shape& weights) {
  const Value& mask = call.inputs[kMask];
  const DType dtype = call.inputs[0].dtype;
  if (mask.dtype != DType::kBool && mask.dtype != dtype) {
    call.RejectInput(kMask, "type bool, or ", NameOf(dtype), " like 'query'");
  }
  const auto broadcasts = [](int64_t size, int64_t full) { return size == 1 || size == full; };
  if (mask.rank() > 4 || !std::ranges::equal(WithRank(mask.shape, 4), weights, broadcasts)) {
    call.RejectInput(kMask, "a shape that broadcasts to ", ToString(weights));
  }
  Shape shape = WithRank(mask.shape, 4);
  return std::exchange(shape[3], weights[3]) == weights[3]
             ? call.builder.Reshape(mask, shape)
             : call.builder.Map(mask, {mask.dtype, shape});
}

Lowered LowerAttention(const OpCall& call) {
  CheckShapes(call);
  const Value& query = call.inputs[0];
  const Value& value = call.inputs[2];
  const size_t count = call.inputs.size();
  const bool has_state =
      count > kMask + 1 || (count > kMask && call.inputs[kMask].dtype == DType::kI64);
  const AttentionOptions options{.scale = call.attrs.Float("scale", 1 / std::sqrt(query.shape[3])),
                                 .is_causal = call.attrs.Bool("is_causal", false),
                                 .has_mask = count > kMask + (has_state ? 1 : 0),
                                 .dropout_probability = call.attrs.Float("dropout_p", 0, 0, 1)};
  if (options.dropout_probability == 1) call.attrs.Reject("dropout_p", "a number below 1");
  if (options.dropout_probability > 0 && !has_state) {
    call.attrs.Reject("dropout_p", "0, unless the last input is a random state");
  }
  Shape shape = query.shape;
  shape[3] = value.shape[2];
  CheckShape(shape);
  Values operands(call.inputs.begin(), call.inputs.begin() + kMask);
  if (options.has_mask) operands.push_back(ReadMask(call, shape));
  if (has_state) ReadRandomState(call, count - 1);
  if (options.dropout_probability > 0) operands.push_back(call.inputs.back());

  shape[3] = value.shape[3];
  const std::optional<Value> fourth =
      count > kMask ? std::optional(call.inputs[kMask]) : std::nullopt;
  return {{call.builder.Emit(Attention{options}, operands, {query.dtype, shape})},
          [=](Builder& b, const Value& dy) {
            const bool has_mask_gradient = fourth && IsFloat(fourth->dtype);
            const std::vector<TensorDesc> outputs(
                operands.begin(), operands.begin() + kMask + (has_mask_gradient ? 1 : 0));
            Values inputs = operands;
            inputs.push_back(dy);
            Gradients gradients = b.Emit(AttentionGrad{options}, inputs, outputs);
            if (has_mask_gradient) gradients[kMask] = b.Sum(gradients[kMask], *fourth);
            if (fourth && !has_mask_gradient) gradients.push_back(b.Map(0, *fourth));
            return gradients;
          }};
}

}  // namespace

std::vector<OpDef> AttentionOps() {
  return {{"attention",
           "softmax(query * key^T * scale + mask) * value, in memory linear in the sequence",
           {{"query"},
            {"key"},
            {"value"},
            {.name = "mask", .optional = true, .own_type = true},
            {.name = "state", .differentiable = false, .optional = true, .own_type = true}},
           {{"y"}},
           {{"scale", "default 1 / sqrt(depth)"},
            {"is_causal", "query i sees keys 0 to i only; default false"},
            {"dropout_p", "the probability of dropping a weight, below 1; default 0"}},
           LowerAttention}};
}

}  // namespace opwire
