#pragma once

#include <cstring>

#include "kernels/core/host_pool.h"
#include "kernels/cpu/parallel.h"
#include "kernels/portable/portable.h"

namespace opwire::cpu {

// Does each piece of work before it returns. `pool` must outlive it.
class CpuStream : public PortableStream {
 public:
  explicit CpuStream(HostPool& pool) : pool_(pool) {}

  Memory Allocate(size_t bytes) override { return pool_.Allocate(bytes); }
  void Upload(void* device, const void* host, size_t bytes) override { Move(device, host, bytes); }
  void Download(void* host, const void* device, size_t bytes) override {
    Move(host, device, bytes);
  }

  void Launch(int function, int64_t count, const void* arguments) override {
    ParallelFor(launch_threads_, count, [&](int64_t begin, int64_t end, int) {
      RunOnHost(function, begin, end, arguments);
    });
  }
  void set_launch_threads(int threads) { launch_threads_ = threads; }

 private:
  static void Move(void* to, const void* from, size_t bytes) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  HostPool& pool_;
  int launch_threads_ = 1;
};

}  // namespace opwire::cpu
