#pragma once

#include "kernels/ir/builder.h"

namespace opwire {

// The outputs of an Attention or AttentionGrad node, from matrix products and formulas. It takes
// the queries in blocks, so that only one block's weights exist at a time.
Values ExpandAttention(Builder& builder, const Node& node);
int64_t CountAttentionBlocks(const Graph& graph, const Node& node);

}  // namespace opwire
