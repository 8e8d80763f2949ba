#include "opwire/tensor.h"

#include <array>
#include <optional>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "buffers.h"
#include "resident.h"

namespace opwire::client {
namespace {

struct TypeInfo {
  std::string_view name;
  size_t size;
};

// A newer server may send a type that is not known here.
TypeInfo InfoOf(DType dtype) {
  constexpr std::array<TypeInfo, 11> kTypes = {{{"none", 0},
                                                {"f64", 8},
                                                {"f32", 4},
                                                {"f16", 2},
                                                {"bf16", 2},
                                                {"i32", 4},
                                                {"i64", 8},
                                                {"u8", 1},
                                                {"i16", 2},
                                                {"i8", 1},
                                                {"bool", 1}}};
  const auto index = static_cast<size_t>(dtype);
  return kTypes[index < kTypes.size() ? index : 0];
}

}  // namespace

size_t SizeOf(DType dtype) { return InfoOf(dtype).size; }

std::string_view NameOf(DType dtype) { return InfoOf(dtype).name; }

Tensor Tensor::Allocate(DType dtype, Shape shape) {
  const std::optional<size_t> size = ByteCount(dtype, shape);
  std::shared_ptr<void> data = size ? AllocateBuffer(*size) : nullptr;
  if (!size || data == nullptr) return {dtype, std::move(shape)};
  return {dtype, std::move(shape), std::move(data), *size};
}

void Tensor::Free() const {
  if (resident_ != nullptr) resident_->Free();
}

void Tensor::ThrowTypeMismatch(DType requested_dtype) const {
  throw std::invalid_argument(absl::StrCat("cannot access the elements of a tensor of type ",
                                           NameOf(dtype_), " as ", NameOf(requested_dtype),
                                           "; check dtype(), or use bytes()"));
}

std::string ToString(const Tensor& tensor) {
  return absl::StrCat(NameOf(tensor.dtype()), "[", absl::StrJoin(tensor.shape(), ", "), "]");
}

}  // namespace opwire::client
