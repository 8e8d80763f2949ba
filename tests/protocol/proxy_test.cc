// The C++ client behind a real nginx with default settings, which resets a stream after 1 MiB.
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/protocol/fixture.h"

namespace opwire::test {
namespace {

constexpr int64_t kElementCount = (64 << 10) / sizeof(float);
constexpr int kCallCount = 16;

class NginxTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(directory_.data()), nullptr);
    address_ = "unix:" + directory_ + "/nginx.sock";
    std::ofstream(directory_ + "/nginx.conf")
        << "daemon off; master_process off; pid nginx.pid; events {} http { access_log off;"
        << " client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;"
        << " uwsgi_temp_path uwsgi; scgi_temp_path scgi; server { listen " << address_
        << " http2; location / { grpc_pass grpc://" << server_.address() << "; } } }";
    const std::array<const char*, 8> arguments = {"nginx",      "-p", directory_.c_str(), "-c",
                                                  "nginx.conf", "-e", "error.log",        nullptr};
    const int error = posix_spawnp(&pid_, arguments[0], nullptr, nullptr,
                                   const_cast<char* const*>(arguments.data()), environ);
    if (error == ENOENT && std::getenv("CI") == nullptr) GTEST_SKIP() << "nginx is not installed";
    ASSERT_EQ(error, 0);
    ASSERT_TRUE(WaitUntil([&] { return client::Client(address_).Describe().ok(); }));
  }

  void TearDown() override {
    if (pid_ > 0) {
      kill(pid_, SIGKILL);
      waitpid(pid_, nullptr, 0);
    }
    std::filesystem::remove_all(directory_);
  }

  const std::string& address() const { return address_; }

 private:
  const ServerProcess server_{{.flags = {"--no-gpu"}}};
  std::string directory_ = testing::TempDir() + "opwire-XXXXXX";
  std::string address_;
  pid_t pid_ = 0;
};

void ExpectReluOfRamp(const absl::StatusOr<client::Result>& result, int seed) {
  ASSERT_EQ(result.status(), absl::OkStatus());
  EXPECT_TRUE(IsReluOfRamp(result->outputs.at(0), kElementCount, seed));
}

TEST_F(NginxTest, SequentialCallsSurviveResets) {
  client::Client client(address());
  const client::Tensor held = Must(client.Put(Vector({1})));
  for (int seed = 0; seed < 4 * kCallCount; ++seed) {
    ExpectReluOfRamp(client.Run("relu", {Ramp(kElementCount, seed)}), seed);
  }
  EXPECT_TRUE(Fails(client.Fetch(held), Code::kNotFound, "lost"));
}

TEST_F(NginxTest, PipelinedCallsSurviveResets) {
  client::Client client(address());
  std::vector<client::Future> futures;
  futures.reserve(kCallCount);
  for (int seed = 0; seed < kCallCount; ++seed) {
    futures.push_back(client.Submit("relu", {Ramp(kElementCount, seed)}));
  }
  for (int seed = 0; seed < kCallCount; ++seed) ExpectReluOfRamp(futures[seed].Get(), seed);
}

TEST_F(NginxTest, ConcurrentCallsSurviveResets) {
  client::Client client(address());
  std::array<std::jthread, kCallCount> threads;
  for (int seed = 0; seed < kCallCount; ++seed) {
    threads[seed] = std::jthread([&client, seed] {
      ExpectReluOfRamp(client.Run("relu", {Ramp(kElementCount, seed)}), seed);
    });
  }
}

TEST_F(NginxTest, ACallAboveTheLimitNamesTheLikelyCause) {
  EXPECT_TRUE(
      Fails(client::Client(address()).Run("relu", {Ramp(kMiB)}), Code::kUnavailable, "proxy"));
}

}  // namespace
}  // namespace opwire::test
