#include "kernels/cpu/conv/onednn_matmul.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "kernels/cpu/conv/onednn.h"
#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

// oneDNN adds in one long f32 sum, whose error grows with its length.
constexpr int64_t kMaxOneDnnDepth = 1 << 14;

// a, b, the bias or the output, as the product sees it: with a transposition undone.
struct Operand {
  int argument;
  Shape shape;
  Shape strides;
  int depth_axis = -1;  // the axis that is summed over

  bool IsSplitAlong(int axis) const { return axis != depth_axis && shape[axis] > 1; }
};

Operand DescribeOperand(int argument, Shape shape, bool is_transposed = false,
                        int depth_axis = -1) {
  Shape strides = StridesOf(shape);
  if (is_transposed) {
    std::swap(shape.back(), shape[shape.size() - 2]);
    std::swap(strides.back(), strides[shape.size() - 2]);
  }
  return {argument, std::move(shape), std::move(strides), depth_axis};
}

// The part of the output that one call computes: whole matrices if it can be, else a near square.
Shape ChooseBlockShape(Shape shape, const MatMulJob& job) {
  constexpr int64_t kAlignment = 64;
  const auto max_elements =
      static_cast<int64_t>(job.threads * kMaxOneDnnFlopsPerThread) / (2 * job.k);
  const size_t row_axis = shape.size() - 2;
  for (size_t axis = 0; axis < row_axis; ++axis) {
    const int64_t fitting =
        std::max<int64_t>(max_elements / (ElementCount(shape) / shape[axis]), 1);
    shape[axis] = CeilDiv(shape[axis], CeilDiv(shape[axis], fitting));
  }
  std::array<int64_t, 2> part_counts = {1, 1};
  while (ElementCount(shape) > max_elements) {
    const size_t longer = shape.back() > shape[row_axis] ? 1 : 0;
    shape[row_axis + longer] =
        RoundUp(CeilDiv(longer == 0 ? job.m : job.n, ++part_counts[longer]), kAlignment);
  }
  return shape;
}

class BlockedMatMul {
 public:
  BlockedMatMul(const Graph& graph, const Node& node, const MatMulJob& job)
      : job_(job),
        shape_(graph.values[node.outputs[0]].shape),
        block_shape_(ChooseBlockShape(shape_, job)) {
    const int rank = static_cast<int>(shape_.size());
    Shape bias_shape(rank, 1);
    bias_shape.back() = job.n;
    operands_ = {DescribeOperand(DNNL_ARG_SRC, graph.values[node.inputs[0]].shape,
                                 job.matmul.transpose_a, rank - 1),
                 DescribeOperand(DNNL_ARG_WEIGHTS, graph.values[node.inputs[1]].shape,
                                 job.matmul.transpose_b, rank - 2),
                 DescribeOperand(DNNL_ARG_BIAS, bias_shape), DescribeOperand(DNNL_ARG_DST, shape_)};
  }

  // False if oneDNN has no fast primitive for some block.
  bool Compile() {
    std::vector<Shape> sizes = {block_shape_};
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      const int64_t remainder = shape_[axis] % block_shape_[axis];
      for (size_t i = remainder > 0 ? sizes.size() : 0; i-- > 0;) {
        sizes.emplace_back(Shape(sizes[i]))[axis] = remainder;
      }
    }
    for (const Shape& size : sizes) {
      std::optional<OneDnnPrimitive> primitive = CompileBlock(size);
      if (!primitive) return false;
      scratch_bytes_ = std::max(scratch_bytes_, primitive->scratch_bytes());
      primitives_.emplace_back(size, *std::move(primitive));
    }
    return true;
  }

  std::string name() const { return "onednn:matmul:" + primitives_[0].second.name(); }
  size_t scratch_bytes() const { return scratch_bytes_; }

  void operator()(const KernelArgs& args) const {
    Shape start(shape_.size(), 0);
    do {
      RunBlock(args, start);
    } while (AdvanceBlock(start) && !IsCancelled());
  }

 private:
  std::optional<OneDnnPrimitive> CompileBlock(const Shape& size) const {
    const auto get_layout = [&](const Operand& operand) -> dnnl::memory::desc {
      if (operand.argument == DNNL_ARG_BIAS && !job_.has_bias) return {};
      dnnl::memory::dims dims(operand.shape.begin(), operand.shape.end());
      for (int axis = 0; axis < dims.size(); ++axis) {
        if (operand.IsSplitAlong(axis)) dims[axis] = size[axis];
      }
      // The bias is dense in any block.
      const Shape strides = operand.argument == DNNL_ARG_BIAS ? StridesOf(dims) : operand.strides;
      return {dims, OneDnnType(job_.dtype), dnnl::memory::dims(strides.begin(), strides.end())};
    };
    return OneDnnPrimitive::Make(job_.threads, [&](const auto& engine, const auto& attributes) {
      const auto& [a, b, bias, c] = operands_;
      return dnnl::matmul::primitive_desc(engine, get_layout(a), get_layout(b), get_layout(bias),
                                          get_layout(c), attributes, true);
    });
  }

  bool AdvanceBlock(Shape& start) const {
    for (size_t axis = start.size(); axis-- > 0; start[axis] = 0) {
      if ((start[axis] += block_shape_[axis]) < shape_[axis]) return true;
    }
    return false;
  }

  void RunBlock(const KernelArgs& args, const Shape& start) const {
    const auto locate = [&](size_t index, const void* data) -> std::pair<int, const void*> {
      const Operand& operand = operands_[index];
      int64_t offset = 0;
      for (int axis = 0; data != nullptr && axis < start.size(); ++axis) {
        if (operand.IsSplitAlong(axis)) offset += start[axis] * operand.strides[axis];
      }
      return {operand.argument, static_cast<const std::byte*>(data) + offset * SizeOf(job_.dtype)};
    };
    Shape size = block_shape_;
    for (size_t axis = 0; axis < size.size(); ++axis) {
      size[axis] = std::min(size[axis], shape_[axis] - start[axis]);
    }
    std::ranges::find(primitives_, size, &SizedPrimitive::first)
        ->second.Run(
            {locate(0, args.inputs[0]), locate(1, args.inputs[1]),
             locate(2, job_.has_bias ? args.inputs[2] : nullptr), locate(3, args.outputs[0])},
            args.scratch);
  }

  using SizedPrimitive = std::pair<Shape, OneDnnPrimitive>;

  MatMulJob job_;
  Shape shape_;  // of the output
  Shape block_shape_;
  std::array<Operand, 4> operands_;
  std::vector<SizedPrimitive> primitives_;
  size_t scratch_bytes_ = 0;
};

}  // namespace

std::optional<Kernel> MakeOneDnnMatMul(const Graph& graph, const Node& node, const MatMulJob& job) {
  const auto is_too_large = [&](ValueId id) {
    return graph.values[id].elements() > kMaxOneDnnElements;
  };
  if (!OneDnnTakes(job.dtype) || CostOf(graph, node).flops < kMinOneDnnFlops ||
      job.k > kMaxOneDnnDepth || std::ranges::any_of(node.inputs, is_too_large) ||
      is_too_large(node.outputs[0])) {
    return std::nullopt;
  }
  BlockedMatMul matmul(graph, node, job);
  if (!matmul.Compile()) return std::nullopt;
  return Kernel{matmul.name(), matmul.scratch_bytes(), std::move(matmul)};
}

}  // namespace opwire::cpu
