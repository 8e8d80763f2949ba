#include <algorithm>
#include <optional>

#include "kernels/ops/registry.h"

namespace opwire {
namespace {

enum class Reduction : uint8_t { kNone, kMean, kSum };

// Class numbers, in a type that holds them exactly.
struct Classes {
  Value of_logit;  // along the class axis
  Value of_item;   // -1 if the item is ignored
};

Classes ReadClasses(const OpCall& call, int axis, const Shape& items) {
  const Value& logits = call.inputs[0];
  const Value& given = call.inputs[1];
  Shape squeezed = items;
  squeezed.erase(squeezed.begin() + axis);
  if ((given.dtype != DType::kI32 && given.dtype != DType::kI64) ||
      (given.shape != items && given.shape != squeezed)) {
    call.RejectInput(1, "i32 or i64 class numbers of shape ", ToString(squeezed), " or ",
                     ToString(items));
  }
  constexpr int64_t kExactInF64 = (int64_t{1} << 53) - 1;
  const int64_t ignored = call.attrs.Int("ignore_index", -100, -kExactInF64, kExactInF64);
  const int64_t count = logits.shape[axis];

  Builder& b = call.builder;
  const Value labels = b.Reshape(given, items);
  const Expr is_ignored = Equal(labels, static_cast<double>(ignored));
  b.Forbid(Select(is_ignored, 0, (labels < 0) + (labels >= static_cast<double>(count))),
           absl::StrCat("input 'labels' holds a label out of range; expected from 0 to ", count - 1,
                        ", or ignore_index, ", ignored));
  Shape along(items.size(), 1);
  along[axis] = count;
  const Value of_logit = b.Enumerate(along, WorkingType(logits.dtype));
  return {of_logit, b.Map(Select(is_ignored, -1, labels), {of_logit.dtype, items})};
}

// Each class's weight in an item's loss.
struct Targets {
  Expr of_class;
  std::optional<Value> total;  // over the classes; without weights it is 1
  Expr of_item;                // in the mean's divisor
  bool is_smoothed = false;
};

Targets ReadTargets(const OpCall& call, const Classes& classes, const TensorDesc& items) {
  const double smoothing = call.attrs.Float("label_smoothing", 0, 0, 1);
  const int64_t count = classes.of_logit.elements();
  const Expr chosen = Equal(classes.of_logit, classes.of_item);
  Targets targets{
      .of_class = chosen, .of_item = classes.of_item >= 0, .is_smoothed = smoothing != 0};
  if (targets.is_smoothed) {
    const double share = smoothing / static_cast<double>(std::max<int64_t>(count, 1));
    targets.of_class = MultiplyAdd(chosen, 1 - smoothing, share);
  }
  if (call.inputs.size() < 3) return targets;
  if (call.inputs[2].shape != Shape{count}) {
    call.RejectInput(2, "shape [", count, "], one for each class");
  }
  const Value weight = call.builder.Reshape(call.inputs[2], classes.of_logit.shape);
  targets.of_class = targets.of_class * weight;
  const Values sums = call.builder.SumAll({targets.of_class, chosen * weight}, items);
  targets.total = sums[0];
  targets.of_item = sums[1];
  return targets;
}

Lowered LowerCrossEntropy(const OpCall& call) {
  const Value& x = call.inputs[0];
  const int axis = call.attrs.Axis("axis", -1, x.rank());
  const auto reduction =
      static_cast<Reduction>(call.attrs.Word("reduction", {"none", "mean", "sum"}));
  TensorDesc items{WorkingType(x.dtype), x.shape};
  items.shape[axis] = 1;
  const Classes classes = ReadClasses(call, axis, items.shape);
  const Expr counted = classes.of_item >= 0;
  const Targets targets = ReadTargets(call, classes, items);
  const auto scale_by_total = [total = targets.total](const Expr& value) {
    return total ? value * *total : value;
  };

  Builder& b = call.builder;
  const Expr shifted = x - b.Largest(x, items);
  // A class of weight 0 may have a logit of -inf.
  const Expr weighted = targets.is_smoothed || targets.total ? targets.of_class * shifted : shifted;
  const Values sums = b.SumAll({Exp(shifted), Select(targets.of_class, weighted, 0)}, items);
  const Expr loss = Select(counted, scale_by_total(Log(sums[0])) - sums[1], 0);
  const TensorDesc scalar{items.dtype, {}};
  const Expr divisor =
      reduction == Reduction::kMean ? Expr(b.Sum(targets.of_item, scalar)) : Expr(1);
  const Value y = reduction == Reduction::kNone
                      ? b.Reshape(b.Map(loss, {x.dtype, items.shape}), call.inputs[1].shape)
                      : b.Map(b.Sum(loss, scalar) / divisor, {x.dtype, {}});

  return {{y}, [=](Builder& b, const Value& dy) {
            const Value weight = b.Map(
                (reduction == Reduction::kNone ? b.Reshape(dy, items.shape) : dy) / divisor, items);
            const Expr slope = scale_by_total(Exp(shifted) / sums[0]) - targets.of_class;
            return Gradients{b.Map(Select(counted, slope * weight, 0), x)};
          }};
}

}  // namespace

std::vector<OpDef> LossOps() {
  return {
      {"softmax_cross_entropy",
       "-log(softmax(logits)[label]) for each item",
       {{"logits"},
        {.name = "labels", .differentiable = false, .own_type = true},
        {.name = "weight", .differentiable = false, .optional = true}},
       {{"loss"}},
       {{"axis", "the axis of the classes; default -1"},
        {"ignore_index", "items with this label give 0 and no gradient; default -100"},
        {"label_smoothing", "the share of each label that is spread over all classes; default 0"},
        {"reduction", "none (the default), sum, or the mean over items that are not ignored"}},
       LowerCrossEntropy}};
}

}  // namespace opwire
