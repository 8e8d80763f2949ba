#include <algorithm>
#include <cmath>

#include "kernels/ops/registry.h"
#include "kernels/ops/window.h"

namespace opwire {
namespace {

// The resizing of one axis.
struct Stretch {
  int64_t in = 1;
  int64_t out = 1;
  ResampleGeometry geometry;
};

// Leaves in each `scale` the input cells that one output cell spans.
std::vector<Stretch> ReadSizes(const OpCall& call) {
  const AttrReader& attrs = call.attrs;
  const int rank = call.inputs[0].rank() - 2;
  if (rank < 1 || rank > kWindowAxes)
    call.RejectInput(0, "batch, channels and 1 to 3 spatial axes");
  Window window = WindowOver(call, rank);
  const bool sized = attrs.Find("size") != nullptr;
  if (sized == (attrs.Find("scale_factor") != nullptr)) {
    attrs.Reject("size", "exactly one of size and scale_factor");
  }
  const Ints sizes = attrs.PerAxis("size", 1, rank);
  std::vector<double> factors = sized ? std::vector<double>{1} : attrs.FloatList("scale_factor");
  if (factors.size() == 1) factors = std::vector<double>(rank, factors[0]);

  std::vector<Stretch> stretches;
  for (int i = 0; i < rank; ++i) {
    const int64_t in = AxesOf(window)[i].in;
    const auto cells = static_cast<double>(in);
    auto out = static_cast<double>(sizes[i]);
    if (!sized) out = factors.size() == rank ? std::floor(cells * factors[i]) : 0;
    if (out < 1 || out > INT32_MAX) {
      attrs.Reject("scale_factor", absl::StrCat("one number, or a list of ", rank,
                                                ", giving sizes from 1 to ", INT32_MAX));
    }
    stretches.push_back({in,
                         static_cast<int64_t>(out),
                         {.axis = i + (window.channel_last ? 1 : 2),
                          .scale = sized ? cells / out : 1 / factors[i]}});
  }
  return stretches;
}

std::vector<Stretch> ReadStretches(const OpCall& call) {
  const AttrReader& attrs = call.attrs;
  const size_t mode = attrs.Word(
      "mode", {"nearest", "nearest-exact", "linear", "bilinear", "trilinear", "cubic", "bicubic"});
  using Filter = ResampleGeometry::Filter;
  const bool blends = mode >= 2;
  const Filter blending_filter = mode >= 5 ? Filter::kCubic : Filter::kLinear;
  const bool align_corners = attrs.Bool("align_corners", false);
  const bool align_centres = attrs.Int("align_mode", 0, 0, 1) == 0;
  if (align_corners && !blends)
    attrs.Reject("align_corners", "false, unless the mode is linear or cubic");

  std::vector<Stretch> stretches = ReadSizes(call);
  std::erase_if(stretches, [](const Stretch& each) { return each.in == each.out; });
  for (auto& [in, out, geometry] : stretches) {
    geometry.filter = blends ? blending_filter : Filter::kNearest;
    if (!blends) {
      // Paddle and PyTorch choose the cell in single precision, whatever the tensor's type.
      geometry.scale = static_cast<float>(geometry.scale);
      geometry.shift = mode == 1 ? geometry.scale / 2 : 0;
    } else if (align_corners && in > 1 && out > 1) {
      geometry.scale = static_cast<double>(in - 1) / static_cast<double>(out - 1);
    } else if (!align_corners && align_centres) {
      geometry.shift = (geometry.scale - 1) / 2;
    }
  }
  // Shrinking first keeps what lies between the passes small. Among equals, inner axes cost most.
  std::ranges::reverse(stretches);
  std::ranges::stable_partition(stretches, [](const Stretch& each) { return each.out < each.in; });
  return stretches;
}

Lowered LowerInterpolate(const OpCall& call) {
  const std::vector<Stretch> stretches = ReadStretches(call);
  const DType dtype = call.inputs[0].dtype;
  Value y = call.inputs[0];
  for (const Stretch& each : stretches) {
    TensorDesc next{&each == &stretches.back() ? dtype : WorkingType(dtype), y.shape};
    next.shape[each.geometry.axis] = each.out;
    y = call.builder.Emit(Resample{each.geometry}, {y}, next);
  }
  return {{y}, [=](Builder& b, Value dy) {
            for (size_t i = stretches.size(); i-- > 0;) {
              TensorDesc next{i == 0 ? dtype : WorkingType(dtype), dy.shape};
              next.shape[stretches[i].geometry.axis] = stretches[i].in;
              dy = b.Emit(ResampleGrad{stretches[i].geometry}, {dy}, next);
            }
            return Gradients{dy};
          }};
}

}  // namespace

std::vector<OpDef> InterpolationOps() {
  return {UnaryOp(
      "interpolate", "Resizes 1 to 3 spatial axes", LowerInterpolate,
      {{"size", "the new sizes: one number, or one for each axis", {"out_shape"}},
       {"scale_factor", "in place of size: one number, or one for each axis", {"scale"}},
       {"mode",
        "nearest (the default), nearest-exact, linear (bilinear, trilinear) or cubic (bicubic)",
        {"interp_method"}},
       {"align_corners", "the first and last cells keep their places; default false"},
       {"align_mode", "otherwise, 0 (the default) aligns the outer edges and 1 the first cells"},
       DataFormatAttr()})};
}

}  // namespace opwire
