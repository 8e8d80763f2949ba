// A tensor whose elements are in this process or on the server.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/types/span.h"

namespace opwire::client {

// Numbered as in the protocol.
enum class DType : uint8_t { kNone, kF64, kF32, kF16, kBF16, kI32, kI64, kU8, kI16, kI8, kBool };

size_t SizeOf(DType dtype);
// Such as "f32".
std::string_view NameOf(DType dtype);

// kNone for a type that is no element type. f16 and bf16 have no portable C++ type.
template <typename T>
inline constexpr DType kDTypeOf = std::is_same_v<T, double>    ? DType::kF64
                                  : std::is_same_v<T, float>   ? DType::kF32
                                  : std::is_same_v<T, bool>    ? DType::kBool
                                  : std::is_same_v<T, int8_t>  ? DType::kI8
                                  : std::is_same_v<T, int16_t> ? DType::kI16
                                  : std::is_same_v<T, int32_t> ? DType::kI32
                                  : std::is_same_v<T, int64_t> ? DType::kI64
                                  : std::is_same_v<T, uint8_t> ? DType::kU8
                                                               : DType::kNone;

using Shape = std::vector<int64_t>;

class Resident;

// Dense and row-major. Copies share their elements, which live until the last copy goes; a call
// holds such a copy for as long as it is sending them. Elements must not change during a call.
//
// A shape that is invalid, or that does not fit the elements, is reported by the call that uses it.
// Const methods are thread-safe.
class Tensor {
 public:
  // No tensor, such as a gradient that was not computed.
  Tensor() = default;

  // A type and a shape without elements, which is all that Client::Validate needs. As a
  // template it cannot take `{}` for a type, which would capture an i64 scalar's arguments.
  Tensor(std::same_as<DType> auto dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) {}

  // Shares `size` bytes at `data`, without copying them.
  Tensor(DType dtype, Shape shape, std::shared_ptr<void> data, size_t size)
      : dtype_(dtype), shape_(std::move(shape)), data_(std::move(data)), size_(size) {}

  // Takes over `values`; move them in to avoid a copy. For bools, use Allocate.
  template <typename T>
    requires(kDTypeOf<T> != DType::kNone && !std::same_as<T, bool>)
  Tensor(Shape shape, std::vector<T> values)
      : dtype_(kDTypeOf<T>), shape_(std::move(shape)), size_(values.size() * sizeof(T)) {
    auto owner = std::make_shared<std::vector<T>>(std::move(values));
    data_ = std::shared_ptr<void>(owner, owner->data());
  }

  // Uninitialised elements, in reused memory. Has none if the shape is invalid or memory is short.
  static Tensor Allocate(DType dtype, Shape shape);

  explicit operator bool() const { return dtype_ != DType::kNone || on_server(); }

  // A tensor from Future::Kept has neither yet.
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }

  // The server holds the elements, until the last copy of this object goes. See Client::Fetch.
  bool on_server() const { return resident_ != nullptr; }

  // Releases the server's memory now, for all copies. Calls that have started still see it.
  void Free() const;

  // Empty unless the elements are in this process.
  absl::Span<const std::byte> bytes() const { return {data(), size_}; }
  absl::Span<std::byte> mutable_bytes() { return {data(), size_}; }

  // Empty like bytes(). Throws std::invalid_argument if the tensor has a type that is not T.
  template <typename T>
  absl::Span<const T> values() const {
    return {static_cast<const T*>(data_.get()), GetElementCount<T>()};
  }
  template <typename T>
  absl::Span<T> mutable_values() {
    return {static_cast<T*>(data_.get()), GetElementCount<T>()};
  }

 private:
  friend class Resident;

  std::byte* data() const { return static_cast<std::byte*>(data_.get()); }

  template <typename T>
  size_t GetElementCount() const {
    static_assert(kDTypeOf<T> != DType::kNone, "use bytes() for this type");
    if (dtype_ == kDTypeOf<T>) return size_ / sizeof(T);
    if (dtype_ != DType::kNone) ThrowTypeMismatch(kDTypeOf<T>);
    return 0;
  }

  // Not inline, so that this header compiles without exceptions.
  [[noreturn]] void ThrowTypeMismatch(DType requested_dtype) const;

  DType dtype_ = DType::kNone;
  Shape shape_;
  std::shared_ptr<void> data_;
  size_t size_ = 0;
  std::shared_ptr<Resident> resident_;
};

// Such as "f32[2, 3]".
std::string ToString(const Tensor& tensor);

}  // namespace opwire::client
