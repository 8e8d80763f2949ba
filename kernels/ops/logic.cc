// Comparisons, selection, and logical and bitwise operations.
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

using BinaryFunction = Expr (*)(const Expr& x, const Expr& y);

Port MakeConstantPort(std::string_view name) { return {.name = name, .differentiable = false}; }

// The result is bool, or else has the inputs' type.
OpDef MakeBinaryOp(std::string_view name, std::string_view summary, BinaryFunction function,
                   TypeSet types, bool gives_bool) {
  const auto lower = [=](const OpCall& call) {
    const Value& x = call.inputs[0];
    const Value& y = call.inputs[1];
    return Lowered{{call.builder.Map(
        function(x, y), {gives_bool ? DType::kBool : x.dtype, Broadcast(x.shape, y.shape)})}};
  };
  return {
      name,  summary, {MakeConstantPort("x"), MakeConstantPort("y")}, {MakeConstantPort("z")}, {},
      lower, types};
}

OpDef MakePredicate(std::string_view name, std::string_view summary, BinaryFunction function) {
  return MakeBinaryOp(name, summary, function, TypeSet::kAny, /*gives_bool=*/true);
}

Expr And(const Expr& x, const Expr& y) { return Select(x, Not(Not(y)), 0); }
Expr Or(const Expr& x, const Expr& y) { return Select(x, 1, Not(Not(y))); }
Expr Xor(const Expr& x, const Expr& y) { return Select(x, Not(y), Not(Not(y))); }

template <Function kFunction>
Expr ApplyFunction(const Expr& x, const Expr& y) {
  return {kFunction, x, y};
}

OpDef MakeBitwiseOp(std::string_view name, std::string_view summary, BinaryFunction function,
                    BinaryFunction bool_function) {
  OpDef op = MakeBinaryOp(name, summary, function, TypeSet::kIntegerOrBool, /*gives_bool=*/false);
  op.lower = [lower = op.lower,
              lower_bools = MakePredicate(name, summary, bool_function).lower](const OpCall& call) {
    return call.inputs[0].dtype == DType::kBool ? lower_bools(call) : lower(call);
  };
  return op;
}

Lowered LowerLogicalNot(const OpCall& call) {
  return {{call.builder.Map(Not(call.inputs[0]), {DType::kBool, call.inputs[0].shape})}};
}

Lowered LowerBitwiseNot(const OpCall& call) {
  const Value& x = call.inputs[0];
  return x.dtype == DType::kBool ? LowerLogicalNot(call) : Lowered{{call.builder.Map(-1 - x, x)}};
}

Lowered LowerWhere(const OpCall& call) {
  const Value& condition = call.inputs[0];
  const Value& x = call.inputs[1];
  const Value& y = call.inputs[2];
  if (condition.dtype != DType::kBool) call.RejectInput(0, "type bool");
  const Shape shape = Broadcast(condition.shape, Broadcast(x.shape, y.shape));
  return {{call.builder.Map(Select(condition, x, y), {x.dtype, shape})},
          [=](Builder& b, const Value& dz) {
            return Gradients{b.Sum(Select(condition, dz, 0), x),
                             b.Sum(Select(condition, 0, dz), y)};
          }};
}

}  // namespace

std::vector<OpDef> LogicOps() {
  return {
      MakePredicate("equal", "x == y, broadcast", Equal),
      MakePredicate("not_equal", "x != y, broadcast",
                    [](const Expr& x, const Expr& y) { return Not(Equal(x, y)); }),
      MakePredicate("less_than", "x < y, broadcast", operator<),
      MakePredicate("less_equal", "x <= y, broadcast", operator<=),
      MakePredicate("greater_than", "x > y, broadcast", operator>),
      MakePredicate("greater_equal", "x >= y, broadcast", operator>=),
      {"where",
       "x where condition is true, and y elsewhere, broadcast",
       {{.name = "condition", .differentiable = false, .own_type = true}, {"x"}, {"y"}},
       {{"z"}},
       {},
       LowerWhere,
       TypeSet::kAny},
      MakePredicate("logical_and", "Whether neither x nor y is 0, broadcast", And),
      MakePredicate("logical_or", "Whether x or y is not 0, broadcast", Or),
      MakePredicate("logical_xor", "Whether exactly one of x and y is 0, broadcast", Xor),
      {"logical_not",
       "Whether x is 0",
       {MakeConstantPort("x")},
       {MakeConstantPort("y")},
       {},
       LowerLogicalNot,
       TypeSet::kAny},
      MakeBitwiseOp("bitwise_and", "x & y, broadcast", ApplyFunction<Function::kBitwiseAnd>, And),
      MakeBitwiseOp("bitwise_or", "x | y, broadcast", ApplyFunction<Function::kBitwiseOr>, Or),
      MakeBitwiseOp("bitwise_xor", "x ^ y, broadcast", ApplyFunction<Function::kBitwiseXor>, Xor),
      {"bitwise_not",
       "~x",
       {MakeConstantPort("x")},
       {MakeConstantPort("y")},
       {},
       LowerBitwiseNot,
       TypeSet::kIntegerOrBool},
      MakeBinaryOp("bitwise_left_shift", "x << y, broadcast", ApplyFunction<Function::kShiftLeft>,
                   TypeSet::kInteger, /*gives_bool=*/false),
      MakeBinaryOp("bitwise_right_shift", "x >> y, broadcast, keeping the sign",
                   ApplyFunction<Function::kShiftRight>, TypeSet::kInteger, /*gives_bool=*/false),
  };
}

}  // namespace opwire
