// Vectors of any element type, and what else all templates share.
//
// A kernel is a struct with a type `Arguments` and a function `Run(arguments, block_index)`.
#pragma once

#include "kernels/core/element.h"
#include "kernels/gpu/templates/arguments.h"
#include "kernels/portable/scalar_functions.h"

#define OPWIRE_UNROLLED_FOR(name, count) OPWIRE_UNROLL for (int name = 0; name < (count); ++name)

namespace opwire::gpu {

using portable::Apply;

// The tests' emulator defines these two in its own way.
#ifdef __CUDA_ARCH__
// Without __grid_constant__, every thread would copy the arguments before it indexed into them.
// Without the 1, the assembler may spill registers to fit another block.
#define OPWIRE_DEFINE_ENTRY_POINT(name, Kernel, block_size)       \
  extern "C" __global__ void __launch_bounds__(block_size, 1)     \
      name(const __grid_constant__ Kernel::Arguments arguments) { \
    Kernel::Run(arguments, blockIdx.x);                           \
  }

// Uninitialised, and the same object for every caller with this T.
template <typename T>
T& GetSharedMemory() {
  __shared__ T storage;
  return storage;
}
#endif

template <typename T>
constexpr T Min(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
constexpr T Max(T a, T b) {
  return a > b ? a : b;
}
constexpr int DivideUp(int a, int b) { return (a + b - 1) / b; }
constexpr int DivideDown(int a, int b) { return a >= 0 ? a / b : -DivideUp(-a, b); }

template <DType kType>
using RealOf = std::conditional_t<WorkingType(kType) == DType::kF64, double, float>;

template <int kBytes>
using UnsignedOf = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;

// What LoadElement and StoreElement take an element of kType for.
template <DType kType>
using Scalar = std::conditional_t<
    kType == DType::kF64, double,
    std::conditional_t<kType == DType::kF32, float,
                       std::conditional_t<kType == DType::kI64, int64_t,
                                          std::conditional_t<kType == DType::kI32, int32_t,
                                                             UnsignedOf<SizeOf(kType)>>>>>;

template <DType kType, typename Real>
Scalar<kType> Narrow(Real value) {
  Scalar<kType> element;
  StoreElement(&element, kType, 0, value);
  return element;
}

template <DType kType, typename Real>
Real Widen(Scalar<kType> element) {
  return LoadElement<Real>(&element, kType, 0);
}

// What storing `value` as kType and loading it again would give.
template <typename Real, DType kType, typename Source>
Real ReadAs(Source value) {
  return Widen<kType, Real>(Narrow<kType>(value));
}

template <DType kType, typename Real>
uint32_t NarrowPair(Real low, Real high) {
  static_assert(kType == DType::kBF16 || kType == DType::kF16);
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (kType == DType::kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(RoundToOdd(high)), "f"(RoundToOdd(low)));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(RoundToOdd(high)), "f"(RoundToOdd(low)));
  }
  return pair;
#else
  return Narrow<kType>(low) | uint32_t{Narrow<kType>(high)} << 16;
#endif
}

// kCount elements that move in accesses of up to 16 bytes. kCount is a power of two. 16-bit
// elements stay two to a register until they are read.
template <DType kType, int kCount>
struct alignas(Min<int>(SizeOf(kType) * kCount, kVectorBytes)) Vector {
  static constexpr bool kIsPacked = SizeOf(kType) == 2 && kCount > 1;

  std::conditional_t<kIsPacked, uint32_t, Scalar<kType>> words[kIsPacked ? kCount / 2 : kCount];

  // `offset` counts elements, and is a multiple of kCount.
  template <typename Index>
  static Vector Load(const void* data, Index offset) {
    return *reinterpret_cast<const Vector*>(static_cast<const Scalar<kType>*>(data) + offset);
  }
  template <typename Index>
  void Store(void* data, Index offset) const {
    *reinterpret_cast<Vector*>(static_cast<Scalar<kType>*>(data) + offset) = *this;
  }

  // Lane i is get_element(i).
  template <typename Getter>
  static Vector Gather(const Getter& get_element) {
    Vector vector;
    OPWIRE_UNROLLED_FOR(i, kIsPacked ? kCount / 2 : kCount) {
      if constexpr (kIsPacked) {
        vector.words[i] = get_element(2 * i) | uint32_t{get_element(2 * i + 1)} << 16;
      } else {
        vector.words[i] = get_element(i);
      }
    }
    return vector;
  }

  // Lane i is get_value(i), rounded to kType.
  template <typename Getter>
  static Vector Round(const Getter& get_value) {
    if constexpr (kIsPacked && IsFloat(kType)) {
      Vector vector;
      OPWIRE_UNROLLED_FOR(i, kCount / 2) {
        vector.words[i] = NarrowPair<kType>(get_value(2 * i), get_value(2 * i + 1));
      }
      return vector;
    } else {
      return Gather([&](int lane) { return Narrow<kType>(get_value(lane)); });
    }
  }

  Scalar<kType> GetElement(int lane) const {
    if constexpr (kIsPacked) {
      return words[lane / 2] >> (lane % 2 * 16);
    } else {
      return words[lane];
    }
  }

  template <typename Real = RealOf<kType>>
  Real Get(int lane) const {
    if constexpr (kIsPacked && kType == DType::kBF16) {
      const uint32_t word = words[lane / 2];
      return std::bit_cast<float>(lane % 2 == 0 ? word << 16 : word & 0xffff0000);
    } else {
      return Widen<kType, Real>(GetElement(lane));
    }
  }
};

// Every thread of the warp must call it.
template <typename Real>
Real ShuffleXor(Real value, int lane_mask) {
  return __shfl_xor_sync(0xffffffff, value, lane_mask);
}

// Runs up to kCapacity independent launches of a kernel as one.
template <typename Kernel, int kCapacity>
struct BatchedKernel {
  struct Arguments {
    struct {
      uint64_t first_block;  // rises from 0, and is past the grid for an unused entry
      typename Kernel::Arguments arguments;
    } entries[kCapacity];
  };

  static void Run(const Arguments& arguments, uint32_t block) {
    int low = 0;
    for (int high = kCapacity; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (arguments.entries[middle].first_block <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    Kernel::Run(arguments.entries[low].arguments, block - arguments.entries[low].first_block);
  }
};

}  // namespace opwire::gpu
