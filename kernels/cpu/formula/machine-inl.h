// Runs a program's code on one tile at a time.

// Highway's include guard, which lets the file in once for each target.
#if defined(OPWIRE_KERNELS_CPU_FORMULA_MACHINE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef OPWIRE_KERNELS_CPU_FORMULA_MACHINE_INL_H_
#undef OPWIRE_KERNELS_CPU_FORMULA_MACHINE_INL_H_
#else
#define OPWIRE_KERNELS_CPU_FORMULA_MACHINE_INL_H_
#endif

#include "kernels/cpu/formula/program.h"
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {

// Calls `visit(position, offset, count)` for each run along a tile's last axis, with its place in
// the tile and among the operand's elements. Returns the position after the last run.
template <typename Visit>
int64_t ForEachRun(absl::Span<const Axis> axes, int64_t rows, int operand, const Visit& visit,
                   int64_t position = 0, int64_t offset = 0) {
  if (axes.size() == 1) {
    visit(position, offset, rows);
    return position + rows;
  }
  const int64_t stride = axes[0].strides[operand];
  const int64_t count = axes[1].count;
  for (int64_t row = 0; row < rows; ++row, offset += stride) {
    if (axes.size() == 2) {
      visit(position, offset, count);
      position += count;
    } else {
      position = ForEachRun(axes.subspan(1), count, operand, visit, position, offset);
    }
  }
  return position;
}

// Runs on to a whole vector.
template <typename Real>
HWY_INLINE void Fill(Real* out, int64_t count, Real value) {
  const Tag<Real> d;
  for (int64_t i = 0; i < count; i += kLanes<Real>) hn::StoreU(hn::Set(d, value), d, out + i);
}

// For one thread. The program and the inputs must outlive it.
template <typename Real>
class Machine {
 public:
  static constexpr int kVectors = 8;
  // The elements in the register, and so in one pass of the code.
  static constexpr int64_t kPass = kVectors * kLanes<Real>;
  // The elements in a buffer that can take any tile's passes.
  static constexpr int64_t kRoom = (kMaxTileBytes + kMaxRegisterBytes) / sizeof(Real);

  Machine(const Program& program, const void* const* inputs);

  // Goes to the start of the cursor's tile.
  void Seek(const Cursor& cursor);

  // Sends a result to `data` and onwards, with one of the opcodes that write to memory.
  void Direct(size_t result, Opcode opcode, void* data, size_t element_bytes = sizeof(Real)) {
    operations_[program_.code.stores[result]].opcode = opcode;
    const size_t place = program_.output() + result;
    places_[place] = static_cast<std::byte*>(data);
    steps_[place] = kPass * element_bytes;
  }

  // Computes the tile's next `count` elements, and perhaps the rest of their last pass.
  void Run(int64_t count);

 private:
  void Broadcast(int index, int64_t rows, Real* to);

  const Program& program_;
  const void* const* inputs_;
  Operation operations_[kMaxOperations];
  std::byte* places_[kMaxPlaces];
  size_t steps_[kMaxFormulaInputs + kMaxFormulaResults];  // bytes for each pass
  size_t leads_[kMaxFormulaInputs];                       // how many bytes ahead to prefetch, or 0
  int64_t held_[kMaxFormulaInputs];                       // the offset of what each buffer holds
  Real* buffers_[kMaxFormulaInputs];
  alignas(kCacheLine) Real narrow_[kRoom];  // an input before it is broadcast
  // Only the start of this is used, and so brought into the cache.
  alignas(kCacheLine) Real pool_[kMaxPlaces * kPass + kMaxFormulaInputs * kRoom];
};

extern template class Machine<float>;
extern template class Machine<double>;

}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
