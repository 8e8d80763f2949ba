#include "tests/fuzz/mutator.h"

#include <google/protobuf/reflection.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "absl/strings/str_split.h"
#include "kernels/ops/registry.h"

namespace opwire::fuzz {
namespace {

using google::protobuf::DynamicCastMessage;
using google::protobuf::Message;
using Field = google::protobuf::FieldDescriptor;
using AttrMap = google::protobuf::Map<std::string, v1::Attribute>;

void Collect(Message& message, std::vector<Message*>& parts) {
  parts.push_back(&message);
  const auto& reflection = *message.GetReflection();
  std::vector<const Field*> fields;
  reflection.ListFields(message, &fields);
  for (const Field* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) Collect(*reflection.MutableMessage(&message, field), parts);
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      Collect(*reflection.MutableRepeatedMessage(&message, field, i), parts);
    }
  }
}

class Mutator {
 public:
  Mutator(Script& script, unsigned int seed) : script_(script), random_(seed) {
    Collect(script.message(), parts_);
  }

  void Mutate() {
    const size_t choice = Below(32);
    if (choice < 6) return ChangeSizeEverywhere();
    if (choice < 8) return ChangeTypeEverywhere();
    if (choice < 13) return SetAnyAttribute();
    if (choice < 17 && !All<v1::Graph>().empty()) return AddNode(*Pick(All<v1::Graph>()));
    if (choice == 17 && script_.mode != Mode::kExecute) {
      script_.mode = static_cast<Mode>(1 + Below(kModeCount - 1));
      return;
    }
    ChangeField(*Pick(parts_));
  }

  void Cross(Script& donor) {
    std::vector<Message*> gifts;
    Collect(donor.message(), gifts);
    const Message& gift = *Pick(gifts);
    std::erase_if(parts_,
                  [&](auto* part) { return part->GetDescriptor() != gift.GetDescriptor(); });
    if (parts_.empty()) return Mutator(script_, random_()).Mutate();
    Message& part = *Pick(parts_);
    OneIn(2) ? part.CopyFrom(gift) : part.MergeFrom(gift);
    if (OneIn(8)) return;
    // Otherwise most sessions that have gained commands would end at the first of them.
    uint64_t id = 0;
    for (v1::Command& command : *script_.session.mutable_commands()) {
      if (!command.has_request()) continue;
      id = std::max(id + 1, command.request().id());
      command.mutable_request()->set_id(id);
    }
  }

 private:
  size_t Below(size_t bound) { return random_() % bound; }
  bool OneIn(size_t odds) { return Below(odds) == 0; }

  template <typename Range>
  std::ranges::range_value_t<Range> Pick(const Range& choices) {
    return choices[Below(std::size(choices))];
  }

  template <typename Type>
  std::vector<Type*> All() const {
    std::vector<Type*> found;
    for (Message* part : parts_) {
      if (auto* typed = DynamicCastMessage<Type>(part)) found.push_back(typed);
    }
    return found;
  }

  // Mostly small, and otherwise at the edge of a vector, a tile, a type or a limit.
  int64_t Integer() {
    if (!OneIn(3)) return static_cast<int64_t>(Below(OneIn(2) ? 4 : 10)) - (OneIn(8) ? 3 : 0);
    const uint64_t power = uint64_t{1}
                           << Pick(std::array{3,  4,  4,  5,  5,  6,  6,  7,  8,  10, 12,
                                              16, 20, 24, 30, 31, 31, 32, 39, 40, 62, 63});
    const uint64_t value = OneIn(4) ? Below(power) : power + Below(3) - 1;
    return static_cast<int64_t>(OneIn(10) ? -value : value);
  }

  double Real() {
    if (OneIn(2)) return static_cast<double>(Integer()) / Pick(std::array{1, 2, 10});
    return Pick(std::array<double, 10>{NAN, INFINITY, -INFINITY, -0.0, 1e-310, 1e-45, 1e-4, 1e-3,
                                       1e39, 1e308});
  }

