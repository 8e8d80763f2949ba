#include "kernels/ir/geometry_queries.h"

#include <algorithm>
#include <variant>

namespace opwire {
namespace {

template <typename Geometry>
const Geometry* GetGeometry(const Node& node) {
  return std::visit(
      [](const auto& primitive) -> const Geometry* {
        if constexpr (requires { static_cast<const Geometry*>(&primitive.geometry); }) {
          return &primitive.geometry;
        }
        return nullptr;
      },
      node.primitive);
}

}  // namespace

const ConvGeometry* GetConvGeometry(const Node& node) { return GetGeometry<ConvGeometry>(node); }
const PoolGeometry* GetPoolGeometry(const Node& node) { return GetGeometry<PoolGeometry>(node); }

bool HasOneWholeWindow(const PoolGeometry& geometry) {
  return std::ranges::all_of(geometry.window.axes, [&](const WindowAxis& axis) {
    return axis.out == 1 && (geometry.adaptive ||
                             (axis.kernel == axis.in && axis.dilation == 1 && axis.pad_begin == 0));
  });
}

}  // namespace opwire
