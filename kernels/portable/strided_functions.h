// Copy, Iota, MatMul and resampling.
#pragma once

#include <cstdint>

#include "kernels/core/element.h"
#include "kernels/core/geometry.h"
#include "kernels/portable/lattice.h"
#include "kernels/portable/resample_axis.h"

namespace opwire::portable {

// An index for each point of the lattice. With no source, it writes zeros.
struct CopyFunction {
  static constexpr int kLanes = 4;

  const void* source;
  void* target;
  int element_bytes;
  Lattice lattice;
  Layout source_layout;
  Layout target_layout;

  void operator()(int64_t index) const {
    const Point point = lattice.Locate<kLanes>(index);
    const int64_t from = lattice.Offset(point, source_layout);
    const int64_t to = lattice.Offset(point, target_layout);
    if (element_bytes == 4) return Move<uint32_t>(from, to, point.lanes);
    if (element_bytes == 2) return Move<uint16_t>(from, to, point.lanes);
    if (element_bytes == 8) return Move<uint64_t>(from, to, point.lanes);
    Move<uint8_t>(from, to, point.lanes);
  }

  template <typename Bits>
  void Move(int64_t from, int64_t to, int lanes) const {
    Bits held[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane >= lanes || source == nullptr) break;
      held[lane] = static_cast<const Bits*>(source)[from + lane * source_layout.lane_stride];
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane >= lanes) break;
      static_cast<Bits*>(target)[to + lane * target_layout.lane_stride] = held[lane];
    }
  }
};

struct IotaFunction {
  void* target;
  DType dtype;

  void operator()(int64_t index) const {
    StoreElement(target, dtype, index, static_cast<double>(index));
  }
};

// An index for each element of the product. The layouts lead to the first term of its sum.
template <typename Real>
struct MatMulFunction {
  const void* a;
  const void* b;
  const void* bias;  // may be null
  void* product;
  DType dtype;
  Lattice lattice;
  Layout a_layout;
  Layout b_layout;
  Layout bias_layout;
  int64_t depth;
  int64_t a_step;
  int64_t b_step;

  void operator()(int64_t index) const {
    const Point point = lattice.Locate<1>(index);
    const int64_t row = lattice.Offset(point, a_layout);
    const int64_t column = lattice.Offset(point, b_layout);
    BlockedSum<Real> sum;
    for (int64_t k = 0; k < depth; ++k) {
      sum.Add(LoadFloat<Real>(a, dtype, row + k * a_step) *
              LoadFloat<Real>(b, dtype, column + k * b_step));
    }
    if (bias != nullptr) sum.Add(LoadFloat<Real>(bias, dtype, lattice.Offset(point, bias_layout)));
    StoreElement(product, dtype, index, sum.Total());
  }
};

// Resample, or its gradient if `backward`. An index for each element of the target.
template <typename Real>
struct ResampleFunction {
  const void* source;
  void* target;
  DType source_type;
  DType target_type;
  ResampleAxis axis;
  bool backward;
  Divider inner;
  Divider target_size;

  void operator()(int64_t index) const {
    int64_t outer = index;
    const int64_t within = inner.Split(outer);
    const int64_t position = target_size.Split(outer);
    const int64_t row = outer * (backward ? axis.out : axis.in) * inner.divisor() + within;
    BlockedSum<Real> sum;
    axis.ForEachTerm<Real>(position, backward, [&](int64_t cell, Real weight) {
      sum.Add(LoadElement<Real>(source, source_type, row + cell * inner.divisor()) * weight);
    });
    StoreElement(target, target_type, index, sum.Total());
  }
};

}  // namespace opwire::portable
