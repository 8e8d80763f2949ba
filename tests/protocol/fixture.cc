#include "tests/protocol/fixture.h"

#include <algorithm>

namespace opwire::test {
namespace {

float RampAt(int64_t i, int seed) {
  const auto hash = static_cast<uint32_t>(i + seed) * 2'654'435'761U;
  return static_cast<float>(static_cast<int32_t>(hash));
}

// The same server on any machine, so that an endless job is not over in a moment.
ServerOptions SmallServer(std::vector<std::string> flags) {
  return {std::move(flags), {{"OPWIRE_THREADS", "2"}, {"OPWIRE_NO_GPU", "1"}}};
}

}  // namespace

client::Tensor Vector(Floats values) {
  client::Shape shape = {std::ssize(values)};
  return {std::move(shape), std::move(values)};
}

Floats FloatsOf(const client::Tensor& tensor) {
  return {tensor.values<float>().begin(), tensor.values<float>().end()};
}

client::Tensor Ramp(int64_t count, int seed) {
  client::Tensor tensor = client::Tensor::Allocate(client::DType::kF32, {count});
  int64_t i = 0;
  for (float& value : tensor.mutable_values<float>()) value = RampAt(i++, seed);
  return tensor;
}

bool IsReluOfRamp(const client::Tensor& tensor, int64_t count, int seed) {
  int64_t i = 0;
  for (const float value : tensor.values<float>()) {
    if (value != std::max(RampAt(i++, seed), 0.0F)) return false;
  }
  return i == count && tensor.shape() == client::Shape{count};
}

client::Future SubmitEndlessJob(client::Client& client, const client::CallOptions& options) {
  client::Graph graph;
  std::string x = graph.Input("x");
  const std::string w = graph.Input("w");
  for (int i = 0; i < 2000; ++i) x = graph.Add("conv2d", {x, w}, {{"paddings", 7}});
  graph.Output(x);
  return client.Submit(graph,
                       {{{1, 32, 64, 64}, Floats(size_t{32} * 64 * 64)},
                        {{32, 32, 15, 15}, Floats(size_t{32} * 32 * 15 * 15)}},
                       options);
}

void Served::UseOwnServer(std::vector<std::string> flags) {
  own_.emplace(SmallServer(std::move(flags)));
}

const ServerProcess& Served::server() const {
  if (own_) return *own_;
  static const ServerProcess shared(SmallServer({}));
  return shared;
}

client::Client& Served::client() {
  if (!client_) client_.emplace(server().address());
  return *client_;
}

double Served::Memory(const std::string& use) const {
  return server().Metric("opwire_memory_bytes", {"use=\"" + use + "\""});
}

void Served::TearDown() {
  // The client's session is still open, so it must have freed all that the test dropped.
  EXPECT_TRUE(WaitUntil([&] { return Memory("working") + Memory("resident") == 0; }))
      << "working: " << Memory("working") << ", resident: " << Memory("resident");
  EXPECT_EQ(FloatsOf(Must(client().Run("relu", {Vector({-1, 2})})).outputs.at(0)), (Floats{0, 2}));
  client_.reset();
  EXPECT_TRUE(
      WaitUntil([&] { return Memory("sessions") + server().Metric("opwire_sessions") == 0; }));
}

}  // namespace opwire::test
