// Turns a graph's nodes into steps for the CPU.
#pragma once

#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "kernels/core/error.h"
#include "kernels/graph/kernel.h"
#include "kernels/ir/graph.h"

namespace opwire::cpu {

class Binder;

inline constexpr ValueId kNoValue = -1;

// Adds the steps that compute `node` and returns true, or changes nothing and returns false.
using BindFunction = bool (*)(Binder& binder, const Node& node);

// Every binding function, in order of preference.
absl::Span<const BindFunction> Bindings();

// The time that one thread takes, roughly.
double SingleThreadSeconds(const Cost& cost);

// The threads of one job.
struct Team {
  int threads = 1;
  // Shorter work stays on one thread, since waking the others would cost more than it saves.
  double min_seconds = 40e-6;
  // Work that moves this much leaves nothing useful in its share of the caches.
  double min_streamed_bytes = 8 << 20;
};

// What a binding function sees. Nodes are offered in the graph's order. Not thread-safe.
class Binder {
 public:
  // A node that none of `bindings` takes gets its portable kernel. With no bindings at all, the
  // graph is not optimised either, which gives a reference to test against.
  static std::shared_ptr<const Executable> Bind(Graph graph, const Team& team,
                                                absl::Span<const BindFunction> bindings);

  const Graph& graph() const { return graph_; }
  // A copy, because AddValue moves the originals.
  TensorDesc desc(ValueId id) const { return graph_.values[id]; }

  // The threads that a kernel should use: one, or the whole team.
  int ThreadsFor(const Cost& cost) const;
  int ThreadsFor(const Node& node) const { return ThreadsFor(CostOf(graph_, node)); }
  // Whether a kernel should write past the caches, which saves reading its outputs' memory first.
  bool Streams(const Cost& cost) const { return cost.bytes >= team_.min_streamed_bytes; }

  // Null for an input of the graph, and for an added value.
  const Node* MakerOf(ValueId id) const { return uses_[id].maker; }
  // Each once, in the graph's order. A Reshape counts as a reader.
  absl::Span<const Node* const> ReadersOf(ValueId id) const { return uses_[id].readers; }
  // Whether the value is needed after the last step.
  bool IsRoot(ValueId id) const { return uses_[id].is_root; }
  // Whether a step added now could read the value.
  bool IsReady(ValueId id) const;

  // Takes over a later node, which is then not offered. The caller's steps compute its outputs.
  void Cover(const Node& node) { covered_[&node - graph_.nodes.data()] = true; }
  // Takes the node on offer without adding steps. Whoever reads its outputs must then see to it.
  void Postpone(const Node& node) { covered_[&node - graph_.nodes.data()] = false; }
  // Whether a node has been offered or taken over.
  bool IsCovered(const Node& node) const { return covered_[&node - graph_.nodes.data()]; }

  // A temporary, to pass between steps.
  ValueId AddValue(TensorDesc desc);
  void AddStep(Step step);
  // A step with the node's own inputs and outputs.
  void AddStep(Kernel kernel, const Node& node) {
    AddStep({std::move(kernel), node.inputs, node.outputs});
  }

 private:
  struct Uses {
    const Node* maker = nullptr;
    std::vector<const Node*> readers;
    ValueId owner = 0;  // the value that this is a Reshape of, or itself
    bool is_root = false;
    bool is_ready = false;
  };

  Binder(Graph graph, const Team& team);

  Graph graph_;
  Team team_;
  std::vector<Uses> uses_;     // by value
  std::vector<bool> covered_;  // by node
  std::vector<Step> steps_;
};

}  // namespace opwire::cpu
