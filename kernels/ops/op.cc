#include "kernels/ops/op.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_join.h"

namespace opwire {

namespace {

// Returns what the set holds if it lacks `dtype`, and otherwise null.
const char* DescribeMismatch(TypeSet types, DType dtype) {
  switch (types) {
    case TypeSet::kFloat:
      return IsFloat(dtype) ? nullptr : "f64, f32, f16 or bf16";
    case TypeSet::kNumber:
      return dtype != DType::kBool ? nullptr : "a floating-point or integer type";
    case TypeSet::kInteger:
      return IsInteger(dtype) ? nullptr : "an integer type";
    case TypeSet::kIntegerOrBool:
      return !IsFloat(dtype) ? nullptr : "an integer type or bool";
    case TypeSet::kAny:
      break;
  }
  return nullptr;
}

}  // namespace

Expr OpCall::ReadScalar(std::string_view name, std::optional<double> fallback, DType dtype,
                        double bound) const {
  const Attr* attr = attrs.Find(name);
  if (const auto* parameter =
          attr != nullptr ? std::get_if<AttrParameter>(&attr->value) : nullptr) {
    return builder.Cast(scalars[parameter->index], WorkingType(dtype));
  }
  return attrs.Float(name, fallback, -bound, bound);
}

void OpCall::CheckIndexType(size_t index) const {
  const DType dtype = inputs[index].dtype;
  if (dtype != DType::kI32 && dtype != DType::kI64) RejectInput(index, "type i32 or i64");
}

OpDef UnaryOp(std::string_view name, std::string_view summary, Lowered (*lower)(const OpCall&),
              std::vector<AttrDef> attrs, TypeSet types) {
  return {name, summary, {{"x"}}, {{"y"}}, std::move(attrs), lower, types};
}

void CheckInputCount(const OpDef& op, size_t count) {
  const auto required = std::ranges::count(op.inputs, false, &Port::optional);
  const bool is_variadic = !op.inputs.empty() && op.inputs.back().repeated;
  if (count >= required && (count <= op.inputs.size() || is_variadic)) return;
  const auto append = [](std::string* text, const Port& port) {
    absl::StrAppend(text, port.optional ? "optionally " : "", port.name,
                    port.repeated ? "..." : "");
  };
  Refuse("got ", count, count == 1 ? " input" : " inputs", "; expected ",
         op.inputs.empty() ? "none" : absl::StrJoin(op.inputs, ", ", append));
}

Lowered Lower(const OpDef& op, Builder& builder, absl::Span<const Value> inputs, const Attrs& attrs,
              absl::Span<const Value> scalars) {
  const OpCall call{op, builder, inputs, AttrReader(attrs, op.attrs), scalars};
  std::optional<size_t> first;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (op.input(i).own_type) continue;
    if (const char* expected = DescribeMismatch(op.types, inputs[i].dtype))
      call.RejectInput(i, expected);
    if (!first) first = i;
    if (inputs[i].dtype != inputs[*first].dtype) {
      call.RejectInput(i, "type ", NameOf(inputs[*first].dtype), " like '", op.input(*first).name,
                       "', since types are not mixed");
    }
  }
  return op.lower(call);
}

}  // namespace opwire
