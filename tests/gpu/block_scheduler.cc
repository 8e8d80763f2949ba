#include "tests/gpu/block_scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

namespace opwire::test {
namespace {

constexpr int kWarpSize = 32;
constexpr int kMaxBlockSize = 1024;
constexpr size_t kMaxSharedBytes = 48 << 10;
constexpr size_t kStackBytes = 256 << 10;

enum class State : uint8_t { kReady, kAtShuffle, kAtBarrier, kDone };

using JumpBuffer = std::array<void*, 5>;

struct Fiber {
  JumpBuffer resume{};
  std::unique_ptr<std::byte[]> stack;
  State state = State::kDone;
  int lane_mask = 0;
  double sent = 0;
  double received = 0;
};

struct Scheduler {
  ThreadContext context{};
  KernelEntry* entry = nullptr;
  const void* arguments = nullptr;
  JumpBuffer resume{};
  std::array<Fiber, kMaxBlockSize> fibers;
  std::map<const void*, std::vector<std::byte>> shared_memory;

  Fiber& GetRunningFiber() { return fibers[context.thread_index.x]; }
};

[[noreturn]] void Abort(const char* reason) {
  std::fprintf(stderr, "emulated GPU: %s\n", reason);
  std::abort();
}

Scheduler& GetScheduler() {
  static auto* scheduler = new Scheduler;
  return *scheduler;
}

// swapcontext makes a system call, which would take most of the time.
[[gnu::noinline]] void Jump(JumpBuffer& to) { __builtin_longjmp(to.data(), 1); }
[[gnu::noinline]] void Switch(JumpBuffer& from, JumpBuffer& to) {
  if (__builtin_setjmp(from.data()) == 0) Jump(to);
}

void Yield(State state) {
  Scheduler& scheduler = GetScheduler();
  scheduler.GetRunningFiber().state = state;
  Switch(scheduler.GetRunningFiber().resume, scheduler.resume);
}

void RunFiber() {
  Scheduler& scheduler = GetScheduler();
  for (;; Yield(State::kDone)) scheduler.entry(&scheduler.context, scheduler.arguments);
}

[[gnu::noinline]] void Resume(Scheduler& scheduler, int thread) {
  scheduler.context.thread_index.x = thread;
  Fiber& fiber = scheduler.fibers[thread];
  if (fiber.stack) return Switch(scheduler.resume, fiber.resume);
  fiber.stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  makecontext(&start, RunFiber, 0);
  if (__builtin_setjmp(scheduler.resume.data()) == 0) setcontext(&start);
}

double ShuffleXor(double value, int lane_mask) {
  Fiber& fiber = GetScheduler().GetRunningFiber();
  fiber.sent = value;
  fiber.lane_mask = lane_mask;
  Yield(State::kAtShuffle);
  return fiber.received;
}

void* GetSharedMemory(const void* key, size_t bytes) {
  auto& objects = GetScheduler().shared_memory;
  const auto object = objects.try_emplace(key, bytes, std::byte{0xff}).first;
  size_t total_bytes = 0;
  for (const auto& [other, memory] : objects) total_bytes += memory.size();
  if (total_bytes > kMaxSharedBytes) Abort("a block uses more than 48 KiB of shared memory");
  return object->second.data();
}

State GetCommonState(std::span<const Fiber> fibers) {
  const State state = fibers[0].state;
  if (std::ranges::count(fibers, state, &Fiber::state) != std::ssize(fibers)) {
    Abort("only some threads reached a barrier or a shuffle");
  }
  return state;
}

void RunWarp(Scheduler& scheduler, int first_thread, bool is_reversed) {
  const std::span warp(&scheduler.fibers[first_thread], kWarpSize);
  for (;;) {
    for (int i = 0; i < kWarpSize; ++i) {
      Resume(scheduler, first_thread + (is_reversed ? kWarpSize - 1 - i : i));
    }
    if (GetCommonState(warp) != State::kAtShuffle) return;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      warp[lane].received = warp[lane ^ warp[lane].lane_mask].sent;
    }
  }
}

}  // namespace

void RunKernel(KernelEntry* entry, const void* arguments, uint32_t block_count, int block_size,
               bool is_reversed) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Scheduler& scheduler = GetScheduler();
  scheduler.entry = entry;
  scheduler.arguments = arguments;
  scheduler.context = {.sync_block = [] { Yield(State::kAtBarrier); },
                       .shuffle_xor = ShuffleXor,
                       .get_shared_memory = GetSharedMemory};
  for (uint32_t block = 0; block < block_count; ++block) {
    scheduler.context.block_index = is_reversed ? block_count - 1 - block : block;
    scheduler.shared_memory.clear();
    do {
      for (int first = 0; first < block_size; first += kWarpSize) {
        RunWarp(scheduler, is_reversed ? block_size - kWarpSize - first : first, is_reversed);
      }
    } while (GetCommonState(std::span(scheduler.fibers).first(block_size)) != State::kDone);
  }
}

}  // namespace opwire::test
