#include "kernels/gpu/module_cache.h"

#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "absl/time/clock.h"

namespace opwire::gpu {
namespace {

namespace fs = std::filesystem;

struct TextModule final : Module {
  explicit TextModule(std::string binary) : binary(std::move(binary)) {}
  void Launch(Stream& /*stream*/, uint32_t /*block_count*/,
              std::span<const std::byte> /*arguments*/) const override {}

  std::string binary;
};

class ModuleCacheTest : public testing::Test, public ModuleCompiler {
 protected:
  ModuleCacheTest() { fs::remove_all(options_.directory); }
  ~ModuleCacheTest() override {
    std::error_code ignored;
    fs::remove_all(options_.directory, ignored);
  }

  const std::string& identity() const override { return identity_; }
  std::string Compile(const ModuleSource& source) const override {
    const int running = ++running_;
    if (running > peak_running_) peak_running_ = running;
    absl::SleepFor(compile_time_);
    --running_;
    ++compile_count_;
    if (fails_) Fail(absl::StatusCode::kResourceExhausted, "no memory");
    return source.text + std::string(1000, '.');
  }
  ModulePtr Load(const ModuleSource& /*source*/, const std::string& binary) const override {
    return std::make_shared<TextModule>(binary);
  }

  // Gets modules `first` to `end`, checks them, and returns how many were compiled meanwhile.
  int Get(ModuleCache& cache, int first, int end) const {
    const int before = compile_count_;
    std::vector<ModuleSource> sources;
    for (int i = first; i < end; ++i) sources.push_back({.text = std::to_string(i)});
    for (const ModulePtr& module : cache.Get(*this, sources)) {
      EXPECT_EQ(static_cast<const TextModule&>(*module).binary,
                std::to_string(first++) + std::string(1000, '.'));
    }
    return compile_count_ - before;
  }
  int GetAfterRestart(int first, int end) const {
    ModuleCache cache(options_);
    return Get(cache, first, end);
  }

  KernelCacheOptions options_{.directory = fs::path(testing::TempDir()) /
                                           ("opwire-modules-" + std::to_string(getpid()))};
  std::string identity_ = "first";
  absl::Duration compile_time_;
  bool fails_ = false;
  mutable std::atomic<int> compile_count_ = 0;
  mutable std::atomic<int> running_ = 0;
  mutable std::atomic<int> peak_running_ = 0;
};

TEST_F(ModuleCacheTest, FindsModulesInMemoryAndThenOnDisk) {
  ModuleCache cache(options_);
  EXPECT_EQ(Get(cache, 0, 3), 3);
  EXPECT_EQ(Get(cache, 1, 4), 1);
  EXPECT_EQ(GetAfterRestart(0, 4), 0);
  EXPECT_EQ(options_.counters->misses, 4);
  EXPECT_EQ(options_.counters->memory_hits, 2);
  EXPECT_EQ(options_.counters->disk_hits, 4);
  EXPECT_GT(options_.counters->compile_seconds, 0);
  EXPECT_EQ(fs::status(options_.directory).permissions(), fs::perms::owner_all);
  identity_ = "second";
  EXPECT_EQ(Get(cache, 0, 4), 4);
}

TEST_F(ModuleCacheTest, CompilesEachOnceAndInParallelWithinTheThreadLimit) {
  options_.thread_count = 3;
  compile_time_ = absl::Milliseconds(20);
  ModuleCache cache(options_);
  {
    const std::jthread first([&] { Get(cache, 0, 12); });
    const std::jthread second([&] { Get(cache, 6, 18); });
  }
  EXPECT_EQ(compile_count_, 18);
  EXPECT_GT(peak_running_, 1);
  EXPECT_LE(peak_running_, 3);
}

TEST_F(ModuleCacheTest, DoesNotCacheAFailure) {
  ModuleCache cache(options_);
  fails_ = true;
  EXPECT_EQ(Guarded([&] { Get(cache, 0, 2); }).code(), absl::StatusCode::kResourceExhausted);
  fails_ = false;
  EXPECT_EQ(Get(cache, 0, 2), 2);
}

TEST_F(ModuleCacheTest, ReplacesFilesThatAreCutShortCorruptOrSwapped) {
  GetAfterRestart(0, 5);
  const std::vector<fs::path> files(fs::directory_iterator(options_.directory), {});
  ASSERT_EQ(files.size(), 5);
  fs::resize_file(files[0], 0);
  fs::resize_file(files[1], 500);
  std::fstream(files[2], std::ios::in | std::ios::out).seekp(300).put('x');
  fs::copy_file(files[4], files[3], fs::copy_options::overwrite_existing);
  EXPECT_EQ(GetAfterRestart(0, 5), 4);
  EXPECT_EQ(GetAfterRestart(0, 5), 0);
}

TEST_F(ModuleCacheTest, StaysWithinItsLimitsAndLeavesOtherFilesAlone) {
  options_.max_disk_bytes = 10'000;
  fs::create_directories(options_.directory);
  std::ofstream(options_.directory / "notes") << "mine";
  ModuleCache cache(options_, /*max_module_count=*/4);
  EXPECT_EQ(Get(cache, 0, 40), 40);
  uint64_t bytes = 0;
  for (const auto& file : fs::directory_iterator(options_.directory)) bytes += file.file_size();
  EXPECT_LE(bytes, 10'000);
  EXPECT_TRUE(fs::exists(options_.directory / "notes"));
  fs::remove_all(options_.directory);
  EXPECT_EQ(Get(cache, 36, 40), 0);
  EXPECT_EQ(Get(cache, 35, 36), 1);
}

TEST_F(ModuleCacheTest, AnUnwritableDirectoryOnlyDisablesTheDiskCache) {
  std::ofstream(options_.directory) << "a file, which even root cannot write into";
  ModuleCache cache(options_);
  EXPECT_EQ(Get(cache, 0, 3), 3);
  EXPECT_EQ(Get(cache, 0, 3), 0);
  EXPECT_EQ(GetAfterRestart(0, 3), 3);
}

}  // namespace
}  // namespace opwire::gpu
