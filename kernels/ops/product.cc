// Matrix products.
#include <algorithm>

#include "kernels/ops/registry.h"

namespace opwire {
namespace {

// A stack of matrices, each of which may be stored transposed.
struct Matrices {
  Value value;
  bool transposed = false;

  Shape stack() const { return {value.shape.begin(), value.shape.end() - 2}; }
  int64_t rows() const { return value.shape[value.rank() - (transposed ? 1 : 2)]; }
  int64_t columns() const { return value.shape[value.rank() - (transposed ? 2 : 1)]; }
  Matrices Flipped() const { return {value, !transposed}; }
};

Shape ProductShape(const Matrices& x, const Matrices& y) {
  Shape shape = Broadcast(x.stack(), y.stack());
  shape.insert(shape.end(), {x.rows(), y.columns()});
  CheckShape(shape);
  return shape;
}

// x times y, summed along the stack's axes where `result` has size 1.
Value Multiply(Builder& b, const Matrices& x, const Matrices& y, const TensorDesc& result) {
  const Shape shape = ProductShape(x, y);
  // Products that are still to be summed must not be rounded to 16 bits.
  const DType dtype = shape == result.shape ? result.dtype : WorkingType(result.dtype);
  return b.Sum(b.Emit(MatMul{x.transposed, y.transposed},
                      {b.Cast(x.value, dtype), b.Cast(y.value, dtype)}, TensorDesc{dtype, shape}),
               result);
}

Gradients ProductGradients(Builder& b, const Matrices& x, const Matrices& y,
                           const Value& dz_value) {
  const Matrices dz{dz_value};
  return {
      x.transposed ? Multiply(b, y, dz.Flipped(), x.value) : Multiply(b, dz, y.Flipped(), x.value),
      y.transposed ? Multiply(b, dz.Flipped(), x, y.value) : Multiply(b, x.Flipped(), dz, y.value)};
}

// All the rows of x, however they are stacked, as one matrix.
Matrices AllRows(Builder& b, const Value& x) {
  const int64_t rows = ElementCount(absl::MakeSpan(x.shape).first(x.rank() - 1));
  return {b.Reshape(x, {rows, x.shape.back()})};
}

Lowered LowerMatMul(const OpCall& call) {
  for (size_t i = 0; i < 2; ++i) {
    if (call.inputs[i].rank() == 0) call.RejectInput(i, "a rank of at least 1");
  }
  Builder& b = call.builder;
  const Shape& x_shape = call.inputs[0].shape;
  const Shape& y_shape = call.inputs[1].shape;
  const auto rank = std::max<size_t>({x_shape.size(), y_shape.size(), 2});
  // A vector is a row on the left and a column on the right.
  Matrices x{b.Reshape(call.inputs[0], WithRank(x_shape, rank)),
             call.attrs.Bool("transpose_x", false) && x_shape.size() > 1};
  Matrices y{b.Reshape(call.inputs[1], WithRank(y_shape, rank)),
             call.attrs.Bool("transpose_y", false) || y_shape.size() == 1};
  if (x.columns() != y.rows()) {
    call.RejectInput(1, x.columns(),
                     " rows, after any transposing, to match the columns of x, which is ",
                     ToString(call.inputs[0]));
  }
  Shape shape = ProductShape(x, y);
  if (x_shape.size() == 1) shape.erase(shape.end() - 2);
  if (y_shape.size() == 1) shape.pop_back();

  // One large product beats a stack of small ones, and spares y's gradient a sum.
  if (!x.transposed && ElementCount(y.stack()) == 1) {
    x = AllRows(b, call.inputs[0]);
    y.value = b.Reshape(call.inputs[1], {y.value.shape.end() - 2, y.value.shape.end()});
  }
  const Value z = Multiply(b, x, y, {x.value.dtype, ProductShape(x, y)});
  return {{b.Reshape(z, shape)}, [=](Builder& b, const Value& dz) {
            const Gradients both = ProductGradients(b, x, y, b.Reshape(dz, z.shape));
            return Gradients{b.Reshape(both[0], x_shape), b.Reshape(both[1], y_shape)};
          }};
}

Lowered LowerLinear(const OpCall& call) {
  const Shape& x_shape = call.inputs[0].shape;
  if (x_shape.empty()) call.RejectInput(0, "a rank of at least 1");
  const Matrices weight{call.inputs[1], call.attrs.Bool("transpose_weight", false)};
  if (weight.value.rank() != 2 || weight.rows() != x_shape.back()) {
    call.RejectInput(1, "shape [", x_shape.back(), ", outputs], or [outputs, ", x_shape.back(),
                     "] with transpose_weight, since x is ", ToString(call.inputs[0]));
  }
  Builder& b = call.builder;
  const Matrices x = AllRows(b, call.inputs[0]);
  Values operands(call.inputs.begin(), call.inputs.end());
  operands[0] = x.value;
  const bool biased = operands.size() > 2;
  if (biased && operands[2].shape != Shape{weight.columns()}) {
    call.RejectInput(2, "shape [", weight.columns(), "], one for each output");
  }

  const TensorDesc rows{x.value.dtype, ProductShape(x, weight)};
  const Value y = biased && x.columns() == 0
                      ? b.Map(operands[2], rows)
                      : b.Emit(MatMul{.transpose_b = weight.transposed}, operands, rows);
  Shape shape = x_shape;
  shape.back() = weight.columns();
  return {{b.Reshape(y, shape)}, [=](Builder& b, const Value& dy) {
            const Value dy_rows = b.Reshape(dy, rows.shape);
            Gradients gradients = ProductGradients(b, x, weight, dy_rows);
            gradients[0] = b.Reshape(gradients[0], x_shape);
            if (biased) gradients.push_back(b.Sum(dy_rows, operands[2]));
            return gradients;
          }};
}

}  // namespace

std::vector<OpDef> ProductOps() {
  return {{"matmul",
           "The matrix product, with leading axes broadcast",
           {{"x"}, {"y"}},
           {{"z"}},
           {{"transpose_x", "swap x's last two axes first; default false", {"trans_x"}},
            {"transpose_y", "swap y's last two axes first; default false", {"trans_y"}}},
           LowerMatMul},
          {"linear",
           "x times a weight [inputs, outputs], plus bias",
           {{"x"}, {"weight"}, {.name = "bias", .optional = true}},
           {{"y"}},
           {{"transpose_weight", "the weight is [outputs, inputs], as in PyTorch; default false"}},
           LowerLinear}};
}

}  // namespace opwire
