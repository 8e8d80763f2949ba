// How an op is defined: what it takes, and a function that turns one use of it into primitives.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kernels/core/error.h"
#include "kernels/ir/builder.h"
#include "kernels/ops/attributes.h"

namespace opwire {

// An input or an output.
struct Port {
  std::string_view name;
  bool differentiable = true;  // of the outputs, only the first may be
  bool optional = false;       // trailing inputs may be left out; an output may be absent
  bool repeated = false;       // the last input may stand for one or more
  // The inputs without this have one type, from the op's `types`.
  bool own_type = false;
};

enum class TypeSet : uint8_t { kFloat, kNumber, kInteger, kIntegerOrBool, kAny };

// One for each differentiable input, in order, with that input's type and shape.
using Gradients = Values;

// An op's results, and how to differentiate the first. The rule emits every gradient: whatever
// nobody asked for is dropped before it is compiled.
struct Lowered {
  Values outputs;
  std::function<Gradients(Builder& builder, const Value& dy)> gradient;
};

struct OpDef;

// One use of an op. The count and types of the inputs, and the names of the attributes, have been
// checked. Borrows everything.
struct OpCall {
  const OpDef& op;
  Builder& builder;
  absl::Span<const Value> inputs;
  AttrReader attrs;
  // The f64 values that an AttrParameter indexes.
  absl::Span<const Value> scalars;

  // An attribute with AttrDef::is_scalar, for arithmetic on `dtype`. A literal must lie within
  // `bound` of 0.
  Expr ReadScalar(std::string_view name, std::optional<double> fallback, DType dtype,
                  double bound = std::numeric_limits<double>::max()) const;

  // Refuses an input that is neither i32 nor i64.
  void CheckIndexType(size_t index) const;

  // Refuses an input. `expected` completes "expected ...".
  template <typename... Parts>
  [[noreturn]] void RejectInput(size_t index, const Parts&... expected) const;
};

struct OpDef {
  std::string_view name;
  std::string_view summary;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<AttrDef> attrs;
  // Sees types and shapes only. Refuses what is wrong; the caller adds the op's name.
  std::function<Lowered(const OpCall&)> lower;
  TypeSet types = TypeSet::kFloat;

  const Port& input(size_t index) const { return inputs[std::min(index, inputs.size() - 1)]; }
};

template <typename... Parts>
void OpCall::RejectInput(size_t index, const Parts&... expected) const {
  const Port& port = op.input(index);
  Refuse("input '", port.name, port.repeated ? absl::StrCat("[", index, "]") : "", "' is ",
         ToString(inputs[index]), "; expected ", expected...);
}

// An op from x to y.
OpDef UnaryOp(std::string_view name, std::string_view summary, Lowered (*lower)(const OpCall&),
              std::vector<AttrDef> attrs = {}, TypeSet types = TypeSet::kFloat);

// Refuses a wrong number of inputs.
void CheckInputCount(const OpDef& op, size_t count);

// Checks the inputs' types, then lowers.
Lowered Lower(const OpDef& op, Builder& builder, absl::Span<const Value> inputs, const Attrs& attrs,
              absl::Span<const Value> scalars = {});

}  // namespace opwire