  // An attribute's description names the words that it takes.
  std::string WordOf(const AttrDef& attr) {
    const std::vector<std::string> words =
        absl::StrSplit(attr.description, absl::ByAnyChar(" ,;.:()\"'"), absl::SkipEmpty());
    return Pick(words);
  }

  std::string Text(const Field& field) {
    if (field.name() == "op") return std::string(AnyOp().name);
    if (field.name() == "device") return Pick(std::array{"CPU", "auto", "gpu", "gpu:-1", "gpu:1"});
    if (field.type() == Field::TYPE_BYTES) {
      std::string bytes(size_t{1} << Below(5), '\0');
      for (char& byte : bytes) {
        byte = static_cast<char>(OneIn(2) ? Pick(std::array{0, 0, 1, 0x7f, 0xff}) : Below(256));
      }
      return bytes;
    }
    if (OneIn(8)) return Pick(std::array{"", "\n", "%s", "é€", "SAME"});
    if (OneIn(32)) return std::string(Below(400), 'x') + "€€€";
    return ValueName(Below(8));
  }

  static std::string ValueName(size_t number) { return absl::StrCat("v", number); }

  const OpDef& AnyOp() { return AllOps()[Below(AllOps().size())]; }

  void ChangeSizeEverywhere() {
    std::vector<int64_t*> sizes;
    for (v1::Tensor* tensor : All<v1::Tensor>()) {
      for (int64_t& size : *tensor->mutable_shape()) sizes.push_back(&size);
    }
    if (sizes.empty()) return;
    int64_t* chosen = Pick(sizes);
    const int64_t from = *chosen;
    const int64_t to = *chosen = Integer();
    if (OneIn(3)) return;
    for (v1::Attribute* attr : All<v1::Attribute>()) {
      if (attr->has_int_value() && attr->int_value() == from) attr->set_int_value(to);
    }
    for (int64_t* size : sizes) *size = *size == from ? to : *size;
  }

  void ChangeTypeEverywhere() {
    const auto dtype = static_cast<v1::DType>(1 + Below(OneIn(4) ? v1::DType_MAX : v1::BF16));
    for (v1::Tensor* tensor : All<v1::Tensor>()) {
      if (tensor->dtype() != v1::DTYPE_UNSPECIFIED && tensor->dtype() != v1::I64) {
        tensor->set_dtype(dtype);
      }
    }
  }

  void SetAnyAttribute() {
    std::vector<std::pair<std::string_view, AttrMap*>> uses;
    const auto add = [&](const auto& users) {
      for (auto* user : users) {
        if (!user->op().empty()) uses.emplace_back(user->op(), user->mutable_attrs());
      }
    };
    add(All<v1::ExecuteRequest>());
    add(All<v1::Run>());
    add(All<v1::Node>());
    if (uses.empty()) return;
    const auto [name, attrs] = Pick(uses);
    const auto op = std::ranges::find(AllOps(), name, &OpDef::name);
    if (op != AllOps().end()) SetAttribute(*op, *attrs);
  }

  void SetAttribute(const OpDef& op, AttrMap& attrs) {
    if (op.attrs.empty()) return;
    const AttrDef def = Pick(op.attrs);
    for (const std::string_view alias : def.aliases) attrs.erase(alias);
    attrs.erase(def.name);
    v1::Attribute& attr = attrs[def.aliases.empty() || !OneIn(4) ? def.name : Pick(def.aliases)];
    const size_t kind = Below(12);
    if (kind < 2) return attr.set_bool_value(OneIn(2));
    if (kind < 5) return attr.set_int_value(Integer());
    if (kind < 6) return attr.set_float_value(Real());
    if (kind < 8) return attr.set_string_value(WordOf(def));
    for (size_t count = Pick(std::array{1, 2, 2, 2, 3, 3, 4, 4, 6, 8}); count > 0; --count) {
      if (kind < 11) {
        attr.mutable_ints()->add_values(Integer());
      } else {
        attr.mutable_floats()->add_values(Real());
      }
    }
  }

