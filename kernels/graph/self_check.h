// A few small graphs that reach every kernel of a back end, in each type and layout.
#pragma once

#include <string>
#include <vector>

#include "kernels/graph/backend.h"
#include "kernels/ir/graph.h"

namespace opwire {

// Immutable. A wrong answer is thrown as an Error that names the kernel.
class SelfCheck {
 public:
  explicit SelfCheck(Backend& reference);

  void Run(Backend& backend) const;

 private:
  struct Trial {
    std::string name;
    Graph graph;
    std::vector<std::vector<double>> expected;  // by output
  };

  static void Compare(const Trial& trial, const std::vector<std::vector<double>>& outputs);

  std::vector<Trial> trials_;
};

}  // namespace opwire
