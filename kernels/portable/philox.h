// Counter-based random numbers: Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As
// Easy as 1, 2, 3". Every device draws the same numbers, in any order. NVRTC compiles this header
// too.
#pragma once

#include <cstdint>

#include "kernels/portable/arithmetic.h"

namespace opwire::portable {

// The state's seed is the key, and its offset is the upper half of the counter. So each state has a
// stream of its own.
struct RandomState {
  uint64_t seed;
  uint64_t offset;
};

// Four consecutive numbers of a stream.
struct RandomBlock {
  static constexpr int kSize = 4;

  uint32_t words[kSize];

  RandomBlock(const RandomState& state, uint64_t block_index)
      : words{static_cast<uint32_t>(block_index), static_cast<uint32_t>(block_index >> 32),
              static_cast<uint32_t>(state.offset), static_cast<uint32_t>(state.offset >> 32)} {
    auto low_key = static_cast<uint32_t>(state.seed);
    auto high_key = static_cast<uint32_t>(state.seed >> 32);
    OPWIRE_UNROLL
    for (int round = 0; round < 10; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * words[0];
      const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
      words[0] = static_cast<uint32_t>(second >> 32) ^ words[1] ^ low_key;
      words[1] = static_cast<uint32_t>(second);
      words[2] = static_cast<uint32_t>(first >> 32) ^ words[3] ^ high_key;
      words[3] = static_cast<uint32_t>(first);
      low_key += 0x9E3779B9;
      high_key += 0xBB67AE85;
    }
  }

  // A multiple of 2^-24 in [0, 1).
  float GetUniform(int index) const {
    return static_cast<float>(static_cast<int32_t>(words[index] >> 8)) * 0x1p-24F;
  }
};

// An index for each element.
struct RandomFunction {
  IndexedTensors tensors;
  int64_t start;
  Divider row_length;
  int64_t row_stride;
  float threshold;
  DType dtype;

  void operator()(int64_t index) const {
    int64_t row = index;
    const int64_t column = row_length.Split(row);
    const uint64_t position = start + row * row_stride + column;
    const RandomBlock block(*static_cast<const RandomState*>(tensors.inputs[0]),
                            position / RandomBlock::kSize);
    float number = 0;
    OPWIRE_UNROLL
    for (int i = 0; i < RandomBlock::kSize; ++i) {
      if (position % RandomBlock::kSize == i) number = block.GetUniform(i);
    }
    if (dtype == DType::kF32) {
      static_cast<float*>(tensors.outputs[0])[index] = number;
    } else {
      static_cast<uint8_t*>(tensors.outputs[0])[index] = number >= threshold ? 1 : 0;
    }
  }
};

}  // namespace opwire::portable
