#pragma once

#include "kernels/cpu/binder.h"

namespace opwire::cpu {

// x as [outer, length, inner], normalised along the middle axis.
struct SoftmaxPlan {
  SoftmaxPlan(const TensorDesc& x, int axis)
      : dtype(x.dtype),
        outer(ElementCount(absl::MakeConstSpan(x.shape).first(axis))),
        length(x.shape[axis]),
        inner(ElementCount(absl::MakeConstSpan(x.shape).subspan(axis + 1))) {}

  DType dtype;
  int64_t outer;
  int64_t length;
  int64_t inner;
  bool makes_y = false;   // the first output
  bool makes_dx = false;  // the last output
  int threads = 1;
  bool streams = false;
};

// Whether BindSoftmax takes this node. Rows too long for the cache do better as Maps and Reduces.
bool HasSoftmaxKernel(const Graph& graph, const Node& node);

// Softmax and SoftmaxGrad, from one pass where the gradient is known in time.
bool BindSoftmax(Binder& binder, const Node& node);

}  // namespace opwire::cpu
