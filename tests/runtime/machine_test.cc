#include "server/runtime/machine.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace opwire {
namespace {

class MachineTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }

  const std::filesystem::path root_ = testing::TempDir() + "opwire-" + std::to_string(getpid());
};

TEST_F(MachineTest, TakesTheTightestLimitOfACgroupAndItsAncestors) {
  Write("proc/self/cgroup", "0::/pods/one\n");
  Write("sys/fs/cgroup/pods/memory.max", "268435456\n");
  Write("sys/fs/cgroup/pods/one/memory.max", "max\n");
  Write("sys/fs/cgroup/pods/one/cpu.max", "50000 100000\n");
  EXPECT_EQ(AvailableMemory(root_), 268435456);
  EXPECT_EQ(AvailableThreads(root_), 1);
}

TEST_F(MachineTest, ReadsVersionOneInsideAContainer) {
  Write("proc/self/cgroup", "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "134217728\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(AvailableMemory(root_), 134217728);
  EXPECT_EQ(AvailableThreads(root_), 1);
}

TEST_F(MachineTest, NoLimitLeavesTheWholeMachine) {
  const uint64_t memory = AvailableMemory(root_);
  const int threads = AvailableThreads(root_);
  Write("proc/self/cgroup", "0::/\n");
  Write("sys/fs/cgroup/memory.max", "max\n");
  Write("sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_EQ(AvailableMemory(root_), memory);
  EXPECT_EQ(AvailableThreads(root_), threads);
}

}  // namespace
}  // namespace opwire
