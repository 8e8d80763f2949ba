// Gather, Scatter, Scan and Merge, on tensors [outer, size, inner]. NVRTC compiles this header too.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/portable/arithmetic.h"
#include "kernels/portable/scalar_functions.h"
#ifndef __CUDACC_RTC__
#include "kernels/core/cancellation.h"
#endif

namespace opwire::portable {

// The elements of one index: `length` of them, from [outer, position, inner] along the last axis.
struct ElementRun {
  int64_t outer;
  int64_t position;
  int64_t inner;
  int64_t length;
};

struct RunGrid {
  Divider size;
  Divider runs_per_row;
  int64_t inner_size;
  int64_t run_length;

  ElementRun Locate(int64_t index) const {
    const int64_t inner = runs_per_row.Split(index) * run_length;
    const int64_t position = size.Split(index);
    return {index, position, inner, Lesser(run_length, inner_size - inner)};
  }

  // Within a dense tensor whose middle axis has `axis_size` elements.
  int64_t GetOffset(const ElementRun& run, int64_t position, int64_t axis_size) const {
    return (run.outer * axis_size + position) * inner_size + run.inner;
  }
};

// A run of several elements shares its indices.
struct IndexLayout {
  int64_t outer_stride;
  int64_t position_stride;
  int64_t inner_stride;
  int64_t element_bytes;

