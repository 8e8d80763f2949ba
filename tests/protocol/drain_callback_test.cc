// Client::OnDraining, against real servers.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <csignal>

#include "absl/synchronization/notification.h"
#include "tests/protocol/fixture.h"

namespace opwire::test {
namespace {

using client::Tensor;

constexpr absl::Duration kTimeout = absl::Seconds(20);

// A server that outlasts kTimeout unless its client ends the session.
ServerOptions MakeServerOptions() { return {{"--no-gpu", "--grace-period", "600"}}; }

double GetResidentBytes(const ServerProcess& server) {
  return server.Metric("opwire_memory_bytes", {"use=\"resident\""});
}

TEST(OnDraining, AnIdleClientRescuesItsTensorsAndMovesToAnotherServer) {
  std::array servers = {ServerProcess(MakeServerOptions()), ServerProcess(MakeServerOptions())};
  Tensor held;
  absl::StatusOr<Tensor> rescued;
  std::atomic<int> call_count = 0;
  client::Client client(servers[0].address() + "," + servers[1].address());
  held = Must(client.Put(Vector({1, 2})));
  client.OnDraining([&] {
    // The sum needs both tensors on one server.
    const Tensor joined = Must(client.Put(Vector({10, 20})));
    rescued = Must(client.Run("add", {held, joined})).outputs.at(0);
  });
  client.OnDraining([&] { ++call_count; });

  const size_t primary_index = GetResidentBytes(servers[0]) > 0 ? 0 : 1;
  kill(servers[primary_index].pid(), SIGTERM);
  ASSERT_TRUE(WaitUntil([&] { return absl::IsNotFound(client.Fetch(held).status()); }));
  ASSERT_EQ(call_count, 1);
  EXPECT_EQ(FloatsOf(Must(rescued)), (Floats{11, 22}));
  EXPECT_EQ(servers[primary_index].Stop(/*signal=*/0), 0);

  const Tensor moved = Must(client.Put(*rescued));
  EXPECT_GT(GetResidentBytes(servers[1 - primary_index]), 0);
  EXPECT_EQ(FloatsOf(Must(client.Fetch(moved))), (Floats{11, 22}));
  EXPECT_EQ(call_count, 1);
}

TEST(OnDraining, ACallbackMayRunStatelessCallsOnTheOnlyServer) {
  const ServerProcess server(MakeServerOptions());
  absl::StatusOr<client::Result> result;
  absl::Notification finished;
  client::Client client(server.address());
  client.OnDraining([&] {
    result = client.Run("relu", {Vector({-1, 2})});
    finished.Notify();
  });
  const Tensor held = Must(client.Put(Vector({1})));
  kill(server.pid(), SIGTERM);
  ASSERT_TRUE(finished.WaitForNotificationWithTimeout(kTimeout));
  EXPECT_EQ(FloatsOf(Must(result).outputs.at(0)), (Floats{0, 2}));
}

TEST(OnDraining, TheDestructorCancelsAndAwaitsARunningCallback) {
  const ServerProcess server(MakeServerOptions());
  absl::Status status;
  absl::Notification started;
  bool has_run_second_callback = false;
  {
    client::Client client(server.address());
    client.OnDraining([&] {
      const client::Future future = SubmitEndlessJob(client);
      started.Notify();
      status = future.Get().status();
    });
    client.OnDraining([&] { has_run_second_callback = true; });
    const Tensor held = Must(client.Put(Vector({1})));
    kill(server.pid(), SIGTERM);
    ASSERT_TRUE(started.WaitForNotificationWithTimeout(kTimeout));
  }
  EXPECT_TRUE(Fails(status, Code::kCancelled, "destroyed"));
  EXPECT_FALSE(has_run_second_callback);
}

}  // namespace
}  // namespace opwire::test
