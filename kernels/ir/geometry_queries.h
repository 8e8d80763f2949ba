// Questions about convolution and pooling nodes that several back ends ask.
#pragma once

#include "kernels/ir/graph.h"

namespace opwire {

// Null unless the node is that kind of primitive, or a gradient of it.
const ConvGeometry* GetConvGeometry(const Node& node);
const PoolGeometry* GetPoolGeometry(const Node& node);

// Whether each plane is a single window without padding.
bool HasOneWholeWindow(const PoolGeometry& geometry);

}  // namespace opwire
