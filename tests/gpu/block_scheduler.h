// Runs a kernel's blocks on the host, with a fiber for each thread.
#pragma once

#include <cstdint>

#include "tests/gpu/cuda_emulation.h"

namespace opwire::test {

using KernelEntry = void(const ThreadContext* context, const void* arguments);

// A warp runs until all of its threads wait at a barrier, and only then the next one, so a missing
// barrier shows in one of the two orders. Shared memory starts as NaN. A barrier or a shuffle that
// only some threads reach aborts the process, as does too much shared memory. Thread-safe, by
// running one kernel at a time.
void RunKernel(KernelEntry* entry, const void* arguments, uint32_t block_count, int block_size,
               bool is_reversed);

}  // namespace opwire::test
