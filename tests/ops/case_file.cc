#include "tests/ops/case_file.h"

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "tests/support/json_attributes.h"

namespace opwire::test {
namespace {

template <typename Make>
Case CaseOf(const ListedCase& listed, const Make& make) {
  Case call{.op = listed.op, .attrs = listed.attrs};
  for (const Shape& shape : listed.input_shapes)
    call.inputs.push_back(make(shape, static_cast<int>(call.inputs.size())));
  if (call.op == "batch_norm") {
    for (double& variance : call.inputs[4].data) variance = std::abs(variance);
  }
  return call;
}

}  // namespace

Case ListedCase::Filled() const { return CaseOf(*this, Fill); }

Case ListedCase::Randomised(Random& random) const {
  return CaseOf(*this, [&](const Shape& shape, int) { return random.Uniform(shape, -7, 7); });
}

std::vector<ListedCase> LoadCases(const std::string& list) {
  const char* folder = std::getenv("OPWIRE_TEST_DATA");
  const std::filesystem::path path =
      std::filesystem::path(folder != nullptr ? folder : OPWIRE_SOURCE_DATA) / "cases.json";
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path.string() + "; set OPWIRE_TEST_DATA");
  const nlohmann::json entries = nlohmann::json::parse(file).at(list);
  std::vector<ListedCase> cases;
  for (const nlohmann::json& entry : entries) {
    cases.push_back(
        {.name = absl::StrReplaceAll(entry.at("name").get<std::string>(), {{"-", "minus_"}}),
         .op = entry.at("op"),
         .input_shapes = entry.at("inputs"),
         .attrs = AttributesOf(entry.at("attrs")),
         .output_shape = entry.value("output_shape", Shape()),
         .output_digests = entry.value("output_digests", std::vector<double>()),
         .grad_digests = entry.value("grad_digests", std::vector<double>()),
         .message_names = entry.value("message_names", "")});
  }
  return cases;
}

}  // namespace opwire::test
