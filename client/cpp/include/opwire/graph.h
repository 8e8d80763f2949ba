// Ops wired together by the names of their values, to run in one call.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "opwire/attributes.h"
#include "opwire/tensor.h"

namespace opwire::client {

class Definition;

struct Node {
  // For error messages. Defaults to the first output's name.
  std::string name;
  std::string op;
  std::vector<std::string> inputs;
  // Trailing outputs may be left unnamed.
  std::vector<std::string> outputs;
  Attributes attrs;
  // Gives the gradients of the op's differentiable inputs instead of its outputs. The last input is
  // then the gradient of its first output.
  bool vjp = false;
};

// The server checks it; types and shapes come from each call. Const methods are thread-safe.
class Graph {
 public:
  // Adds the next input, and returns its name.
  std::string Input(std::string name);

  // Adds a node, and returns the name that it made up for the first output.
  std::string Add(std::string op, std::vector<std::string> inputs, Attributes attrs = {});

  // Adds a node with names of your choice, as an op with several outputs needs.
  void Add(Node node);

  // Makes a value the next output.
  void Output(std::string name);

  // Puts named tensors in the order of the inputs, as a call takes them.
  absl::StatusOr<std::vector<Tensor>> Bind(const std::map<std::string, Tensor>& tensors) const;

  const std::vector<std::string>& inputs() const { return inputs_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<std::string>& outputs() const { return outputs_; }

 private:
  friend class Client;

  std::vector<std::string> inputs_;
  std::vector<Node> nodes_;
  std::vector<std::string> outputs_;
  // From Client::Define. Any change drops it.
  std::shared_ptr<Definition> definition_;
};

}  // namespace opwire::client
