#include "kernels/cpu/formula/program.h"

#include <optional>

#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

// Drops axes of size 1, and joins neighbours along which the same operands are broadcast.
Axes CoalescedAxes(const Graph& graph, const Node& node, const Shape& domain) {
  ValueIds operands = node.inputs;
  operands.push_back(node.outputs[0]);
  Axis next;
  next.strides.fill(1);
  Axes axes;
  uint32_t inner_pattern = 0;
  for (size_t index = domain.size(); index-- > 0;) {
    if (domain[index] == 1) continue;
    Axis axis{.count = domain[index]};
    uint32_t pattern = 0;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (graph.values[operands[i]].shape[index] == 1) continue;
      pattern |= 1U << i;
      axis.strides[i] = next.strides[i];
      next.strides[i] *= axis.count;
    }
    if (pattern == inner_pattern) {
      axes.front().count *= axis.count;
    } else {
      axes.insert(axes.begin(), axis);
    }
    inner_pattern = pattern;
  }
  return axes.empty() ? Axes{next} : axes;
}

// The rows of a tile that take the fewest passes of the register, counting a tile's own overhead.
int64_t BestRows(const Program& program, int64_t most) {
  const auto element_bytes = static_cast<int64_t>(SizeOf(program.working_type));
  const auto cost = [&](int64_t rows) {
    const int64_t elements = rows * program.row_elements;
    // Whole cache lines, even of 16-bit elements, can be streamed.
    const int64_t overhead = elements % 32 == 0 ? 1 : 2;
    return rows == 0 ? 0 : CeilDiv(elements * element_bytes, kMaxRegisterBytes) + overhead;
  };
  const auto total = [&](int64_t rows) {
    return program.cut_rows / rows * cost(rows) + cost(program.cut_rows % rows);
  };
  if (program.cut_rows <= most) return program.cut_rows;
  int64_t best = most;
  for (int64_t rows = most - 1; rows > std::max(most / 2, most - 64); --rows) {
    if (total(rows) < total(best)) best = rows;
  }
  return best;
}

void CutIntoTiles(Program& program, const Axes& axes, int64_t capacity) {
  size_t cut = axes.size() - 1;
  while (cut > 0 && program.row_elements * axes[cut].count <= capacity) {
    program.row_elements *= axes[cut--].count;
  }
  program.cut_rows = axes[cut].count;

  const int64_t rows = BestRows(program, capacity / program.row_elements);
  program.tile.assign(axes.begin() + cut, axes.end());
  program.tile[0].count = rows;

  for (const bool reduced : {false, true}) {
    for (size_t i = 0; i <= cut; ++i) {
      Axis loop = axes[i];
      if ((loop.strides[program.output()] == 0) != reduced) continue;
      if (i == cut) {
        program.cut_loop = static_cast<int>(program.loops.size());
        loop.count = CeilDiv(loop.count, rows);
        for (int64_t& stride : loop.strides) stride *= rows;
      }
      (reduced ? program.reduced_tiles : program.kept_tiles) *= loop.count;
      program.loops.push_back(loop);
    }
  }
}

// How the machine reads a tensor where it lies, if it can.
std::optional<Opcode> LoadOf(DType dtype, DType working_type) {
  if (dtype == working_type) return Opcode::kLoad;
  if (dtype == DType::kF32) return Opcode::kLoadF32;
  if (dtype == DType::kF16) return Opcode::kLoadF16;
  if (dtype == DType::kBF16) return Opcode::kLoadBF16;
  return std::nullopt;
}

}  // namespace

Program::Program(const Graph& graph, const Node& node)
    : working_type(FormulaOf(node)->working_type) {
  const Shape domain = graph.Domain(node);
  for (const ValueId id : node.inputs) {
    const TensorDesc& desc = graph.values[id];
    inputs.push_back({desc.dtype, desc.elements(), desc.shape == domain});
  }
  for (const ValueId id : node.outputs) output_types.push_back(graph.values[id].dtype);

  const int64_t broadcast =
      std::max<int64_t>(std::ranges::count(inputs, false, &Input::is_full), 1);
  const int64_t tile_bytes =
      std::min(kMaxTileBytes, kBroadcastBytes / broadcast / kMaxRegisterBytes * kMaxRegisterBytes);
  CutIntoTiles(*this, CoalescedAxes(graph, node, domain),
               tile_bytes / static_cast<int64_t>(SizeOf(working_type)));

  absl::InlinedVector<Opcode, kMaxFormulaInputs> loads(inputs.size(), Opcode::kLoad);
  for (int i = 0; i < output(); ++i) {
    const int64_t elements = ElementsOf(i, tile[0].count);
    const std::optional<Opcode> load = LoadOf(inputs[i].dtype, working_type);
    if (elements == 1) {
      inputs[i].access = Input::Access::kUniform;
    } else if (elements == tile_elements() && load &&
               (inputs[i].is_full || load == Opcode::kLoad)) {
      inputs[i].access = Input::Access::kInPlace;
      loads[i] = *load;
    }
  }
  code = Code(*FormulaOf(node), loads);
  idiom = FindIdiom(*FormulaOf(node), *this);
}

int64_t Program::ElementsOf(int operand, int64_t rows) const {
  int64_t elements = 1;
  for (size_t i = 0; i < tile.size(); ++i) {
    if (tile[i].strides[operand] != 0) elements *= i == 0 ? rows : tile[i].count;
  }
  return elements;
}

Cursor::Cursor(const Program& program, int64_t tile_number) : program_(program) {
  for (size_t loop = program.loops.size(); tile_number > 0 && loop-- > 0;) {
    Move(loop, tile_number % program.loops[loop].count);
    tile_number /= program.loops[loop].count;
  }
}

}  // namespace opwire::cpu
