// A plain f64 statement of every op, which shares nothing with the server. It takes valid calls
// only. To add ops, add a file to this folder that defines a Registration for each.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "opwire/attributes.h"
#include "tests/ops/values.h"

namespace opwire::test {

struct Case {
  std::string op;
  std::vector<Values> inputs;
  client::Attributes attrs;
};

// The op, its inputs' shapes and its attributes.
std::string ToString(const Case& call);

namespace reference {

// Each takes an attribute's spellings.
class Attrs {
 public:
  using Names = std::initializer_list<const char*>;

  explicit Attrs(const client::Attributes& attrs) : attrs_(attrs) {}

  const client::Attributes& all() const { return attrs_; }
  const client::Attribute::Value* Find(Names names) const;
  bool Flag(Names names, bool otherwise) const;
  double Number(Names names, double otherwise) const;
  int64_t Int(Names names, int64_t otherwise) const;
  // In lower case.
  std::string Word(Names names, std::string_view otherwise) const;
  // One number stands for `count` of them.
  Shape Ints(Names names, int count, int64_t otherwise) const;

  // Of a tensor of that rank.
  int ChannelAxis(int rank) const;

 private:
  const client::Attributes& attrs_;
};

struct Evaluation {
  std::vector<Values> outputs;
  // From the first output's gradient to those of the inputs, which are absent or left out for
  // inputs that have none. Empty for an op without gradients.
  std::function<std::vector<Values>(const Values&)> backward;
};

using Inputs = std::vector<Values>;
using Op = std::function<Evaluation(const Inputs&, const Attrs&)>;

struct Registration {
  Registration(std::initializer_list<const char*> names, const Op& op);
};

Evaluation Evaluate(const Case& call);

// Wraps an op that knows only channel-first data: its first input, and outputs of that rank.
Op InEitherLayout(Op channel_first);

}  // namespace reference
}  // namespace opwire::test
