// The few operations that back ends implement. Every op, and every gradient, is built from these.
//
// Unless a comment says otherwise, the tensors of one node have one floating-point type, arithmetic
// is done in its WorkingType or wider, and each result is rounded once. A back end never sees an
// empty tensor.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/core/geometry.h"
#include "kernels/core/tensor_desc.h"
#include "kernels/ir/instruction.h"

namespace opwire {

struct Formula {
  // kF32, kF64 or, in a Map with no floating-point tensor, kI64. Inputs are converted to it, and
  // results from it, as in core/element.h.
  DType working_type = DType::kF32;
  int inputs = 0;
  absl::InlinedVector<Instruction, 4> code;
  absl::InlinedVector<uint8_t, kMaxFormulaResults> results;  // a slot for each output

  bool operator==(const Formula&) const = default;
};

// Evaluates a formula at each element. Tensors have one rank and any types. The outputs have one
// shape, to which an input's axes of size 1 are broadcast. There may be no inputs.
struct Map {
  Formula formula;

  bool operator==(const Map&) const = default;
};

// As Map over the inputs' broadcast shape, then reduced along the axes where the outputs have size
// 1. A sum is taken in blocks, in an order that does not depend on load, and is then divided by
// `divisor`. A maximum returns any NaN that it meets.
struct Reduce {
  enum class Kind : uint8_t { kSum, kMax };

  Formula formula;
  Kind kind = Kind::kSum;
  double divisor = 1;

  bool operator==(const Reduce&) const = default;
};

// Moves elements of any one type. Piece i copies a box of input i into the one output. Boxes do not
// overlap there, and elements that none covers are zero. All tensors have one rank.
struct Copy {
  // Along one axis of the box.
  struct Range {
    int64_t count = 1;
    int source_axis = 0;
    int64_t source_start = 0;
    int64_t source_step = 1;  // may be negative, as may target_step
    int64_t target_start = 0;
    int64_t target_step = 1;

    bool operator==(const Range&) const = default;
  };
  using Piece = absl::InlinedVector<Range, 4>;  // a Range for each axis of the output

  std::vector<Piece> pieces;

  bool operator==(const Copy&) const = default;
};

// The same elements under another shape. Needs no kernel.
struct Reshape {
  bool operator==(const Reshape&) const = default;
};

// No input. Element i of the output is i.
struct Iota {
  bool operator==(const Iota&) const = default;
};

// Whether a convolution multiplies each channel-last pixel by one matrix.
bool IsPointwise(const ConvGeometry& geometry);
// Whether it is channel-last, and pointwise or depthwise. These do so little with each element that
// moving it costs as much.
bool IsLight(const ConvGeometry& geometry);

// (x, filter, optional bias) -> y
struct Conv {
  ConvGeometry geometry;

  bool operator==(const Conv&) const = default;
};

// (dy, filter) -> dx
struct ConvGradInput {
  ConvGeometry geometry;

  bool operator==(const ConvGradInput&) const = default;
};

// (x, dy) -> dfilter
struct ConvGradFilter {
  ConvGeometry geometry;

  bool operator==(const ConvGradFilter&) const = default;
};

// x -> (y, optional i32 indices)
struct MaxPool {
  PoolGeometry geometry;

  bool operator==(const MaxPool&) const = default;
};

// (dy, indices) -> dx
struct MaxPoolGrad {
  PoolGeometry geometry;

  bool operator==(const MaxPoolGrad&) const = default;
};

// x -> y
struct AvgPool {
  PoolGeometry geometry;

  bool operator==(const AvgPool&) const = default;
};

// dy -> dx
struct AvgPoolGrad {
  PoolGeometry geometry;

  bool operator==(const AvgPoolGrad&) const = default;
};

// (a [..., m, k], b [..., k, n], optional bias [n]) -> [..., m, n]. A transposed operand has its
// last two axes the other way round. a, b and the output have one rank, of 2 or more, and leading
// axes of size 1 are broadcast.
struct MatMul {
  bool transpose_a = false;
  bool transpose_b = false;

  bool operator==(const MatMul&) const = default;
};

// x -> y. The two may have different floating-point types.
struct Resample {
  ResampleGeometry geometry;

  bool operator==(const Resample&) const = default;
};

// dy -> dx. The two may have different floating-point types.
struct ResampleGrad {
  ResampleGeometry geometry;

