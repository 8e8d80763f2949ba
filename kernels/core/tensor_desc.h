// The type and shape of a dense, row-major tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kernels/core/dtype.h"
#include "kernels/core/geometry.h"

namespace opwire {

using Shape = absl::InlinedVector<int64_t, 5>;

// Leaves room to multiply a size by an element's bytes, and to add many of them, in 64 bits.
inline constexpr int64_t kMaxElements = int64_t{1} << 40;

// Refuses a negative size, a rank above kMaxRank, or non-zero sizes whose product is above
// kMaxElements. Everything else here assumes a shape that has passed.
void CheckShape(absl::Span<const int64_t> shape);

int64_t ElementCount(absl::Span<const int64_t> shape);

// Row-major strides, in elements.
Shape StridesOf(absl::Span<const int64_t> shape);

// Such as "[2, 3]". A long list is cut short.
std::string ToString(absl::Span<const int64_t> shape);

struct TensorDesc {
  DType dtype = DType::kF32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t elements() const { return ElementCount(shape); }
  size_t bytes() const { return elements() * SizeOf(dtype); }

  bool operator==(const TensorDesc&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const TensorDesc& desc) {
    return Hash::combine(std::move(hash), desc.dtype, desc.shape);
  }
};

// Such as "f32[2, 3]".
std::string ToString(const TensorDesc& desc);

}  // namespace opwire
