#include "kernels/cpu/formula/map.h"

#include <algorithm>
#include <optional>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/formula/map.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/formula/machine-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

// How the machine writes a tensor where it lies, if it can.
std::optional<Opcode> StoreOf(DType dtype, DType working_type, bool streams) {
  if (dtype == working_type) return streams ? Opcode::kStream : Opcode::kStore;
  if (working_type != DType::kF32) return std::nullopt;
  if (dtype == DType::kF16) return streams ? Opcode::kStreamF16 : Opcode::kStoreF16;
  if (dtype == DType::kBF16) return streams ? Opcode::kStreamBF16 : Opcode::kStoreBF16;
  return std::nullopt;
}

template <typename Real>
void MapSliceAs(const Program& program, const void* const* inputs, void* const* outputs,
                int64_t begin, int64_t end, bool streams) {
  // Tiles follow each other in memory, and only the last of each sweep of the cut axis is short.
  const int64_t sweep = program.cut_rows * program.row_elements;
  Cursor cursor(program, begin / sweep * program.loops.back().count +
                             begin % sweep / program.tile_elements());
  Machine<Real> machine(program, inputs);
  alignas(kCacheLine) Real buffers[kMaxFormulaResults][Machine<Real>::kRoom];
  for (; begin < end; cursor.Next()) {
    machine.Seek(cursor);
    const int64_t start = cursor.offset(program.output());
    const int64_t stop = std::min(end, start + cursor.rows() * program.row_elements);

    // Whole passes go straight to the outputs if they can, and the rest by way of the buffers.
    int64_t direct =
        begin == start ? (stop - start) / Machine<Real>::kPass * Machine<Real>::kPass : 0;
    for (size_t i = 0; i < program.results(); ++i) {
      const size_t size = SizeOf(program.output_types[i]);
      std::byte* data = static_cast<std::byte*>(outputs[i]) + start * size;
      const auto store = StoreOf(program.output_types[i], program.working_type, streams);
      if (!store || (streams && reinterpret_cast<uintptr_t>(data) % kCacheLine != 0)) direct = 0;
      machine.Direct(i, store.value_or(Opcode::kStore), data, size);
    }
    machine.Run(direct);
    begin += direct;
    if (begin == stop) continue;

    for (size_t i = 0; i < program.results(); ++i) machine.Direct(i, Opcode::kStore, buffers[i]);
    machine.Run(stop - start - direct);
    for (size_t i = 0; i < program.results(); ++i) {
      Sink{outputs[i], program.output_types[i], streams}.Write(
          buffers[i] + (begin - start - direct), begin, stop - begin);
    }
    begin = stop;
  }
  Sink{.streams = streams}.Finish();
}

void MapSlice(const Program& program, const void* const* inputs, void* const* outputs,
              int64_t begin, int64_t end, bool streams) {
  (program.working_type == DType::kF64 ? MapSliceAs<double> : MapSliceAs<float>)(program, inputs,
                                                                                 outputs, begin,
                                                                                 end, streams);
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(MapSlice);

void MapKernel::RunSlice(absl::Span<const void* const> inputs, absl::Span<void* const> outputs,
                         int64_t begin, int64_t end) const {
  HWY_DYNAMIC_DISPATCH(MapSlice)(program_, inputs.data(), outputs.data(), begin, end, streams_);
}

bool BindMap(Binder& binder, const Node& node) {
  if (node.As<Map>() == nullptr || HasIntegerFormula(node)) return false;
  const Cost cost = CostOf(binder.graph(), node);
  auto run = [map = MapKernel(binder.graph(), node, binder.Streams(cost)),
              elements = binder.desc(node.outputs[0]).elements(),
              threads = binder.ThreadsFor(cost)](const KernelArgs& args) {
    // No two threads write to one cache line, whatever the type.
    ParallelForChunks(threads, CeilDiv(elements, kCacheLine), kChunkElements / kCacheLine,
                      [&](int64_t begin, int64_t end, int) {
                        map.RunSlice(args.inputs, args.outputs, begin * kCacheLine,
                                     std::min(end * kCacheLine, elements));
                      });
  };
  binder.AddStep({.kernel = {.name = KernelName("map"), .run = std::move(run)},
                  .inputs = node.inputs,
                  .outputs = node.outputs,
                  .is_elementwise = true});
  return true;
}

}  // namespace opwire::cpu
#endif
