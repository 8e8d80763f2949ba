#include "kernels/ops/registry.h"
#include "kernels/ops/window.h"

namespace opwire {
namespace {

PoolGeometry ReadGeometry(const OpCall& call, int rank) {
  const AttrReader& attrs = call.attrs;
  const bool global = attrs.Bool("global_pooling", false);
  const bool adaptive = attrs.Bool("adaptive", false);
  const bool ceil_mode = attrs.Bool("ceil_mode", false);
  const Ints kernel =
      attrs.PerAxis("kernel_size", global ? std::optional<int64_t>(1) : std::nullopt, rank);

  const Window whole = WindowOver(call, rank);
  PoolGeometry pool{.window = whole, .exclusive = attrs.Bool("exclusive", true)};
  ReadSteps(attrs, kernel, pool.window);
  if (!global && !adaptive) {
    if (FitOutput(pool.window, ceil_mode)) return pool;
    attrs.Reject("kernel_size",
                 absl::StrCat("a window that, with its dilation, fits into the padded x, which is ",
                              ToString(call.inputs[0]), " before padding"));
  }

  // One window over everything is the adaptive window of a single output.
  pool = {.window = whole, .adaptive = true};
  for (int i = 0; i < rank; ++i) {
    WindowAxis& axis = AxesOf(pool.window)[i];
    if (adaptive) axis.out = global ? axis.in : kernel[i];
    if (axis.out > INT64_MAX / 2 / axis.in) attrs.Reject("kernel_size", "a smaller output size");
  }
  return pool;
}

Lowered LowerPool(const OpCall& call, int rank, bool with_indices) {
  const bool average = (with_indices ? call.attrs.Word("pooling_type", {"max"})
                                     : call.attrs.Word("pooling_type", {"max", "avg"})) == 1;
  const PoolGeometry pool = ReadGeometry(call, rank);
  const Value& x = call.inputs[0];
  const TensorDesc y{x.dtype, ShapeOf(pool.window, pool.window.channels, &WindowAxis::out)};
  CheckShape(y.shape);

  if (average && pool.adaptive && pool.window.OutPlane() == 1) {
    const auto cells = static_cast<double>(pool.window.InPlane());
    return {{call.builder.Sum(x, y, cells)},
            [=](Builder& b, const Value& dy) { return Gradients{b.Map(dy / cells, x)}; }};
  }
  if (average) {
    return {{call.builder.Emit(AvgPool{pool}, {x}, y)}, [=](Builder& b, const Value& dy) {
              return Gradients{b.Emit(AvgPoolGrad{pool}, {dy}, x)};
            }};
  }

  if (pool.window.InPlane() > INT32_MAX) {
    call.RejectInput(0, "at most ", INT32_MAX, " cells in a plane, since indices are i32");
  }
  Values outputs = call.builder.Emit(MaxPool{pool}, {x}, {y, {DType::kI32, y.shape}});
  const Value indices = outputs[1];
  if (!with_indices) outputs.pop_back();
  return {outputs, [=](Builder& b, const Value& dy) {
            return Gradients{b.Emit(MaxPoolGrad{pool}, {dy, indices}, x)};
          }};
}

OpDef PoolOp(std::string_view name, std::string_view summary, int rank, bool with_indices) {
  OpDef op{name,
           summary,
           {{"x"}},
           {{"y"}},
           WindowAttrs({
               {"kernel_size",
                "one number, or one for each axis; the output size if adaptive",
                {"ksize"}},
               {"pooling_type", with_indices ? "max" : "max (the default) or avg", {"pool_type"}},
               {"ceil_mode", "round the output size up; default false"},
               {"exclusive", "an average does not count padding; default true"},
               {"global_pooling", "one window covers the whole input; default false"},
               {"adaptive", "split the input into kernel_size windows; default false"},
           }),
           [=](const OpCall& call) { return LowerPool(call, rank, with_indices); }};
  if (with_indices) op.outputs.push_back({.name = "indices", .differentiable = false});
  return op;
}

}  // namespace

std::vector<OpDef> PoolingOps() {
  return {PoolOp("pool1d", "1-D max or average pooling", 1, false),
          PoolOp("pool2d", "2-D max or average pooling", 2, false),
          PoolOp("pool3d", "3-D max or average pooling", 3, false),
          PoolOp("max_pool1d_with_index", "1-D max pooling, with each maximum's offset", 1, true),
          PoolOp("max_pool2d_with_index", "2-D max pooling, with each maximum's offset", 2, true),
          PoolOp("max_pool3d_with_index", "3-D max pooling, with each maximum's offset", 3, true),
          PoolOp("max_pool2d_v2", "The same as max_pool2d_with_index", 2, true)};
}

}  // namespace opwire
