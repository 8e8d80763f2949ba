// Ops that draw from a random state: the distributions, dropout and attention.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "tests/ops/reference/tape.h"

namespace opwire::test::reference {
namespace {

// Number `index` of the stream, as docs/ops.md defines it.
double DrawNumber(const Array& state, uint64_t index) {
  constexpr uint64_t kWord = 0xffffffff;
  const uint64_t seed = static_cast<int64_t>(state.data[0].value);
  const uint64_t offset = static_cast<int64_t>(state.data[1].value);
  std::array<uint64_t, 4> counter = {index / 4 & kWord, index / 4 >> 32, offset & kWord,
                                     offset >> 32};
  for (uint64_t round = 0; round < 10; ++round) {
    const uint64_t low = counter[0] * 0xD2511F53, high = counter[2] * 0xCD9E8D57;
    counter = {(high >> 32 ^ counter[1] ^ (seed + round * 0x9E3779B9)) & kWord, high & kWord,
               (low >> 32 ^ counter[3] ^ ((seed >> 32) + round * 0xBB67AE85)) & kWord, low & kWord};
  }
  return static_cast<double>(counter[index % 4] >> 8) * 0x1p-24;
}

double DrawDropoutFactor(const Array& state, int64_t index, double probability) {
  return DrawNumber(state, index) >= static_cast<float>(probability) ? 1 / (1 - probability) : 0;
}

Op MakeDistribution(double (*transform)(double first, double second, const Attrs& attrs)) {
  return [=](const Inputs& inputs, const Attrs& attrs) -> Evaluation {
    Array state({2});
    std::ranges::copy(inputs[0].data, state.data.begin());
    Values y = Zeros(attrs.Ints({"shape"}, 1, 0));
    y.dtype = attrs.Word({"dtype"}, "f32") == "f64" ? DType::kF64 : DType::kF32;
    for (int64_t i = 0; i < y.size(); ++i) {
      const auto draw = [&](int part) {
        const double low_bits = DrawNumber(state, (part + 2) * y.size() + i) * 0x1p-24;
        return DrawNumber(state, part * y.size() + i) + (y.dtype == DType::kF64 ? low_bits : 0);
      };
      y.data[i] = transform(draw(0), draw(1), attrs);
    }
    return {{y}};
  };
}

double TransformToUniform(double first, double /*second*/, const Attrs& attrs) {
  return std::lerp(attrs.Number({"min"}, 0), attrs.Number({"max"}, 1), first);
}

double TransformToNormal(double first, double second, const Attrs& attrs) {
  return attrs.Number({"mean"}, 0) + attrs.Number({"std"}, 1) * std::sqrt(-2 * std::log1p(-first)) *
                                         std::cos(2 * std::numbers::pi * second);
}

Evaluation Dropout(const Inputs& inputs, const Attrs& attrs) {
  Values mask{.shape = inputs[0].shape, .dtype = DType::kBool};
  Evaluation evaluation = Recorded([&](const Arrays& in, const Attrs&) {
    Array y = in[0];
    for (Number& each : y.data) {
      const double factor = DrawDropoutFactor(in[1], mask.size(), attrs.Number({"p"}, 0.5));
      mask.data.push_back(factor != 0 ? 1 : 0);
      each = each * factor;
    }
    return y;
  })(inputs, attrs);
  evaluation.outputs.push_back(mask);
  return evaluation;
}

Array ComputeAttention(const Arrays& in, const Attrs& attrs, const Values* mask) {
  constexpr double kMasked = -std::numeric_limits<double>::infinity();
  const Array &query = in[0], &key = in[1], &value = in[2];
  const int64_t depth = query.shape[3], key_count = key.shape[2], width = value.shape[3];
  const double scale = attrs.Number({"scale"}, 1 / std::sqrt(depth));
  const double probability = attrs.Number({"dropout_p"}, 0);
  const Shape rows(query.shape.begin(), query.shape.end() - 1);
  Array y({rows[0], rows[1], rows[2], width});
  int64_t row = -1;
  for (const Shape& at : Indices(rows)) {
    ++row;
    const int64_t first_key = (at[0] * key.shape[1] + at[1] * key.shape[1] / rows[1]) * key_count;
    std::vector<std::pair<int64_t, Number>> scores;  // of the visible keys
    double largest = kMasked;
    for (int64_t j = 0; j < key_count && (j <= at[2] || !attrs.Flag({"is_causal"}, false)); ++j) {
      Number bias = mask != nullptr ? in[3][{at[0], at[1], at[2], j}] : 0;
      if (mask != nullptr && mask->dtype == DType::kBool) bias = bias.value != 0 ? 0 : kMasked;
      if (bias.value == kMasked) continue;
      Number product = 0;
      for (int64_t i = 0; i < depth; ++i)
        product = product + query.data[row * depth + i] * key.data[(first_key + j) * depth + i];
      largest = std::max(largest, scores.emplace_back(j, product * scale + bias).second.value);
    }
    Number total = 0;
    for (auto& [j, score] : scores) total = total + (score = Exp(score - largest));
    for (const auto& [j, weight] : scores) {
      const double factor =
          probability > 0 ? DrawDropoutFactor(in.back(), row * key_count + j, probability) : 1;
      const Number share = weight / total * factor;
      for (int64_t i = 0; i < width; ++i) {
        Number& sum = y.data[row * width + i];
        sum = sum + share * value.data[(first_key + j) * width + i];
      }
    }
  }
  return y;
}

Evaluation Attention(const Inputs& inputs, const Attrs& attrs) {
  const Values* mask = inputs.size() > 3 && inputs[3].dtype != DType::kI64 ? &inputs[3] : nullptr;
  return Recorded([=](const Arrays& in, const Attrs& given) {
    return ComputeAttention(in, given, mask);
  })(inputs, attrs);
}

const Registration kOps[] = {
    {{"uniform"}, MakeDistribution(TransformToUniform)},
    {{"normal"}, MakeDistribution(TransformToNormal)},
    {{"dropout"}, Dropout},
    {{"attention"}, Attention},
};

}  // namespace
}  // namespace opwire::test::reference
