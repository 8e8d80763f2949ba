// The prebuilt Abseil tells the thread sanitizer nothing, so every guarded access would be
// reported. These take the place of its exported functions, call them, and say what happened.
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"

namespace absl {
ABSL_NAMESPACE_BEGIN
namespace {

using synchronization_internal::KernelTimeout;

// Abseil's own definition of the function that calls this.
template <typename Signature>
[[gnu::noinline]] Signature* Original() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Signature*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// The sanitizer ignores what a thread does between a pre and a post call. That includes testing
// other threads' conditions, which happens under the lock.
template <typename Wait>
bool WhileUnlocked(Mutex* mutex, const Wait& wait) {
  __tsan_mutex_pre_unlock(mutex, 0);
  __tsan_mutex_post_unlock(mutex, 0);
  __tsan_mutex_pre_lock(mutex, 0);
  const bool result = wait();
  __tsan_mutex_post_lock(mutex, 0, 0);
  return result;
}

}  // namespace

[[gnu::noinline]] void Mutex::lock() {
  static auto* const original = Original<void(Mutex*)>();
  __tsan_mutex_pre_lock(this, 0);
  original(this);
  __tsan_mutex_post_lock(this, 0, 0);
}

[[gnu::noinline]] void Mutex::unlock() {
  static auto* const original = Original<void(Mutex*)>();
  __tsan_mutex_pre_unlock(this, 0);
  original(this);
  __tsan_mutex_post_unlock(this, 0);
}

void Mutex::Dtor() { __tsan_mutex_destroy(this, 0); }

[[gnu::noinline]] bool Mutex::AwaitCommon(const Condition& cond, KernelTimeout t) {
  static auto* const original = Original<bool(Mutex*, const Condition&, KernelTimeout)>();
  return WhileUnlocked(this, [&] { return original(this, cond, t); });
}

[[gnu::noinline]] bool CondVar::WaitCommon(Mutex* mutex, KernelTimeout t) {
  static auto* const original = Original<bool(CondVar*, Mutex*, KernelTimeout)>();
  return WhileUnlocked(mutex, [&] { return original(this, mutex, t); });
}

ABSL_NAMESPACE_END
}  // namespace absl