  bool operator==(const ResampleGrad&) const = default;
};

// The next four work along the middle axis of tensors [outer, size, inner], of any one type. Their
// indices are i32 or i64, and an outer or inner size of 1 is broadcast.

// (x, indices) -> y, where y[o, m, i] = x[o, indices[o, m, i], i]. Indices are clamped.
struct Gather {
  bool operator==(const Gather&) const = default;
};

// (ascending indices, updates, optional x) -> y. Each element starts as x's, or as 0. The updates
// whose index names it are added to it in order, or else the last of them replaces it.
struct Scatter {
  bool accumulates = false;

  bool operator==(const Scatter&) const = default;
};

// (x, optional carry) -> y. Cuts the axis into chunks, and combines the elements of each in order,
// in f64 or i64. y, which may have another type, has each running result, or with `is_total` only
// each chunk's last. Chunk c > 0 continues from carry[c - 1].
struct Scan {
  Function function = Function::kAdd;  // or kMultiply, kMax or kMin
  int64_t chunk_length = 1;
  bool is_total = false;
  bool is_reversed = false;  // the elements of x, and running results, count from the end

  bool operator==(const Scan&) const = default;
};

// (x, optional i64 order) -> i64 order. One pass of a stable merge sort, in which NaN is the
// largest value. `order` lists x's indices in sorted runs; without it, run_length is 1. The result
// has runs twice as long, and may be cut short.
struct Merge {
  int64_t run_length = 1;
  bool is_descending = false;

  bool operator==(const Merge&) const = default;
};

// (i64 [2] state) -> f32 or bool. Element i takes number
// start + i / row_length * row_stride + i % row_length of the state's stream of uniform numbers in
// [0, 1); see portable/philox.h. A bool says whether that number is at least `threshold`.
struct Random {
  int64_t start = 0;
  int64_t row_length = kMaxElements;
  int64_t row_stride = 0;
  float threshold = 0;

  bool operator==(const Random&) const = default;
};

// The rest are composites: a back end binds one only to be faster than what ExpandComposites, in
// graph/passes.h, puts in its place.

// x -> (pivot, offset, variance), in x's working type, along the axes where the outputs have size
// 1. The mean is pivot + offset, which keeps x - mean accurate when the mean dwarfs the spread.
// Constant data, however large, gives exactly (x, 0, 0). The variance is biased.
struct Moments {
  bool operator==(const Moments&) const = default;
};

// x -> y. A row that holds NaN or +inf, or only -inf, is all NaN.
struct Softmax {
  int axis = 0;

  bool operator==(const Softmax&) const = default;
};

// (x, dy) -> dx. It takes x because a y rounded to 16 bits loses too much.
struct SoftmaxGrad {
  int axis = 0;

  bool operator==(const SoftmaxGrad&) const = default;
};

// x [outer, size, inner] -> i64 [outer, count, inner]: the first indices in the order of Merge.
struct Sort {
  bool is_descending = false;

  bool operator==(const Sort&) const = default;
};

// Queries are [batch, heads, rows, depth], and keys and values [batch, key_heads, keys, any]. A
// mask is bool or has their type, and broadcasts to [batch, heads, rows, keys] along its first
// three axes. Dropout keeps the weights for which Random, over that whole shape, gives true.
struct AttentionOptions {
  double scale = 1;
  bool is_causal = false;
  bool has_mask = false;
  double dropout_probability = 0;  // above 0, there is a random state

  bool operator==(const AttentionOptions&) const = default;
};

// (query, key, value, optional mask, optional random state) -> y
struct Attention {
  AttentionOptions options;

  bool operator==(const Attention&) const = default;
};

// (Attention's inputs, dy) -> (dquery, dkey, dvalue, optional dmask)
struct AttentionGrad {
  AttentionOptions options;

  bool operator==(const AttentionGrad&) const = default;
};

using Primitive = std::variant<Map, Reduce, Copy, Reshape, Iota, Conv, ConvGradInput,
                               ConvGradFilter, MaxPool, MaxPoolGrad, AvgPool, AvgPoolGrad, MatMul,
                               Resample, ResampleGrad, Gather, Scatter, Scan, Merge, Random,
                               Moments, Softmax, SoftmaxGrad, Sort, Attention, AttentionGrad>;

}  // namespace opwire
