// Servers that are absent, silent or dying, and servers that cannot start.
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <memory>
#include <stdexcept>

#include "tests/protocol/fixture.h"

namespace opwire::test {
namespace {

// A loopback port that refuses connections, or takes them and says nothing.
class DeadPort {
 public:
  explicit DeadPort(bool listening) {
    sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&loopback);
    socklen_t length = sizeof(loopback);
    if (bind(socket_, generic, length) != 0 || getsockname(socket_, generic, &length) != 0 ||
        (listening && listen(socket_, 8) != 0)) {
      throw std::runtime_error("cannot take a port");
    }
    address_ = "127.0.0.1:" + std::to_string(ntohs(loopback.sin_port));
  }
  ~DeadPort() { close(socket_); }

  const std::string& address() const { return address_; }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string address_;
};

TEST(Outage, AnAbsentServerIsNamed) {
  const DeadPort port(/*listening=*/false);
  client::Client client(port.address(), {.connect_timeout = absl::Hours(1)});
  EXPECT_TRUE(Fails(client.Run("relu", {Ramp(4)}), Code::kUnavailable, port.address()));
  EXPECT_TRUE(Fails(client.Submit("relu", {Ramp(kMiB)}).Get(), Code::kUnavailable, port.address()));
  EXPECT_TRUE(Fails(client.Describe(), Code::kUnavailable, port.address()));
}

TEST(Outage, ASilentServerIsGivenUp) {
  const DeadPort port(/*listening=*/true);
  client::Client client(port.address(), {.connect_timeout = absl::Milliseconds(100)});
  EXPECT_TRUE(Fails(client.Run("relu", {Ramp(4)}), Code::kUnavailable, "did not answer"));
  EXPECT_TRUE(Fails(client.Describe(), Code::kDeadlineExceeded, port.address()));
  client = client::Client(port.address(), {.connect_timeout = absl::Hours(1)});
  EXPECT_TRUE(Fails(client.Run("relu", {Ramp(4)}, {}, {.timeout = absl::Milliseconds(50)}),
                    Code::kDeadlineExceeded));
}

TEST(Outage, TimeoutsHoldWhileTheServerIsFrozen) {
  const ServerProcess server;
  client::Client client(server.address());
  const client::Tensor held = Must(client.Put(Vector({3})));
  kill(server.pid(), SIGSTOP);
  ASSERT_EQ(waitpid(server.pid(), nullptr, WUNTRACED), server.pid());
  for (const int64_t count : {int64_t{4}, kMiB / 4, 4 * kMiB}) {
    // The input goes with the call, while gRPC may still be sending it.
    const client::CallOptions options = {.keep = true, .timeout = absl::Milliseconds(50)};
    EXPECT_TRUE(Fails(client.Run("relu", {Ramp(count)}, {}, options), Code::kDeadlineExceeded));
  }
  const client::Future cancelled = client.Submit("relu", {held}, {}, {.keep = true});
  cancelled.Cancel();
  EXPECT_TRUE(Fails(cancelled.Get(), Code::kCancelled));
  kill(server.pid(), SIGCONT);
  EXPECT_EQ(FloatsOf(Must(client.Fetch(held))), Floats{3});
  held.Free();
  EXPECT_TRUE(
      WaitUntil([&] { return server.Metric("opwire_memory_bytes", {"use=\"resident\""}) == 0; }));
}

TEST(Outage, ADeadServerFailsItsCallsAndASuccessorIsUsed) {
  auto server = std::make_unique<ServerProcess>();
  const std::string address = server->address();
  client::Client busy(address, {.connect_timeout = absl::Milliseconds(500)}), idle(address);
  const client::Tensor lost = Must(busy.Put(Vector({1})));
  client::Graph graph;
  graph.Output(graph.Add("relu", {graph.Input("x")}));
  graph = Must(idle.Define(graph));
  const client::Future pending = SubmitEndlessJob(busy);
  server.reset();
  EXPECT_TRUE(Fails(pending.Get(), Code::kUnavailable, address));

  server = std::make_unique<ServerProcess>(ServerOptions{.flags = {"--listen", address}});
  // The new tensor has the id that the lost one had.
  const client::Tensor fresh = Must(busy.Put(Vector({2})));
  EXPECT_TRUE(Fails(busy.Fetch(lost), Code::kNotFound, "lost"));
  lost.Free();
  EXPECT_EQ(FloatsOf(Must(busy.Fetch(fresh))), Floats{2});
  EXPECT_EQ(FloatsOf(Must(idle.Run(graph, {Vector({-1})})).outputs.at(0)), Floats{0});
}

TEST(Outage, APortInUseIsAnError) {
  const ServerProcess first;
  for (const auto& [flag, address] :
       {std::pair{"--listen", first.address()}, {"--metrics-listen", first.metrics_address()}}) {
    try {
      const ServerProcess second({.flags = {flag, address}});
      ADD_FAILURE() << "two servers share " << flag;
    } catch (const std::runtime_error& error) {
      EXPECT_TRUE(std::string_view(error.what()).ends_with("exit status 1")) << error.what();
    }
  }
}

TEST(Outage, SigtermEndsAServerThatHasAnIdleSession) {
  ServerProcess server;
  client::Client client(server.address());
  Must(client.Run("relu", {Ramp(4)}));
  EXPECT_EQ(server.Stop(SIGTERM), 0);
}

}  // namespace
}  // namespace opwire::test
