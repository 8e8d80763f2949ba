#include "server/runtime/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_split.h"

namespace opwire {
namespace {

// The folders of this process's cgroup and its ancestors, each of which may set a limit. Version 2
// has one tree; version 1 has one for each controller.
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root,
                                                 std::string_view controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string_view> controllers = absl::StrSplit(fields[1], ',');
    if (!fields[1].empty() && std::ranges::count(controllers, controller) == 0) continue;
    folders.push_back(root / "sys/fs/cgroup" / (fields[1].empty() ? "" : controller));
    for (const auto& part : std::filesystem::path(fields[2]).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

// The numbers that a file starts with. "max", which means no limit, is not one.
std::vector<int64_t> Numbers(const std::filesystem::path& path) {
  std::ifstream file(path);
  return {std::istream_iterator<int64_t>(file), {}};
}

}  // namespace

int AvailableThreads(const std::filesystem::path& root) {
  cpu_set_t mask;
  int64_t threads = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                                  : sysconf(_SC_NPROCESSORS_ONLN);
  for (const auto& folder : CgroupFolders(root, "cpu")) {
    std::vector<int64_t> quota;  // and its period
    for (const char* file : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      std::ranges::copy(Numbers(folder / file), std::back_inserter(quota));
    }
    if (quota.size() == 2 && quota[0] > 0 && quota[1] > 0) {
      threads = std::min(threads, std::max<int64_t>(quota[0] / quota[1], 1));
    }
  }
  return static_cast<int>(threads);
}

uint64_t AvailableMemory(const std::filesystem::path& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& folder : CgroupFolders(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      for (const int64_t limit : Numbers(folder / file)) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

}  // namespace opwire
