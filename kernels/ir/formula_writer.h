// Assembles a Formula over graph values, writing each input and each instruction only once.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kernels/ir/graph.h"

namespace opwire {

// Not thread-safe.
class FormulaWriter {
 public:
  // Stands for an input or an instruction, until Finish numbers the slots.
  using Handle = int;
  using Handles = absl::InlinedVector<Handle, kMaxFormulaResults>;

  struct Written {
    Formula formula;
    ValueIds inputs;
  };

  Handle Input(ValueId value);
  Handle Apply(Function function, absl::Span<const Handle> operands, double constant = 0);

  // Replays `formula` on `inputs`, and returns its results.
  Handles Inline(const Formula& formula, absl::Span<const Handle> inputs);

  // Keeps only what `results` need. Gives nothing if that is more than a formula can hold.
  std::optional<Written> Finish(DType working_type, absl::Span<const Handle> results) const;

 private:
  struct Entry {
    ValueId value = -1;  // of an input
    Function function = Function::kConstant;
    Handle operands[3] = {};
    double constant = 0;

    bool operator==(const Entry&) const = default;
  };

  Handle Intern(const Entry& entry);

  absl::InlinedVector<Entry, 16> entries_;
};

}  // namespace opwire
