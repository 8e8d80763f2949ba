// cases.json, from the folder $OPWIRE_TEST_DATA or else from the source tree.
#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "tests/ops/reference/reference.h"

namespace opwire::test {

struct ListedCase {
  std::string name;
  std::string op;
  std::vector<Shape> input_shapes;
  client::Attributes attrs;
  // Of a case that must pass.
  Shape output_shape;
  std::vector<double> output_digests, grad_digests;
  // Of one that must be refused.
  std::string message_names;

  // With the inputs that the digests come from.
  Case Filled() const;
  Case Randomised(Random& random) const;

  friend std::ostream& operator<<(std::ostream& out, const ListedCase& listed) {
    return out << listed.name;
  }
};

// `list` is "cases" or "refusals". Names are made fit to name tests.
std::vector<ListedCase> LoadCases(const std::string& list);

}  // namespace opwire::test
