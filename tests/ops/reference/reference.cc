#include "tests/ops/reference/reference.h"

#include <map>
#include <utility>
#include <variant>

#include "absl/functional/overload.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace opwire::test {

std::string ToString(const Case& call) {
  const auto list = [](const auto& values) {
    return absl::StrCat("[", absl::StrJoin(values, ","), "]");
  };
  const absl::Overload print{[](bool value) { return std::string(value ? "true" : "false"); },
                             [&]<typename T>(const std::vector<T>& values) { return list(values); },
                             [&](const client::Attribute::NestedInts& lists) {
                               std::vector<std::string> parts;
                               for (const Shape& values : lists) parts.push_back(list(values));
                               return list(parts);
                             },
                             [](client::Parameter value) { return absl::StrCat("$", value.index); },
                             [](const auto& value) { return absl::StrCat(value); }};
  std::string text = call.op;
  for (const Values& input : call.inputs) absl::StrAppend(&text, " ", list(input.shape));
  for (const auto& [name, attribute] : call.attrs) {
    absl::StrAppend(&text, " ", name, "=", std::visit(print, attribute.value()));
  }
  return text;
}

namespace reference {
namespace {

std::map<std::string, Op>& Registry() {
  static std::map<std::string, Op> ops;
  return ops;
}

}  // namespace

const client::Attribute::Value* Attrs::Find(Names names) const {
  for (const char* name : names) {
    if (const auto found = attrs_.find(name); found != attrs_.end()) return &found->second.value();
  }
  return nullptr;
}

bool Attrs::Flag(Names names, bool otherwise) const {
  const auto* value = Find(names);
  return value != nullptr ? std::get<bool>(*value) : otherwise;
}

double Attrs::Number(Names names, double otherwise) const {
  const auto* value = Find(names);
  if (const auto* whole = std::get_if<int64_t>(value)) return static_cast<double>(*whole);
  return value != nullptr ? std::get<double>(*value) : otherwise;
}

int64_t Attrs::Int(Names names, int64_t otherwise) const {
  const auto* value = Find(names);
  return value != nullptr ? std::get<int64_t>(*value) : otherwise;
}

std::string Attrs::Word(Names names, std::string_view otherwise) const {
  const auto* word = std::get_if<std::string>(Find(names));
  return absl::AsciiStrToLower(word != nullptr ? *word : otherwise);
}

Shape Attrs::Ints(Names names, int count, int64_t otherwise) const {
  if (const auto* list = std::get_if<Shape>(Find(names))) return *list;
  return Shape(count, Int(names, otherwise));  // NOLINT(modernize-return-braced-init-list)
}

int Attrs::ChannelAxis(int rank) const {
  return Word({"data_format", "data_layout"}, "nchw").ends_with('c') ? rank - 1 : 1;
}

Registration::Registration(std::initializer_list<const char*> names, const Op& op) {
  for (const char* name : names) Registry()[name] = op;
}

Evaluation Evaluate(const Case& call) {
  return Registry().at(call.op)(call.inputs, Attrs(call.attrs));
}

Op InEitherLayout(Op channel_first) {
  return [op = std::move(channel_first)](Inputs inputs, const Attrs& attrs) {
    const int rank = inputs[0].rank();
    const int channels = attrs.ChannelAxis(rank);
    inputs[0] = MoveAxis(inputs[0], channels, 1);
    Evaluation evaluation = op(inputs, attrs);
    for (Values& output : evaluation.outputs) {
      if (output.rank() == rank) output = MoveAxis(output, 1, channels);
    }
    evaluation.backward = [channels, backward = std::move(evaluation.backward)](const Values& dy) {
      std::vector<Values> grads = backward(MoveAxis(dy, channels, 1));
      grads[0] = MoveAxis(grads[0], 1, channels);
      return grads;
    };
    return evaluation;
  };
}

}  // namespace reference
}  // namespace opwire::test