  int64_t Load(const void* indices, const ElementRun& run, int64_t position) const {
    const int64_t offset =
        run.outer * outer_stride + position * position_stride + run.inner * inner_stride;
    return element_bytes == 8 ? static_cast<const int64_t*>(indices)[offset]
                              : static_cast<const int32_t*>(indices)[offset];
  }
};

// With no source, it writes zeros.
inline void CopyElements(const void* source, int64_t from, void* target, int64_t to, int64_t count,
                         DType dtype) {
  const auto copy = [&](auto zero) {
    using Bits = decltype(zero);
    Bits* __restrict elements = static_cast<Bits*>(target) + to;
    if (source == nullptr) {
      for (int64_t i = 0; i < count; ++i) elements[i] = zero;
    } else {
      for (int64_t i = 0; i < count; ++i) elements[i] = static_cast<const Bits*>(source)[from + i];
    }
  };
  if (SizeOf(dtype) == 4) return copy(uint32_t{});
  if (SizeOf(dtype) == 2) return copy(uint16_t{});
  if (SizeOf(dtype) == 8) return copy(uint64_t{});
  copy(uint8_t{});
}

// The first position in [low, high) for which `is_before` is false.
template <typename Predicate>
int64_t FindPartitionPoint(int64_t low, int64_t high, const Predicate& is_before) {
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// An index for each run of the output.
struct GatherFunction {
  IndexedTensors tensors;
  RunGrid grid;
  IndexLayout indices;
  int64_t source_size;
  DType dtype;

  void operator()(int64_t index) const {
    const ElementRun run = grid.Locate(index);
    const int64_t position = indices.Load(tensors.inputs[1], run, run.position);
    const int64_t clamped = position < 0 ? 0 : Lesser(position, source_size - 1);
    CopyElements(tensors.inputs[0], grid.GetOffset(run, clamped, source_size), tensors.outputs[0],
                 grid.GetOffset(run, run.position, grid.size.divisor()), run.length, dtype);
  }
};

// An index for each run of the output, which finds its updates by binary search.
template <typename Real>
struct ScatterFunction {
  IndexedTensors tensors;
  RunGrid grid;
  IndexLayout indices;
  int64_t update_count;
  DType dtype;
  bool accumulates;

  void operator()(int64_t index) const {
    const auto [sorted, updates, x] = tensors.inputs;
    const ElementRun run = grid.Locate(index);
    const int64_t target = grid.GetOffset(run, run.position, grid.size.divisor());
    const int64_t end = FindPartitionPoint(0, update_count, [&, sorted = sorted](int64_t update) {
      return indices.Load(sorted, run, update) <= run.position;
    });
    if (end == 0 || indices.Load(sorted, run, end - 1) != run.position) {
      return CopyElements(x, target, tensors.outputs[0], target, run.length, dtype);
    }
    if (!accumulates) {
      return CopyElements(updates, grid.GetOffset(run, end - 1, update_count), tensors.outputs[0],
                          target, run.length, dtype);
    }
    const int64_t begin = FindPartitionPoint(0, end, [&, sorted = sorted](int64_t update) {
      return indices.Load(sorted, run, update) < run.position;
    });
    for (int64_t i = 0; i < run.length; ++i) {
      Real sum = x != nullptr ? LoadElement<Real>(x, dtype, target + i) : 0;
      for (int64_t update = begin; update < end; ++update) {
        const int64_t source = grid.GetOffset(run, update, update_count) + i;
        sum = Apply<Function::kAdd>(sum, LoadElement<Real>(updates, dtype, source));
#ifndef __CUDACC_RTC__
        if (update % 1024 == 1023 && IsCancelled()) return;
#endif
      }
      StoreElement(tensors.outputs[0], dtype, target + i, sum);
    }
  }
};

// An index for each chunk.
template <typename Real>
struct ScanFunction {
  IndexedTensors tensors;
  RunGrid grid;  // of chunks
  int64_t size;
  int64_t chunk_length;
  DType source_type;
  DType target_type;
  Function function;
  bool is_total;
  bool is_reversed;

  Real Combine(Real a, Real b) const {
    if (function == Function::kAdd) return Apply<Function::kAdd>(a, b);
    if (function == Function::kMultiply) return Apply<Function::kMultiply>(a, b);
    return function == Function::kMax ? Apply<Function::kMax>(a, b) : Apply<Function::kMin>(a, b);
  }

  void operator()(int64_t index) const {
    const ElementRun chunk = grid.Locate(index);
    bool has_result = tensors.inputs[1] != nullptr && chunk.position > 0;
    Real result =
        has_result ? static_cast<const Real*>(tensors.inputs[1])[index - grid.inner_size] : 0;
    const int64_t begin = chunk.position * chunk_length;
    for (int64_t i = begin; i < Lesser(begin + chunk_length, size); ++i) {
      const int64_t offset = grid.GetOffset(chunk, is_reversed ? size - 1 - i : i, size);
      const Real element = LoadElement<Real>(tensors.inputs[0], source_type, offset);
      result = has_result ? Combine(result, element) : element;
      has_result = true;
      if (!is_total) StoreElement(tensors.outputs[0], target_type, offset, result);
    }
    if (is_total) StoreElement(tensors.outputs[0], target_type, index, result);
  }
};

// Rises along the sorted order. Both zeros are equal, and so is every NaN.
inline int64_t LoadSortKey(const void* data, DType dtype, int64_t offset, bool is_descending) {
  int64_t key = INT64_MAX;
  if (!IsFloat(dtype)) {
    key = LoadElement<int64_t>(data, dtype, offset);
  } else if (const auto value = LoadElement<double>(data, dtype, offset); value == value) {
    const int64_t magnitude = std::bit_cast<int64_t>(value) & INT64_MAX;
    key = value < 0 ? -magnitude : magnitude;
  }
  return is_descending ? ~key : key;
}

// An index for each element of x, which counts the elements of the other run that precede it.
struct MergeFunction {
  IndexedTensors tensors;
  RunGrid grid;
  int64_t run_length;  // a power of two
  int64_t output_size;
  DType dtype;
  bool is_descending;

  void operator()(int64_t index) const {
    const ElementRun element = grid.Locate(index);
    const int64_t size = grid.size.divisor();
    const auto load_index = [&](int64_t position) {
      const auto* order = static_cast<const int64_t*>(tensors.inputs[1]);
      return order == nullptr ? position : order[grid.GetOffset(element, position, size)];
    };
    const auto load_key = [&](int64_t position) {
      return LoadSortKey(tensors.inputs[0], dtype,
                         grid.GetOffset(element, load_index(position), size), is_descending);
    };
    const int64_t own_run = element.position & -run_length;
    const int64_t other_run = own_run ^ run_length;
    const int64_t key = load_key(element.position);
    const int64_t split =
        FindPartitionPoint(other_run, Lesser(other_run + run_length, size), [&](int64_t position) {
          return other_run < own_run ? load_key(position) <= key : load_key(position) < key;
        });
    const int64_t rank = (element.position & ~run_length) + split - other_run;
    if (rank >= output_size) return;
    static_cast<int64_t*>(tensors.outputs[0])[grid.GetOffset(element, rank, output_size)] =
        load_index(element.position);
  }
};

}  // namespace opwire::portable
