#include "tests/ops/conformance.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

std::string Variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

// Empty if the server has the device.
std::string WhyDeviceIsMissing() {
  const client::Description server = Must(Conformance::SharedClient().Describe());
  const std::string device = Conformance::Device();
  const auto named = [&](const client::DeviceInfo& info) { return info.name.starts_with(device); };
  if (device == "auto" || std::ranges::any_of(server.devices, named)) return "";
  return absl::StrCat("the server has no device '", device, "': ", server.gpu_problem);
}

// The reference's answer for inputs that the type holds exactly.
struct Expected {
  Case call;
  std::vector<client::Tensor> inputs;
  client::Tensor output_grad;
  std::vector<Values> outputs, grads;
};

Expected Expect(Case call, DType dtype, const CheckOptions& options) {
  std::vector<client::Tensor> inputs = InputsOf(call, dtype);
  for (size_t i = 0; i < inputs.size(); ++i) call.inputs[i].data = FromTensor(inputs[i]).data;
  reference::Evaluation evaluation = reference::Evaluate(call);
  Expected expected{.call = std::move(call),
                    .inputs = std::move(inputs),
                    .outputs = std::move(evaluation.outputs)};
  if (options.gradients && evaluation.backward) {
    Values dy =
        options.output_grad ? *options.output_grad : Random(8).Uniform(expected.outputs[0].shape);
    dy.dtype = expected.outputs[0].dtype;
    expected.output_grad = ToTensor(dy, dtype);
    expected.grads = evaluation.backward(FromTensor(expected.output_grad));
  }
  return expected;
}

// Without `wrt`, asks for no gradients; if it is empty, for all.
void Compare(const Expected& expected, DType dtype, const std::optional<std::vector<uint32_t>>& wrt,
             const CheckOptions& check) {
  client::CallOptions options;
  if (wrt && expected.output_grad) options = {.output_grads = {expected.output_grad}, .wrt = *wrt};
  const bool differentiated = !options.output_grads.empty();
  SCOPED_TRACE(absl::StrCat(
      NameOf(dtype), " ", ToString(expected.call), differentiated ? "" : ", forward only",
      options.wrt.empty() ? "" : absl::StrCat(", gradient ", options.wrt[0], " alone")));
  const auto result = Conformance::Call(expected.call, expected.inputs, options, check.client);
  ASSERT_TRUE(result.ok()) << result.status();
  if (check.kernels != nullptr) check.kernels->insert_range(result->kernels);
  const std::string kernels = " by " + testing::PrintToString(result->kernels);
  if (Conformance::Device() != "auto") {
    EXPECT_TRUE(result->device.starts_with(Conformance::Device())) << "ran on " << result->device;
  }

  ASSERT_EQ(result->outputs.size(), expected.outputs.size());
  for (size_t i = 0; i < expected.outputs.size(); ++i) {
    EXPECT_TRUE(Matches(result->outputs[i], expected.outputs[i], expected.outputs[i].TypeIn(dtype)))
        << "output " << i << kernels;
  }
  ASSERT_EQ(result->grads.size(), differentiated ? expected.call.inputs.size() : 0);
  for (size_t i = 0; i < result->grads.size(); ++i) {
    if (i < expected.grads.size() && expected.grads[i].is_present() &&
        (options.wrt.empty() || options.wrt[0] == i)) {
      EXPECT_TRUE(
          Matches(result->grads[i], expected.grads[i], expected.call.inputs[i].TypeIn(dtype)))
          << "gradient " << i << kernels;
    } else {
      EXPECT_FALSE(result->grads[i]) << "gradient " << i << " was not asked for";
    }
  }
}

// The op and its vjp node, in one graph.
void CompareVjpNode(const Expected& expected, DType dtype, const CheckOptions& check) {
  const Case& call = expected.call;
  SCOPED_TRACE(absl::StrCat(NameOf(dtype), " ", ToString(call), ", as a vjp node"));
  client::Graph graph;
  client::Node node{.op = call.op, .attrs = call.attrs, .vjp = true};
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    node.inputs.push_back(graph.Input(absl::StrCat("x", i)));
    if (i < expected.grads.size() && expected.grads[i].is_present())
      node.outputs.push_back(absl::StrCat("dx", i));
  }
  graph.Output(graph.Add(call.op, node.inputs, call.attrs));
  node.inputs.push_back(graph.Input("dy"));
  graph.Add(node);
  for (const std::string& name : node.outputs) graph.Output(name);
  std::vector<client::Tensor> inputs = expected.inputs;
  inputs.push_back(expected.output_grad);
  client::Client& client = check.client != nullptr ? *check.client : Conformance::SharedClient();
  const auto result = client.Run(graph, inputs, {.device = Conformance::Device()});
  ASSERT_TRUE(result.ok()) << result.status();
  auto output = result->outputs.begin();
  EXPECT_TRUE(Matches(*output++, expected.outputs[0], expected.outputs[0].TypeIn(dtype)));
  for (size_t i = 0; i < expected.grads.size(); ++i) {
    if (!expected.grads[i].is_present()) continue;
    EXPECT_TRUE(Matches(*output++, expected.grads[i], call.inputs[i].TypeIn(dtype)))
        << "input " << i;
  }
}

