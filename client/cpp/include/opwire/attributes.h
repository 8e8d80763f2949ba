// An op's attributes, written as {{"strides", 2}, {"paddings", {1, 0}}, {"data_format", "NHWC"}}.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace opwire::client {

// In place of a value: that element of each call's CallOptions::parameters.
struct Parameter {
  uint32_t index = 0;
};

class Attribute {
 public:
  using Ints = std::vector<int64_t>;
  using Floats = std::vector<double>;
  using NestedInts = std::vector<Ints>;
  using Value =
      std::variant<bool, int64_t, double, std::string, Ints, Floats, NestedInts, Parameter>;

  // NOLINTBEGIN(google-explicit-constructor): literals stand for attributes.
  Attribute() = default;
  Attribute(std::same_as<bool> auto value) : value_(value) {}
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Attribute(T value) : value_(static_cast<int64_t>(value)) {}
  Attribute(std::floating_point auto value) : value_(static_cast<double>(value)) {}
  Attribute(const char* value) : value_(std::string(value)) {}
  Attribute(std::string value) : value_(std::move(value)) {}
  Attribute(std::same_as<Parameter> auto value) : value_(value) {}
  Attribute(Ints values) : value_(std::move(values)) {}
  Attribute(Floats values) : value_(std::move(values)) {}
  Attribute(NestedInts values) : value_(std::move(values)) {}
  template <std::integral T>
  Attribute(std::initializer_list<T> values) : value_(Ints(values.begin(), values.end())) {}
  template <std::floating_point T>
  Attribute(std::initializer_list<T> values) : value_(Floats(values.begin(), values.end())) {}
  // NOLINTEND(google-explicit-constructor)

  const Value& value() const { return value_; }

 private:
  Value value_;
};

using Attributes = std::map<std::string, Attribute>;

}  // namespace opwire::client