  // It reads values that exist, and its result takes an output's place or joins them.
  void AddNode(v1::Graph& graph) {
    std::vector<std::string> values(graph.inputs().begin(), graph.inputs().end());
    for (const v1::Node& node : graph.nodes()) {
      values.insert(values.end(), node.outputs().begin(), node.outputs().end());
    }
    if (values.empty() || graph.outputs().empty()) return;
    const OpDef& op = AnyOp();
    v1::Node& node = *graph.add_nodes();
    node.set_op(op.name);
    for (const Port& port : op.inputs) {
      if (port.optional) break;
      node.add_inputs(node.inputs().empty() && OneIn(2) ? graph.outputs(0) : Pick(values));
      if (port.repeated) node.add_inputs(Pick(values));
    }
    if (OneIn(2)) SetAttribute(op, *node.mutable_attrs());
    node.add_outputs(ValueName(values.size()));
    *(OneIn(4) ? graph.add_outputs() : graph.mutable_outputs(0)) = node.outputs(0);
  }

  void ChangeField(Message& message) {
    const auto& type = *message.GetDescriptor();
    const auto& reflection = *message.GetReflection();
    std::vector<const Field*> present;
    reflection.ListFields(message, &present);
    const Field* field = present.empty() || OneIn(2)
                             ? type.field(static_cast<int>(Below(type.field_count())))
                             : Pick(present);
    if (OneIn(12)) return reflection.ClearField(&message, field);
    if (!field->is_repeated()) return Put(message, *field);

    const int size = reflection.FieldSize(message, field);
    const auto any = [&] { return static_cast<int>(Below(size)); };
    const size_t choice = size == 0 ? 0 : Below(5);
    if (choice < 3) Put(message, *field);
    if (choice == 0) return;
    const int last = reflection.FieldSize(message, field) - 1;
    reflection.SwapElements(&message, field, any(), last);
    if (choice < 4) reflection.RemoveLast(&message, field);
  }

  // Sets a singular field, or appends to a repeated one.
  void Put(Message& message, const Field& field) {
    using Reflection = google::protobuf::Reflection;
    const Reflection& reflection = *message.GetReflection();
    const auto put = [&](auto set, auto add, auto value) {
      (reflection.*(field.is_repeated() ? add : set))(&message, &field, value);
    };
    switch (field.cpp_type()) {
      case Field::CPPTYPE_INT64:
        return put(&Reflection::SetInt64, &Reflection::AddInt64, Integer());
      case Field::CPPTYPE_UINT64:
        return put(&Reflection::SetUInt64, &Reflection::AddUInt64, Integer());
      case Field::CPPTYPE_UINT32:
        return put(&Reflection::SetUInt32, &Reflection::AddUInt32, Integer());
      case Field::CPPTYPE_DOUBLE:
        return put(&Reflection::SetDouble, &Reflection::AddDouble, Real());
      case Field::CPPTYPE_BOOL:
        return reflection.SetBool(&message, &field, !reflection.GetBool(message, &field));
      case Field::CPPTYPE_ENUM:
        return reflection.SetEnumValue(&message, &field, static_cast<int>(Below(10)) - 1);
      case Field::CPPTYPE_STRING:
        return field.is_repeated() ? reflection.AddString(&message, &field, Text(field))
                                   : reflection.SetString(&message, &field, Text(field));
      default:
        break;
    }
    Message& child = field.is_repeated() ? *reflection.AddMessage(&message, &field)
                                         : *reflection.MutableMessage(&message, &field);
    if (field.is_repeated() && !OneIn(4)) {
      const int sibling = static_cast<int>(Below(reflection.FieldSize(message, &field)));
      child.CopyFrom(reflection.GetRepeatedMessage(message, &field, sibling));
    }
    ChangeField(child);
  }

  Script& script_;
  std::mt19937_64 random_;
  std::vector<Message*> parts_;
};

}  // namespace

void Mutate(Script& script, unsigned int seed) { Mutator(script, seed).Mutate(); }

void Cross(Script& script, Script& donor, unsigned int seed) { Mutator(script, seed).Cross(donor); }

}  // namespace opwire::fuzz
