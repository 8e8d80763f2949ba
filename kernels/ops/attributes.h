// Attributes as a caller spells them, and the reader that checks them for an op.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/types/span.h"
#include "kernels/core/dtype.h"

namespace opwire {

using Ints = std::vector<int64_t>;

// Stands for a value that each call gives.
struct AttrParameter {
  uint32_t index = 0;

  bool operator==(const AttrParameter&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const AttrParameter& parameter) {
    return Hash::combine(std::move(hash), parameter.index);
  }
};

using AttrValue = std::variant<bool, int64_t, double, std::string, Ints, std::vector<double>,
                               std::vector<Ints>, AttrParameter>;

struct Attr {
  std::string name;
  AttrValue value;

  bool operator==(const Attr&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Attr& attr) {
    return Hash::combine(std::move(hash), attr.name, attr.value);
  }
};
using Attrs = std::vector<Attr>;

struct AttrDef {
  std::string_view name;
  std::string_view description;
  std::vector<std::string_view> aliases;
  // The op reads it with OpCall::ReadScalar, so one plan serves all values of a float parameter.
  bool is_scalar = false;
};

// Null if no definition has that name or alias.
const AttrDef* FindAttrDef(absl::Span<const AttrDef> defs, std::string_view name);

// Roughly the memory that they hold.
size_t EstimateFootprint(absl::Span<const AttrValue> values);

// False for NaN and for oversized values.
bool IsValidAttrValue(const AttrValue& value);

// Refuses unknown attributes, two spellings of one, NaN and oversized values.
void CheckAttrs(const Attrs& attrs, absl::Span<const AttrDef> defs);

// Reads checked attributes by their main names. A value of the wrong type or range is refused,
// and so is a missing one that has no `fallback`. Borrows its arguments.
class AttrReader {
 public:
  AttrReader(const Attrs& attrs, absl::Span<const AttrDef> defs) : attrs_(attrs), defs_(defs) {}

  const Attr* Find(std::string_view name) const;

  bool Bool(std::string_view name, bool fallback) const;
  int64_t Int(std::string_view name, std::optional<int64_t> fallback, int64_t low = INT64_MIN,
              int64_t high = INT64_MAX) const;
  // Any finite number, unless the bounds say otherwise.
  double Float(std::string_view name, std::optional<double> fallback, double low = -kLargest,
               double high = kLargest) const;
  // The position in `words` of the value, in any letter case. The first is the default.
  size_t Word(std::string_view name, absl::Span<const std::string_view> words) const;
  // An axis of a tensor of `rank`, which counts from the end if negative.
  int Axis(std::string_view name, std::optional<int64_t> fallback, int rank) const;

  DType Type(std::string_view name, std::optional<DType> fallback) const;

  // A lone number is a list of one.
  Ints IntList(std::string_view name, std::optional<Ints> fallback = std::nullopt) const;
  std::vector<double> FloatList(std::string_view name) const;
  // Distinct axes of a tensor of `rank`.
  Ints Axes(std::string_view name, std::optional<Ints> fallback, int rank) const;
  // `count` numbers from 1 to 2^31 - 1. One number stands for all of them.
  Ints PerAxis(std::string_view name, std::optional<int64_t> fallback, int count) const;

  // Refuses the attribute's value, or its absence. `expected` completes "expected ...".
  [[noreturn]] void Reject(std::string_view name, std::string_view expected) const;

 private:
  static constexpr double kLargest = 0x1.fffffffffffffp1023;

  const Attrs& attrs_;
  absl::Span<const AttrDef> defs_;
};

}  // namespace opwire
