// Compares a real server with the reference. The environment says what to test:
//
//   OPWIRE_TEST_DEVICE        the device of every call; "cpu" by default
//   OPWIRE_TEST_SERVER_FLAGS  more flags for the server, between spaces
//   OPWIRE_TEST_DATA          the folder of cases.json
//   OPWIRE_TEST_SAMPLE        the percentage of calls and graphs to check; 100 by default
//
// If the server lacks that device, the tests are skipped and the program's exit status is 77.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "opwire/client.h"
#include "tests/ops/reference/reference.h"
#include "tests/ops/values.h"
#include "tests/support/server_process.h"

namespace opwire::test {

struct CheckOptions {
  bool gradients = true;
  // Also asks for the outputs alone, for each gradient alone, and for the op's vjp node.
  bool each_alone = false;
  // Otherwise a sample is sure to hold only an op's first call, in whatever type.
  bool is_sampled_in_each_type = true;
  // Seeded random numbers by default.
  std::optional<Values> output_grad;
  // The shared server's by default.
  client::Client* client = nullptr;
  // Gets the names of the kernels that ran. Such a check is in every sample.
  std::set<std::string>* kernels = nullptr;
};

std::vector<client::Tensor> InputsOf(const Case& call, DType dtype);

// All tests share one server.
class Conformance : public testing::Test {
 public:
  static std::string Device();
  static int GetSamplePercent();
  static ServerOptions ServerSettings();
  static client::Client& SharedClient();
  static const ServerProcess& SharedServer();

  // Rounds the inputs to `dtype`, and expects the reference's results within that type's bound.
  static void Check(const Case& call, DType dtype, const CheckOptions& options = {});
  static void CheckAllTypes(const Case& call, const CheckOptions& options = {});

  // Both set the device.
  static absl::StatusOr<client::Result> Call(const Case& call,
                                             const std::vector<client::Tensor>& inputs,
                                             client::CallOptions options,
                                             client::Client* client = nullptr);
  static absl::StatusOr<client::Result> Call(const Case& call, DType dtype,
                                             const client::CallOptions& options = {}) {
    return Call(call, InputsOf(call, dtype), options);
  }

 protected:
  void SetUp() override;
};

// The most that max|error| / max|reference| may be; 0 for integers.
double ErrorBound(DType dtype);

// Type, shape, NaNs and infinities agree exactly, and the rest within the bound.
testing::AssertionResult Matches(const client::Tensor& actual, const Values& expected, DType dtype);

// Under `data_format`, from a channel-first shape.
Shape InLayout(Shape shape, const std::string& data_format);

}  // namespace opwire::test
