// What CUDA gives a kernel, for generated source that the host's compiler builds. emulator.cc
// includes it for ThreadContext alone.
#pragma once

namespace opwire::test {

// The scheduler's state, as the running thread sees it.
struct ThreadContext {
  struct {
    unsigned x;
  } thread_index;
  unsigned block_index;
  void (*sync_block)();
  double (*shuffle_xor)(double value, int lane_mask);
  void* (*get_shared_memory)(const void* key, decltype(sizeof 0) bytes);
};

}  // namespace opwire::test

#ifdef __CUDACC_RTC__

extern "C" {
void* memcpy(void* to, const void* from, decltype(sizeof 0) bytes);
float expf(float), logf(float), sqrtf(float), erfcf(float), fmaf(float, float, float);
float floorf(float), rintf(float), sinf(float), cosf(float), atanf(float), erff(float);
float fmodf(float, float), powf(float, float), atan2f(float, float);
double fmod(double, double), pow(double, double), atan2(double, double);
double floor(double), rint(double), sin(double), cos(double), atan(double), erf(double);
double exp(double), log(double), sqrt(double), erfc(double), fma(double, double, double);
}

static const opwire::test::ThreadContext* thread_context;

#define threadIdx (thread_context->thread_index)
#define __syncthreads() thread_context->sync_block()
#define __shfl_xor_sync(members, value, lane_mask) thread_context->shuffle_xor(value, lane_mask)

template <typename T>
static T& GetSharedMemory() {
  static char key;
  return *static_cast<T*>(thread_context->get_shared_memory(&key, sizeof(T)));
}

#define OPWIRE_DEFINE_ENTRY_POINT(name, Kernel, block_size)                                 \
  extern "C" [[gnu::visibility("default")]] void name(const test::ThreadContext* context,   \
                                                      const Kernel::Arguments* arguments) { \
    thread_context = context;                                                               \
    Kernel::Run(*arguments, context->block_index);                                          \
  }

#endif
