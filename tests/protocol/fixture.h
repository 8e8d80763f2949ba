// What the protocol's tests share.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "opwire/client.h"
#include "tests/support/server_process.h"
#include "tests/support/status.h"

namespace opwire::test {

using Code = absl::StatusCode;
using Floats = std::vector<float>;

inline constexpr int64_t kMiB = int64_t{1} << 20;

client::Tensor Vector(Floats values);
Floats FloatsOf(const client::Tensor& tensor);

// `count` numbers of both signs that depend on their position and on `seed`.
client::Tensor Ramp(int64_t count, int seed = 0);
bool IsReluOfRamp(const client::Tensor& tensor, int64_t count, int seed = 0);

// Thousands of convolutions in a row: many seconds of work, which a server can drop between any
// two.
client::Future SubmitEndlessJob(client::Client& client, const client::CallOptions& options = {});

// Tests share one server, unless they ask for another. Each must leave its server with no memory in
// use, and able to serve.
class Served : public testing::Test {
 protected:
  // Before the first use of server() or client().
  void UseOwnServer(std::vector<std::string> flags);

  const ServerProcess& server() const;
  client::Client& client();

  // In bytes, such as for "resident".
  double Memory(const std::string& use) const;

  void TearDown() override;

 private:
  std::optional<ServerProcess> own_;
  std::optional<client::Client> client_;
};

}  // namespace opwire::test
