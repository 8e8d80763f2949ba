#include "kernels/core/tensor_desc.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/core/error.h"

namespace opwire {

void CheckShape(absl::Span<const int64_t> shape) {
  if (shape.size() > kMaxRank) {
    Refuse("shape has rank ", shape.size(), "; the limit is ", kMaxRank);
  }
  int64_t product = 1;
  for (const int64_t size : shape) {
    if (size < 0) Refuse("shape ", ToString(shape), " has a negative size");
    if (__builtin_mul_overflow(product, std::max<int64_t>(size, 1), &product) ||
        product > kMaxElements) {
      Refuse("shape ", ToString(shape), " is too large; the limit is 2^40 elements");
    }
  }
}

int64_t ElementCount(absl::Span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Shape StridesOf(absl::Span<const int64_t> shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::string ToString(absl::Span<const int64_t> shape) {
  constexpr size_t kMaxShown = 16;
  return absl::StrCat("[", absl::StrJoin(shape.subspan(0, kMaxShown), ", "),
                      shape.size() > kMaxShown ? ", ...]" : "]");
}

std::string ToString(const TensorDesc& desc) {
  return absl::StrCat(NameOf(desc.dtype), ToString(desc.shape));
}

}  // namespace opwire
