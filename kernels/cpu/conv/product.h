// The one inner loop of our own convolutions and matrix products: a matrix product whose rows and
// terms are found through tables. Offsets and steps are in bytes, and data is f32 or f64.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "kernels/core/dtype.h"
#include "kernels/cpu/conv/prefetcher.h"

namespace opwire::cpu {

struct OffsetPair {
  int64_t a = 0;
  int64_t other = 0;  // into c for a row, and into b for a term
};

// For each row and each column j, with b a vector:
//   c[row.other + j * c_step] = sum over the terms of a[row.a + term.a] * b[term.other + j *
//   b_step]
struct Product {
  enum class Form : uint8_t {
    kBroadcast,  // a is one number and c a vector
    kLanewise,   // a and c are vectors
    kDot,        // a is a vector, and c is the sum of the lanes
  };

  Form form = Form::kBroadcast;
  absl::Span<const OffsetPair> rows;
  absl::Span<const OffsetPair> terms;  // at least one
  int64_t columns = 1;
  const std::byte* a = nullptr;
  const std::byte* b = nullptr;
  int64_t b_step = 0;
  std::byte* c = nullptr;
  int64_t c_step = 0;
  std::byte* copy = nullptr;        // if set, it gets all that c does, but stays in cache
  const std::byte* bias = nullptr;  // if set, a vector to add to each column
  bool adds_to_c = false;
  // Allows writing past the caches. c's vectors must be aligned, and the caller calls
  // hwy::FlushStream.
  bool streams = false;
  Prefetcher* prefetcher = nullptr;
};

// For one instruction set and one working type. The functions run on the calling thread.
struct ProductRoutines {
  void (*multiply)(const Product& product);
  // Adds whole vectors.
  void (*add)(const std::byte* from, std::byte* to, int64_t bytes);
  // Copies past the caches, and may read a vector beyond the end. The caller then calls
  // hwy::FlushStream.
  void (*stream)(const std::byte* from, std::byte* to, int64_t bytes);
};

ProductRoutines ProductRoutinesFor(DType dtype);

}  // namespace opwire::cpu
