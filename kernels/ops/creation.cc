// Ops that take no tensor.
#include "kernels/ops/creation.h"

#include <cmath>
#include <limits>

#include "kernels/ops/registry.h"

namespace opwire {
namespace {

// A formula's constants are f64, so a large integer is put together from two.
Expr MakeIntegerConstant(int64_t value) {
  constexpr int64_t kHalf = int64_t{1} << 32;
  if (value > -kHalf && value < kHalf) return static_cast<double>(value);
  const int64_t high = value / kHalf;
  return MultiplyAdd(static_cast<double>(high), static_cast<double>(kHalf),
                     static_cast<double>(value % kHalf));
}

bool IsWhole(const OpCall& call, std::string_view name) {
  const Attr* attr = call.attrs.Find(name);
  return attr == nullptr || std::holds_alternative<int64_t>(attr->value);
}

Lowered LowerFull(const OpCall& call) {
  const TensorDesc output = ReadOutputDesc(call);
  const Attr* attr = call.attrs.Find("value");
  Expr value = 0;
  if (attr != nullptr && std::holds_alternative<bool>(attr->value)) {
    value = call.attrs.Bool("value", false) ? 1 : 0;
  } else if (IsInteger(output.dtype)) {
    value = MakeIntegerConstant(call.attrs.Int("value", 0));
  } else {
    value = call.ReadScalar("value", 0, output.dtype, std::numeric_limits<double>::infinity());
  }
  return {{call.builder.Map(value, output)}};
}

Lowered LowerArange(const OpCall& call) {
  const AttrReader& attrs = call.attrs;
  const bool is_whole = IsWhole(call, "start") && IsWhole(call, "end") && IsWhole(call, "step");
  const DType dtype = attrs.Type("dtype", is_whole ? DType::kI64 : DType::kF32);
  const double step = attrs.Float("step", 1);
  if (dtype == DType::kBool) attrs.Reject("dtype", "a floating-point or integer type");
  if (step == 0) attrs.Reject("step", "a number other than 0");
  double count = std::ceil((attrs.Float("end", std::nullopt) - attrs.Float("start", 0)) / step);
  if (is_whole) {
    const __int128_t distance = __int128_t{attrs.Int("end", std::nullopt)} - attrs.Int("start", 0);
    const __int128_t quotient =
        (distance - (step > 0 ? 1 : -1) + attrs.Int("step", 1)) / attrs.Int("step", 1);
    count = static_cast<double>(quotient);
  }
  if (count > kMaxElements)
    attrs.Reject("end", absl::StrCat("at most ", kMaxElements, " steps from start"));

  Builder& b = call.builder;
  const TensorDesc output{dtype, {count > 0 ? static_cast<int64_t>(count) : 0}};
  if (IsFloat(dtype)) {
    return {
        {b.Map(b.Enumerate(output.shape, DType::kF64) * step + attrs.Float("start", 0), output)}};
  }
  return {{b.Map(MultiplyAdd(b.Emit(Iota{}, {}, {DType::kI64, output.shape}),
                             MakeIntegerConstant(attrs.Int("step", 1)),
                             MakeIntegerConstant(attrs.Int("start", 0))),
                 output)}};
}

}  // namespace

TensorDesc ReadOutputDesc(const OpCall& call) {
  const Ints sizes = call.attrs.IntList("shape");
  CheckShape(sizes);
  return {call.attrs.Type("dtype", DType::kF32), Shape(sizes.begin(), sizes.end())};
}

const Value& ReadRandomState(const OpCall& call, size_t index) {
  if (call.inputs[index] != TensorDesc{DType::kI64, {2}}) {
    call.RejectInput(index, "a random state, i64[2]: a seed and an offset");
  }
  return call.inputs[index];
}

std::vector<OpDef> CreationOps() {
  const Port y = {.name = "y", .differentiable = false};
  return {
      {"full",
       "A tensor of one value",
       {},
       {y},
       {{"shape", "the sizes"},
        {.name = "value", .description = "default 0", .aliases = {"fill_value"}, .is_scalar = true},
        {"dtype", "default f32"}},
       LowerFull},
      {"arange",
       "Evenly spaced numbers",
       {},
       {y},
       {{"start", "default 0"},
        {"end", "the first that is left out"},
        {"step", "not 0; default 1"},
        {"dtype", "default i64 if all three are whole numbers, and otherwise f32"}},
       LowerArange}};
}

}  // namespace opwire
