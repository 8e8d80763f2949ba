// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <filesystem>

namespace opwire {

// The smaller of the affinity mask and the cgroup's quota. `root` is where /proc and /sys are.
int AvailableThreads(const std::filesystem::path& root = "/");

// The smaller of physical memory and the cgroup's limit.
uint64_t AvailableMemory(const std::filesystem::path& root = "/");

}  // namespace opwire
