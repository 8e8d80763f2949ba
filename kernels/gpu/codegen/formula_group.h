// Gathers Map, Reduce and Moments nodes into groups, each of which becomes one kernel.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "kernels/gpu/templates/arguments.h"
#include "kernels/ir/graph.h"

namespace opwire::gpu {

// A graph value, and the axes of a group's domain along which it varies.
struct GroupOperand {
  ValueId id = -1;
  AxisSet axes = 0;
  bool is_iota = false;   // element i is i, so it is computed rather than loaded
  bool is_stored = true;  // of an output: whether anything outside the group reads it
};

struct GroupMember {
  enum class Role : uint8_t {
    kElement,    // a Map over the domain
    kReduction,  // along the reduced axes
    kResult,     // a Map over the kept axes
    kColumnSum,  // along the kept axes, in a row group
  };

  Role role = Role::kElement;
  Primitive primitive;
  absl::InlinedVector<GroupOperand, 4> inputs;
  absl::InlinedVector<GroupOperand, 2> outputs;

  // Null for Moments.
  const Formula* GetFormula() const;
  DType GetWorkingType(const Graph& graph) const;
};

struct FormulaGroup {
  Shape domain;  // not empty
  AxisSet reduced_axes = 0;
  // Whether work on the elements depends on a reduction, so that rows must stay in registers.
  bool is_row = false;
  std::vector<GroupMember> members;  // each after those that it reads from

  AxisSet GetAllAxes() const { return (AxisSet{1} << domain.size()) - 1; }
  AxisSet GetInnermostAxis() const { return AxisSet{1} << (domain.size() - 1); }
  int64_t CountElements(AxisSet axes) const;
};

using WorkItem = std::variant<Node, FormulaGroup>;

// The graph's work in a valid order, without Reshape nodes. In groups, `owners` (see FindOwners)
// replaces each value. Softmax and its gradient must have been expanded, and every Reduce must
// reduce an axis. Takes about linear time.
std::vector<WorkItem> GroupFormulas(const Graph& graph, const std::vector<ValueId>& owners);

// Whether a block's registers hold one of the rows that a Reduce or Moments node reduces.
bool FitsRowKernel(const Graph& graph, const Node& node);

// Sums each of `inputs`, whose shape is `domain`, into the matching output.
FormulaGroup MakeSumGroup(const Graph& graph, const ValueIds& inputs, const ValueIds& outputs,
                          Shape domain, AxisSet reduced_axes, double divisor = 1);

// Merges neighbouring axes that every operand treats alike.
void CollapseAxes(FormulaGroup& group);

}  // namespace opwire::gpu
