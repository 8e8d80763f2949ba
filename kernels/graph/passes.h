// Rewrites that keep a graph's meaning. Each takes time about linear in the graph's size.
#pragma once

#include "absl/functional/function_ref.h"
#include "kernels/ir/graph.h"

namespace opwire {

// Removes the nodes that no root needs, the unread outputs of Map and Reduce nodes, and unread
// optional outputs.
void RemoveDeadNodes(Graph& graph);

// Replaces each composite primitive with simpler ones, unless `is_bound` says that the back
// end has a kernel for that node.
void ExpandComposites(Graph& graph, absl::FunctionRef<bool(const Node&)> is_bound);

// Roughly how many nodes ExpandComposites can turn this one into.
int64_t EstimateExpandedNodeCount(const Graph& graph, const Node& node);

// Runs channel-first convolutions channel-last, which suits both oneDNN and cuDNN, and with them
// the nodes in between. The graph's inputs and outputs keep their layouts.
void MoveChannelsLast(Graph& graph);
size_t CountChannelFirstConvolutions(const Graph& graph);

// Moves each Map into the Maps and Reduces that read it, where that saves memory traffic. A 16-bit
// value that is no longer stored is still rounded, so no bit changes. Leaves dead nodes behind.
void InlineMaps(Graph& graph);

// InlineMaps, and then merges neighbours that read the same tensor into one node.
void FuseFormulas(Graph& graph);

}  // namespace opwire