void Compare(const Expected& expected, DType dtype, const CheckOptions& options) {
  Compare(expected, dtype, std::vector<uint32_t>(), options);
  if (!options.each_alone || expected.grads.empty()) return;
  Compare(expected, dtype, std::nullopt, options);
  for (uint32_t i = 0; i < expected.grads.size(); ++i) {
    if (expected.grads[i].is_present()) Compare(expected, dtype, std::vector{i}, options);
  }
  if (Conformance::GetSamplePercent() == 100) CompareVjpNode(expected, dtype, options);
}

// The first call of each op in each type, and a seeded share of the rest.
bool IsSampled(const Case& call, DType dtype, const CheckOptions& options) {
  static std::set<std::pair<std::string, DType>> seen;
  static std::minstd_rand random(GTEST_FLAG_GET(random_seed));
  return seen.emplace(call.op, options.is_sampled_in_each_type ? dtype : DType::kNone).second ||
         random() % 100 < Conformance::GetSamplePercent();
}

}  // namespace

int Conformance::GetSamplePercent() { return std::stoi(Variable("OPWIRE_TEST_SAMPLE", "100")); }

std::string Conformance::Device() { return Variable("OPWIRE_TEST_DEVICE", "cpu"); }

ServerOptions Conformance::ServerSettings() {
  return {.flags =
              absl::StrSplit(Variable("OPWIRE_TEST_SERVER_FLAGS", ""), ' ', absl::SkipEmpty())};
}

const ServerProcess& Conformance::SharedServer() {
  static const ServerProcess server(ServerSettings());
  return server;
}

client::Client& Conformance::SharedClient() {
  static client::Client client(SharedServer().address());
  return client;
}

void Conformance::SetUp() {
  static const std::string missing = WhyDeviceIsMissing();
  // A GPU that gives wrong answers is a failure, not an absence.
  ASSERT_EQ(missing.find("self-check failed"), std::string::npos) << missing;
  if (!missing.empty()) GTEST_SKIP() << missing;
}

std::vector<client::Tensor> InputsOf(const Case& call, DType dtype) {
  std::vector<client::Tensor> inputs;
  inputs.reserve(call.inputs.size());
  for (const Values& input : call.inputs) inputs.push_back(ToTensor(input, dtype));
  return inputs;
}

absl::StatusOr<client::Result> Conformance::Call(const Case& call,
                                                 const std::vector<client::Tensor>& inputs,
                                                 client::CallOptions options,
                                                 client::Client* client) {
  options.device = Device();
  return (client != nullptr ? *client : SharedClient()).Run(call.op, inputs, call.attrs, options);
}

void Conformance::Check(const Case& call, DType dtype, const CheckOptions& options) {
  if (options.kernels != nullptr || IsSampled(call, dtype, options))
    Compare(Expect(call, dtype, options), dtype, options);
}

void Conformance::CheckAllTypes(const Case& call, const CheckOptions& options) {
  for (const DType dtype : kComputeTypes) Check(call, dtype, options);
}

double ErrorBound(DType dtype) {
  switch (dtype) {
    case DType::kF64:
      return 1e-11;
    case DType::kF32:
      return 5e-5;
    case DType::kF16:
      return 2e-3;
    case DType::kBF16:
      return 1.2e-2;
    default:
      return 0;
  }
}

testing::AssertionResult Matches(const client::Tensor& actual, const Values& expected,
                                 DType dtype) {
  const Values got = actual ? FromTensor(actual) : Values();
  if (actual.dtype() != dtype || got.shape != expected.shape || got.size() != expected.size()) {
    return testing::AssertionFailure() << "got " << ToString(actual) << ", wanted "
                                       << ToString(client::Tensor(dtype, expected.shape));
  }
  double largest = 0;
  for (const double value : expected.data)
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  const double allowed = largest * ErrorBound(dtype);
  for (int64_t i = 0; i < got.size(); ++i) {
    const double have = got.data[i], want = expected.data[i];
    if (have == want || std::abs(have - want) <= allowed || (std::isnan(have) && std::isnan(want)))
      continue;
    // A result that is too large, or too small, for the type can do no better than this.
    if (have == Rounded({{}, {want}}, dtype).data[0]) continue;
    return testing::AssertionFailure() << "element " << i << " of " << ToString(actual) << " is "
                                       << have << ", not " << want << " within " << allowed;
  }
  return testing::AssertionSuccess();
}

Shape InLayout(Shape shape, const std::string& data_format) {
  if (data_format.ends_with('C') || data_format.ends_with('c'))
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return shape;
}

}  // namespace opwire::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (RUN_ALL_TESTS() != 0) return 1;
  const bool skipped = testing::UnitTest::GetInstance()->skipped_test_count() > 0;
  return skipped && !opwire::test::WhyDeviceIsMissing().empty() ? 77 : 0;
}
