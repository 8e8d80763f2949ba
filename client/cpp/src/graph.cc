#include "opwire/graph.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace opwire::client {

std::string Graph::Input(std::string name) {
  definition_.reset();
  return inputs_.emplace_back(std::move(name));
}

std::string Graph::Add(std::string op, std::vector<std::string> inputs, Attributes attrs) {
  std::string output = absl::StrCat(op, "#", nodes_.size());
  Add({.op = std::move(op),
       .inputs = std::move(inputs),
       .outputs = {output},
       .attrs = std::move(attrs)});
  return output;
}

void Graph::Add(Node node) {
  definition_.reset();
  nodes_.push_back(std::move(node));
}

void Graph::Output(std::string name) {
  definition_.reset();
  outputs_.push_back(std::move(name));
}

absl::StatusOr<std::vector<Tensor>> Graph::Bind(
    const std::map<std::string, Tensor>& tensors) const {
  std::vector<Tensor> ordered;
  for (const std::string& name : inputs_) {
    const auto found = tensors.find(name);
    if (found == tensors.end()) {
      return absl::InvalidArgumentError(absl::StrCat("no tensor is given for input '", name, "'"));
    }
    ordered.push_back(found->second);
  }
  if (tensors.size() == ordered.size()) return ordered;
  for (const auto& [name, tensor] : tensors) {
    if (std::ranges::find(inputs_, name) == inputs_.end()) {
      return absl::InvalidArgumentError(absl::StrCat("the graph has no input '", name, "'"));
    }
  }
  return ordered;
}

}  // namespace opwire::client
