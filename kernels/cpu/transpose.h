#pragma once

#include <cstddef>
#include <cstdint>

namespace opwire::cpu {

// to[column * to_stride + row] = from[row * from_stride + column], on this thread. Elements have
// 1, 2, 4 or 8 bytes, and strides count elements.
void Transpose(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows,
               int64_t columns, size_t element_bytes);

// Calls `function(T{})`, where T is the unsigned integer of that many bytes.
template <typename Function>
void WithElementOfSize(size_t bytes, Function&& function) {
  if (bytes == 1) return function(uint8_t{});
  if (bytes == 2) return function(uint16_t{});
  if (bytes == 4) return function(uint32_t{});
  function(uint64_t{});
}

}  // namespace opwire::cpu
