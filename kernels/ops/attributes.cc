#include "kernels/ops/attributes.h"

#include <algorithm>
#include <cmath>

#include "absl/functional/overload.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "kernels/core/error.h"
#include "kernels/core/tensor_desc.h"
#include "kernels/core/text.h"

namespace opwire {
namespace {

constexpr size_t kMaxAttrLength = 64;

// Paddle's choices of implementation, which every op accepts and ignores.
constexpr std::string_view kHints[] = {"use_cudnn", "use_onednn", "use_mkldnn",
                                       "exhaustive_search"};

bool Spells(const AttrDef& def, std::string_view name) {
  return def.name == name || std::ranges::count(def.aliases, name) > 0;
}

void AppendFloat(std::string* text, double value) {
  const std::string digits = absl::StrCat(value);
  const bool looks_whole = digits.find_first_not_of("-0123456789") == std::string::npos;
  absl::StrAppend(text, digits, looks_whole ? ".0" : "");
}

std::string Show(const AttrValue& value) {
  return std::visit(
      absl::Overload{
          [](bool flag) { return std::string(flag ? "true" : "false"); },
          [](int64_t number) { return absl::StrCat(number); },
          [](double number) { return absl::StrJoin({number}, "", AppendFloat); },
          [](const std::string& text) { return Quote(text); },
          [](const AttrParameter& /*parameter*/) { return std::string("a float parameter"); },
          [](const Ints& list) { return ToString(list); },
          [](const std::vector<double>& list) {
            return absl::StrCat("[", absl::StrJoin(list, ", ", AppendFloat), "]");
          },
          [](const std::vector<Ints>& lists) {
            const auto append = [](std::string* text, const Ints& list) {
              *text += ToString(list);
            };
            return absl::StrCat("[", absl::StrJoin(lists, ", ", append), "]");
          }},
      value);
}

template <typename T>
bool IsSound(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return !std::isnan(value);
  } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, AttrParameter>) {
    return true;
  } else {
    return value.size() <= kMaxAttrLength &&
           std::ranges::all_of(value, [](const auto& item) { return IsSound(item); });
  }
}

[[noreturn]] void RefuseUnknown(std::string_view name, absl::Span<const AttrDef> defs) {
  if (defs.empty()) Refuse("unknown attribute ", Quote(name), "; this op has none");
  std::vector<std::string_view> names;
  for (const AttrDef& def : defs) names.push_back(def.name);
  const std::string valid = absl::StrJoin(names, ", ");
  for (const AttrDef& def : defs) names.insert(names.end(), def.aliases.begin(), def.aliases.end());
  Refuse("unknown attribute ", Quote(name), " (valid: ", valid, ")", Suggest(name, names));
}

}  // namespace

const AttrDef* FindAttrDef(absl::Span<const AttrDef> defs, std::string_view name) {
  const auto* def =
      std::ranges::find_if(defs, [&](const AttrDef& each) { return Spells(each, name); });
  return def == defs.end() ? nullptr : def;
}

size_t EstimateFootprint(absl::Span<const AttrValue> values) {
  const auto count_bytes = []<typename T>(this auto self, const T& value) -> size_t {
    size_t bytes = sizeof value;
    if constexpr (std::ranges::range<T>) {
      for (const auto& item : value) bytes += self(item);
    }
    return bytes;
  };
  size_t bytes = values.size() * sizeof(AttrValue);
  for (const AttrValue& value : values) bytes += std::visit(count_bytes, value);
  return bytes;
}

bool IsValidAttrValue(const AttrValue& value) {
  return std::visit([](const auto& alternative) { return IsSound(alternative); }, value);
}

void CheckAttrs(const Attrs& attrs, absl::Span<const AttrDef> defs) {
  std::vector<const Attr*> given(defs.size());
  for (const Attr& attr : attrs) {
    if (!IsValidAttrValue(attr.value)) {
      Refuse("attribute ", Quote(attr.name), " holds NaN, or is longer than the limit of ",
             kMaxAttrLength);
    }
    if (std::ranges::count(kHints, attr.name) > 0) {
      if (std::holds_alternative<bool>(attr.value)) continue;
      Refuse("attribute ", Quote(attr.name), " is ", Show(attr.value), "; expected true or false");
    }
    const AttrDef* def = FindAttrDef(defs, attr.name);
    if (def == nullptr) RefuseUnknown(attr.name, defs);
    if (const Attr* other = std::exchange(given[def - defs.begin()], &attr)) {
      Refuse(Quote(other->name), " (", Show(other->value), ") and ", Quote(attr.name), " (",
             Show(attr.value), ") are two spellings of one attribute; give only one");
    }
  }
}

const Attr* AttrReader::Find(std::string_view name) const {
  const auto* def = std::ranges::find(defs_, name, &AttrDef::name);
  if (def == defs_.end()) return nullptr;
  const auto attr =
      std::ranges::find_if(attrs_, [&](const Attr& each) { return Spells(*def, each.name); });
  return attr == attrs_.end() ? nullptr : &*attr;
}

