// A client as the server tells them apart: the unit among which the server's compute, queue and
// resident memory are shared out.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace opwire {

// Devices are numbered from the host, whose memory the CPU works in.
inline constexpr int kHost = 0;

// The most that one tenant may have of something whose total is `limit`, while other tenants have
// `others`. A lone tenant gets most of it, and there is always some left for a newcomer.
constexpr uint64_t FairShare(uint64_t limit, uint64_t others) {
  const uint64_t left = limit > others ? limit - others : 0;
  return left - left / 4;
}

// Shared by its sessions, and by the memory that it holds.
struct Tenant {
  Tenant(std::string name, size_t device_count)
      : name(std::move(name)), resident_bytes(device_count) {}

  const std::string name;  // empty unless the operator has configured it
  std::atomic<uint32_t> sessions = 0;
  std::vector<std::atomic<uint64_t>> resident_bytes;  // by device
};

}  // namespace opwire
