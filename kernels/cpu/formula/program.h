// A Map or Reduce node, planned as a walk over tiles. Within a tile every operand is dense, since
// broadcast ones are written out in full, to buffers that stay in the first-level cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "kernels/cpu/formula/code.h"
#include "kernels/cpu/formula/idiom.h"
#include "kernels/ir/graph.h"

namespace opwire::cpu {

// A formula's inputs, then its outputs as one.
inline constexpr int kMaxOperands = kMaxFormulaInputs + 1;
inline constexpr int64_t kMaxTileBytes = 4096;
// The size of the widest target's register. Buffers have this much room past a tile.
inline constexpr int64_t kMaxRegisterBytes = 512;
// For the tiles of all broadcast inputs together.
inline constexpr int64_t kBroadcastBytes = int64_t{24} << 10;

struct Axis {
  int64_t count = 1;
  std::array<int64_t, kMaxOperands> strides = {};  // 0 where an operand is broadcast or reduced
};
using Axes = absl::InlinedVector<Axis, 3>;

// Immutable once built.
struct Program {
  struct Input {
    enum class Access : uint8_t {
      kInPlace,
      kUniform,   // one element for a whole tile
      kBuffered,  // converted and broadcast
    };

    DType dtype;
    int64_t elements;
    bool is_full;  // as large as the domain
    Access access = Access::kBuffered;
  };

  Program(const Graph& graph, const Node& node);

  int output() const { return static_cast<int>(inputs.size()); }
  size_t results() const { return output_types.size(); }
  int64_t tile_elements() const { return tile[0].count * row_elements; }
  // How many of an operand's elements lie in a tile of `rows` rows.
  int64_t ElementsOf(int operand, int64_t rows) const;

  DType working_type;
  absl::InlinedVector<Input, 4> inputs;
  absl::InlinedVector<DType, kMaxFormulaResults> output_types;
  Code code;
  std::optional<Idiom> idiom;

  // A tile is some rows of the cut axis, tile[0], by all of the axes inside it.
  Axes tile;
  int64_t row_elements = 1;
  int64_t cut_rows = 1;  // in the whole domain
  // The walk from tile to tile, outermost first. Reduced axes come last.
  Axes loops;
  int cut_loop = 0;
  int64_t kept_tiles = 1;
  int64_t reduced_tiles = 1;  // for each kept one
};

// A place in a program's walk. The program must outlive it.
class Cursor {
 public:
  Cursor(const Program& program, int64_t tile_number);

  int64_t offset(int operand) const { return offsets_[operand]; }
  int64_t rows() const {
    const int64_t rows = program_.tile[0].count;
    return std::min(rows, program_.cut_rows - indices_[program_.cut_loop] * rows);
  }

  void Next() {
    for (size_t loop = program_.loops.size(); loop-- > 0;) {
      const Axis& axis = program_.loops[loop];
      const int64_t steps = indices_[loop] + 1 < axis.count ? 1 : -indices_[loop];
      Move(loop, steps);
      if (steps == 1) return;
    }
  }

 private:
  void Move(size_t loop, int64_t steps) {
    const Axis& axis = program_.loops[loop];
    indices_[loop] += steps;
    for (int i = 0, last = program_.output(); i <= last; ++i)
      offsets_[i] += steps * axis.strides[i];
  }

  const Program& program_;
  std::array<int64_t, kMaxRank> indices_ = {};
  std::array<int64_t, kMaxOperands> offsets_ = {};
};

}  // namespace opwire::cpu