void AttrReader::Reject(std::string_view name, std::string_view expected) const {
  const Attr* attr = Find(name);
  Refuse("attribute ", Quote(attr != nullptr ? attr->name : name), " is ",
         attr != nullptr ? Show(attr->value) : "missing", "; expected ", expected);
}

bool AttrReader::Bool(std::string_view name, bool fallback) const {
  const Attr* attr = Find(name);
  if (attr == nullptr) return fallback;
  if (const auto* flag = std::get_if<bool>(&attr->value)) return *flag;
  Reject(name, "true or false");
}

int64_t AttrReader::Int(std::string_view name, std::optional<int64_t> fallback, int64_t low,
                        int64_t high) const {
  const Attr* attr = Find(name);
  if (attr == nullptr && fallback) return *fallback;
  const auto* number = attr != nullptr ? std::get_if<int64_t>(&attr->value) : nullptr;
  if (number != nullptr && *number >= low && *number <= high) return *number;
  Reject(name, absl::StrCat("a whole number", low > INT64_MIN ? absl::StrCat(" from ", low) : "",
                            high < INT64_MAX ? absl::StrCat(" to ", high) : ""));
}

double AttrReader::Float(std::string_view name, std::optional<double> fallback, double low,
                         double high) const {
  const Attr* attr = Find(name);
  if (attr == nullptr && fallback) return *fallback;
  double number = std::nan("");
  if (attr != nullptr) {
    if (const auto* whole = std::get_if<int64_t>(&attr->value))
      number = static_cast<double>(*whole);
    if (const auto* real = std::get_if<double>(&attr->value)) number = *real;
  }
  if (number >= low && number <= high) return number;
  Reject(name, absl::StrCat(high == kLargest ? "a finite number" : "a number",
                            low > -kLargest ? absl::StrCat(" from ", low) : "",
                            high < kLargest ? absl::StrCat(" to ", high) : ""));
}

size_t AttrReader::Word(std::string_view name, absl::Span<const std::string_view> words) const {
  const Attr* attr = Find(name);
  if (attr == nullptr) return 0;
  const auto* text = std::get_if<std::string>(&attr->value);
  for (size_t i = 0; text != nullptr && i < words.size(); ++i) {
    if (absl::EqualsIgnoreCase(*text, words[i])) return i;
  }
  Reject(name, absl::StrCat("one of ", absl::StrJoin(words, ", ")));
}

DType AttrReader::Type(std::string_view name, std::optional<DType> fallback) const {
  // In the order of DType, with two spellings of each but the last.
  static constexpr std::string_view kNames[] = {
      "f64", "float64", "f32", "float32", "f16", "float16", "bf16", "bfloat16", "i32", "int32",
      "i64", "int64",   "u8",  "uint8",   "i16", "int16",   "i8",   "int8",     "bool"};
  if (Find(name) != nullptr) return static_cast<DType>(Word(name, kNames) / 2);
  if (!fallback) Reject(name, "a type, such as f32");
  return *fallback;
}

int AttrReader::Axis(std::string_view name, std::optional<int64_t> fallback, int rank) const {
  const int64_t axis = Int(name, fallback);
  if (axis < -rank || axis >= rank)
    Reject(name, absl::StrCat("an axis of a tensor of rank ", rank,
                              rank > 0 ? absl::StrCat(", from ", -rank, " to ", rank - 1) : ""));
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Ints AttrReader::IntList(std::string_view name, std::optional<Ints> fallback) const {
  if (const Attr* attr = Find(name)) {
    if (const auto* number = std::get_if<int64_t>(&attr->value)) return {*number};
    if (const auto* list = std::get_if<Ints>(&attr->value)) return *list;
  } else if (fallback) {
    return *std::move(fallback);
  }
  Reject(name, "a whole number or a list of them");
}

std::vector<double> AttrReader::FloatList(std::string_view name) const {
  if (const Attr* attr = Find(name)) {
    if (const auto* list = std::get_if<std::vector<double>>(&attr->value)) return *list;
    if (const auto* list = std::get_if<Ints>(&attr->value)) return {list->begin(), list->end()};
  }
  return {Float(name, std::nullopt)};
}

Ints AttrReader::Axes(std::string_view name, std::optional<Ints> fallback, int rank) const {
  Ints axes = IntList(name, std::move(fallback));
  std::vector<bool> seen(rank);
  for (int64_t& axis : axes) {
    if (axis < 0) axis += rank;
    if (axis < 0 || axis >= rank || seen[axis]) {
      Reject(name, absl::StrCat("distinct axes of a tensor of rank ", rank));
    }
    seen[axis] = true;
  }
  return axes;
}

Ints AttrReader::PerAxis(std::string_view name, std::optional<int64_t> fallback, int count) const {
  Ints list = IntList(name, fallback ? Ints{*fallback} : Ints{});
  if (list.size() == 1) list = Ints(count, list[0]);
  if (list.size() != count ||
      std::ranges::any_of(list, [](int64_t size) { return size < 1 || size > INT32_MAX; })) {
    Reject(name, absl::StrCat("one number, or a list of ", count, ", from 1 to ", INT32_MAX));
  }
  return list;
}

}  // namespace opwire
