#include "tests/ops/random_tensor_ops.h"

#include <cmath>
#include <limits>

#include "tests/ops/random_cases.h"
#include "tests/ops/random_layers.h"

namespace opwire::test {
namespace {

Values MakeIntegers(Random& random, const Shape& shape, int64_t low, int64_t high, DType dtype) {
  Values values = Zeros(shape);
  values.dtype = dtype;
  for (double& value : values.data) value = static_cast<double>(random.Int(low, high));
  return values;
}

Values MakeIndices(Random& random, const Shape& shape, int64_t low, int64_t size) {
  return MakeIntegers(random, shape, low, size - 1, random.Pick({DType::kI32, DType::kI64}));
}

// Of either sign.
Values MakeMagnitudes(Random& random, const Shape& shape, double low, double high) {
  Values values = random.Uniform(shape, low, high);
  for (double& value : values.data) value *= random.Pick({-1, 1});
  return values;
}

Case RandomRead(Random& random) {
  const int rank = Rank(random, 1, 4);
  const int axis = Rank(random, 0, rank - 1);
  Shape shape = AnyShape(random, rank);
  Case call{random.Pick({"gather", "index"}),
            {random.Uniform(shape)},
            {{"axis", FromEitherEnd(random, axis, rank)}}};
  if (call.op == "gather") {
    const int64_t size = std::exchange(shape[axis], random.Int(1, 12));
    call.inputs.push_back(MakeIndices(random, shape, 0, size));
    return call;
  }
  const Shape points = random.Ints(Rank(random, 0, 2), 1, 5);
  for (int i = axis, last = Rank(random, axis, rank - 1); i <= last; ++i) {
    call.inputs.push_back(MakeIndices(random, Within(random, points), -shape[i], shape[i]));
  }
  return call;
}

}  // namespace

Values MakeRandomState(Random& random) {
  return MakeIntegers(random, {2}, -(int64_t{1} << 50), int64_t{1} << 50, DType::kI64);
}

Case RandomBinaryFunction(Random& random) {
  Case call{random.Pick({"floor_divide", "remainder", "fmod", "atan2", "pow", "negate"})};
  const Shape shape = AnyShape(random, Rank(random, 0, 4));
  call.inputs = {random.Uniform(Within(random, shape), call.op == "pow" ? 0.25 : -5, 5),
                 MakeMagnitudes(random, Within(random, shape), 0.25, 2)};
  if (call.op == "negate") call.inputs.pop_back();
  return call;
}

Case RandomLogic(Random& random) {
  const Shape shape = AnyShape(random, Rank(random, 0, 4));
  if (random.Chance(30)) {
    return {"where",
            {MakeIntegers(random, Within(random, shape), 0, 1, DType::kBool),
             random.Uniform(Within(random, shape)), random.Uniform(Within(random, shape))}};
  }
  Case call{
      random.Pick({"equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal",
                   "logical_and", "logical_or", "logical_xor", "logical_not"})};
  while (call.inputs.size() < (call.op == "logical_not" ? 1 : 2)) {
    for (double& value : call.inputs.emplace_back(Zeros(Within(random, shape))).data) {
      value = random.Pick({0.0, -0.0, 0.25, 1.0, -2.0, std::numeric_limits<double>::quiet_NaN()});
    }
  }
  return call;
}

Case RandomIndexing(Random& random) {
  if (random.Chance(15)) {
    const Shape table = AnyShape(random, 2);
    return {"embedding",
            {MakeIndices(random, AnyShape(random, Rank(random, 0, 3)), 0, table[0]),
             random.Uniform(table)}};
  }
  Case call = random.Chance(20) ? RandomSlice(random) : RandomRead(random);
  if (call.op != "slice" && random.Chance(40)) return call;
  Shape selected = reference::Evaluate(call).outputs[0].shape;
  if (call.op == "slice") {
    call.op = "slice_scatter";
  } else {
    call.op = call.op == "gather" ? "scatter" : "index_put";
    selected = Within(random, selected);
    Maybe(random, call, "accumulate", true);
  }
  call.inputs.insert(call.inputs.begin() + 1, random.Uniform(selected));
  return call;
}

Case RandomSort(Random& random) {
  const int rank = Rank(random, 1, 4);
  const int axis = Rank(random, 0, rank - 1);
  Case call{random.Pick({"sort", "topk"}),
            {random.Uniform(AnyShape(random, rank))},
            {{"axis", FromEitherEnd(random, axis, rank)}}};
  if (call.op == "topk") call.attrs["k"] = random.Int(1, call.inputs[0].shape[axis]);
  Maybe(random, call, call.op == "topk" ? "largest" : "descending", call.op == "sort");
  return call;
}

Case RandomScan(Random& random) {
  Case call = RandomReduction(random);
  call.op = random.Pick({"prod", "prod", "cumsum", "cumsum", "any", "all"});
  Values& x = call.inputs[0];
  // A long product stays within the range of f16.
  x = MakeMagnitudes(random, x.shape, 0.9, 1.1);
  for (double& value : x.data) value = random.Chance(call.op == "any" ? 80 : 3) ? 0 : value;
  if (call.op != "cumsum") return call;
  call.attrs = {};
  if (x.rank() > 0) Maybe(random, call, "axis", random.Int(-x.rank(), x.rank() - 1));
  return call;
}

Case RandomDraw(Random& random) {
  const Shape shape = AnyShape(random, Rank(random, 0, 4));
  Case call{random.Pick({"uniform", "normal", "dropout"}), {MakeRandomState(random)}};
  if (call.op == "dropout") {
    call.inputs.insert(call.inputs.begin(), random.Uniform(shape));
    Maybe(random, call, "p", random.Pick({0.0, 0.1, 0.9, 1.0}));
    return call;
  }
  call.attrs["shape"] = shape;
  Maybe(random, call, "dtype", "f64");
  Maybe(random, call, call.op == "normal" ? "mean" : "min", -3);
  Maybe(random, call, call.op == "normal" ? "std" : "max", 2.5);
  return call;
}

// A query that sees one key has a gradient of nearly 0, against which no error is small.
Case RandomAttention(Random& random) {
  const int64_t batch = random.Int(1, 2), key_heads = random.Int(1, 2), depth = random.Int(1, 18);
  const Shape weights = {batch, key_heads * random.Int(1, 3), random.Int(6, 20), random.Int(6, 36)};
  Case call{"attention",
            {random.Uniform({batch, weights[1], weights[2], depth}),
             random.Uniform({batch, key_heads, weights[3], depth}),
             random.Uniform({batch, key_heads, weights[3], random.Int(1, 18)})}};
  Maybe(random, call, "is_causal", true);
  Maybe(random, call, "scale", 0.7);
  if (random.Chance(60)) {
    Shape shape = Within(random, {weights.begin(), weights.end() - 1});
    shape.push_back(weights[3]);
    Values& mask = call.inputs.emplace_back(random.Uniform(shape));
    if (random.Chance()) mask.dtype = DType::kBool;
    for (int64_t i = 0; i < mask.size(); ++i) {
      if (i % weights[3] < 2 || random.Chance(70)) continue;
      mask.data[i] = mask.dtype == DType::kBool ? 0 : -std::numeric_limits<double>::infinity();
    }
  }
  if (random.Chance(40)) {
    call.inputs.push_back(MakeRandomState(random));
    call.attrs["dropout_p"] = random.Pick({0.0, 0.1, 0.5});
  }
  return call;
}

}  // namespace opwire::test
