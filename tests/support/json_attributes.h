// Attributes as cases.json and workloads.json write them.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <variant>

#include "absl/functional/overload.h"
#include "opwire/attributes.h"

namespace opwire::test {

inline client::Attribute AttributeOf(const nlohmann::json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  if (value.at(0).is_array()) return value.get<client::Attribute::NestedInts>();
  return value.get<client::Attribute::Ints>();
}

inline client::Attributes AttributesOf(const nlohmann::json& object) {
  client::Attributes attrs;
  for (const auto& [name, value] : object.items()) attrs[name] = AttributeOf(value);
  return attrs;
}

// The same value in another variant, such as the server's. JSON never gives a Parameter.
template <typename Variant>
Variant ConvertAttribute(const client::Attribute& attribute) {
  return std::visit(absl::Overload{[](client::Parameter /*parameter*/) { return Variant(); },
                                   [](const auto& value) { return Variant(value); }},
                    attribute.value());
}

}  // namespace opwire::test
