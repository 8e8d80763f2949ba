#include "tests/gpu/plain_libraries.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/core/element.h"

namespace opwire::test {
namespace {

using gpu::AttentionCall;
using gpu::ConvCall;
using gpu::GemmCall;
using gpu::StridedTensor;
using Direction = ConvCall::Direction;
using Inputs = absl::Span<const void* const>;

double Activate(double value, bool has_relu) { return has_relu && value < 0 ? 0 : value; }

std::vector<double> Load(const void* data, DType dtype, const StridedTensor& tensor) {
  std::vector<double> values(ElementCount(tensor.sizes));
  for (int64_t i = 0; data != nullptr && i < values.size(); ++i) {
    values[i] = LoadElement<double>(data, dtype, i);
  }
  return values;
}

// Offsets in x, the filter and y.
struct Term {
  int64_t x = 0;
  int64_t filter = 0;
  int64_t y = 0;
};

// Those of one image and one pair of channels, from the spatial axis `axis` on.
// NOLINTNEXTLINE(misc-no-recursion): once for each axis.
void ListTerms(const ConvCall& call, size_t axis, Term term, std::vector<Term>& terms) {
  if (axis == call.strides.size()) return terms.push_back(term);
  const size_t at = axis + 2;
  const int64_t reach = (call.filter.sizes[at] - 1) * call.dilations[axis] + 1;
  const int64_t padded = call.pad_begin[axis] + call.x.sizes[at] + call.pad_end[axis];
  for (int64_t out = 0; out * call.strides[axis] + reach <= padded; ++out) {
    for (int64_t tap = 0; tap < call.filter.sizes[at]; ++tap) {
      const int64_t in =
          out * call.strides[axis] + tap * call.dilations[axis] - call.pad_begin[axis];
      if (in < 0 || in >= call.x.sizes[at]) continue;
      ListTerms(call, axis + 1,
                {term.x + in * call.x.strides[at], term.filter + tap * call.filter.strides[at],
                 term.y + out * call.y.strides[at]},
                terms);
    }
  }
}

void Convolve(const ConvCall& call, const Inputs& inputs, void* output) {
  const bool forward = call.direction == Direction::kForward;
  const bool to_input = call.direction == Direction::kGradInput;
  const bool to_filter = call.direction == Direction::kGradFilter;
  auto x = Load(to_input ? nullptr : inputs[0], call.dtype, call.x);
  auto filter = Load(to_filter ? nullptr : inputs[1], call.dtype, call.filter);
  auto y = Load(forward ? nullptr : inputs[to_input ? 0 : 1], call.dtype, call.y);
  std::vector<Term> terms;
  ListTerms(call, 0, {}, terms);

  const int64_t in_group = call.filter.sizes[1];
  const int64_t out_group = call.y.sizes[1] / (call.x.sizes[1] / in_group);
  for (int64_t image = 0; image < call.x.sizes[0]; ++image) {
    for (int64_t out = 0; out < call.y.sizes[1]; ++out) {
      for (int64_t in = 0; in < in_group; ++in) {
        double* xs =
            &x[image * call.x.strides[0] + (out / out_group * in_group + in) * call.x.strides[1]];
        double* weights = &filter[out * call.filter.strides[0] + in * call.filter.strides[1]];
        double* ys = &y[image * call.y.strides[0] + out * call.y.strides[1]];
        for (const Term& term : terms) {
          if (forward) ys[term.y] += xs[term.x] * weights[term.filter];
          if (to_input) xs[term.x] += ys[term.y] * weights[term.filter];
          if (to_filter) weights[term.filter] += xs[term.x] * ys[term.y];
        }
      }
    }
  }
  for (int64_t i = 0; call.has_bias && i < y.size(); ++i) {
    y[i] += LoadElement<double>(inputs[2], call.dtype, i / call.y.strides[1] % call.y.sizes[1]);
  }
  const std::vector<double>& gradient = to_input ? x : filter;
  const std::vector<double>& result = forward ? y : gradient;
  for (int64_t i = 0; i < result.size(); ++i)
    StoreElement(output, call.dtype, i, Activate(result[i], call.has_relu));
}

void Multiply(const GemmCall& call, const Inputs& inputs, void* output) {
  for (int64_t index = 0; index < call.batch * call.n * call.m; ++index) {
    const auto load = [&](const void* data, const GemmCall::Operand& operand, int64_t row,
                          int64_t column) {
      if (operand.transposed) std::swap(row, column);
      const int64_t matrix = index / (call.n * call.m) * operand.batch_stride;
      return LoadElement<double>(data, call.dtype, matrix + column * operand.leading + row);
    };
    double sum = call.has_bias ? LoadElement<double>(inputs[2], call.dtype, index % call.m) : 0;
    for (int64_t k = 0; k < call.k; ++k) {
      sum += load(inputs[1], call.a, index % call.m, k) *
             load(inputs[0], call.b, k, index / call.m % call.n);
    }
    StoreElement(output, call.dtype, index, Activate(sum, call.has_relu));
  }
}

double ComputeDot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

void AddScaled(double factor, const double* source, double* target, int64_t count) {
  for (int64_t i = 0; i < count; ++i) target[i] += factor * source[i];
}

std::vector<double> ComputeWeights(const AttentionCall& call, const double* query,
                                   const double* keys, int64_t row) {
  std::vector<double> weights(call.is_causal ? std::min(row + 1, call.keys) : call.keys);
  for (int64_t i = 0; i < weights.size(); ++i) {
    weights[i] = call.scale * ComputeDot(query, keys + i * call.depth, call.depth);
  }
  const double largest = std::ranges::max(weights);
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - largest);
  for (double& weight : weights) weight /= total;
  return weights;
}

void RunAttention(const AttentionCall& call, const KernelArgs& args) {
  const int64_t row_count = call.batch * call.heads * call.rows;
  const int64_t key_count = call.batch * call.key_heads * call.keys;
  const auto query = Load(args.inputs[0], call.dtype, {{row_count, call.depth}});
  const auto key = Load(args.inputs[1], call.dtype, {{key_count, call.depth}});
  const auto value = Load(args.inputs[2], call.dtype, {{key_count, call.width}});
  const auto dy =
      Load(call.is_backward ? args.inputs[3] : nullptr, call.dtype, {{row_count, call.width}});
  std::vector<double> y(dy.size());
  std::vector<double> gradients[] = {std::vector<double>(query.size()),
                                     std::vector<double>(key.size()),
                                     std::vector<double>(value.size())};
  for (int64_t row = 0; row < row_count; ++row) {
    const int64_t first_key = row / call.rows / (call.heads / call.key_heads) * call.keys;
    const int64_t query_offset = row * call.depth;
    const int64_t y_offset = row * call.width;
    const std::vector<double> weights =
        ComputeWeights(call, &query[query_offset], &key[first_key * call.depth], row % call.rows);
    for (int64_t i = 0; i < weights.size(); ++i) {
      AddScaled(weights[i], &value[(first_key + i) * call.width], &y[y_offset], call.width);
    }
    const double mean = ComputeDot(&dy[y_offset], &y[y_offset], call.width);
    for (int64_t i = 0; call.is_backward && i < weights.size(); ++i) {
      const int64_t key_offset = (first_key + i) * call.depth;
      const int64_t value_offset = (first_key + i) * call.width;
      const double factor = call.scale * weights[i] *
                            (ComputeDot(&dy[y_offset], &value[value_offset], call.width) - mean);
      AddScaled(factor, &key[key_offset], &gradients[0][query_offset], call.depth);
      AddScaled(factor, &query[query_offset], &gradients[1][key_offset], call.depth);
      AddScaled(weights[i], &dy[y_offset], &gradients[2][value_offset], call.width);
    }
  }
  for (size_t index = 0; index < args.outputs.size(); ++index) {
    const std::vector<double>& result = call.is_backward ? gradients[index] : y;
    for (int64_t i = 0; i < result.size(); ++i) {
      StoreElement(args.outputs[index], call.dtype, i, result[i]);
    }
  }
}

template <typename Call>
Kernel MakeKernel(const char* name, const Call& call,
                  void (*work)(const Call&, const Inputs&, void*)) {
  return {
      .name = absl::StrCat(name, call.has_bias ? "_bias" : "", call.has_relu ? "_relu" : ""),
      .run = [call, work](const KernelArgs& args) { work(call, args.inputs, args.outputs[0]); }};
}

bool IsUnsupported(DType dtype) { return dtype == DType::kBF16 || dtype == DType::kF64; }

}  // namespace

absl::StatusOr<Kernel> PlainLibraries::PlanConv(const ConvCall& call) {
  if (IsUnsupported(call.dtype)) return absl::UnimplementedError("no engine");
  return MakeKernel("plain:conv", call, Convolve);
}

absl::StatusOr<Kernel> PlainLibraries::PlanGemm(const GemmCall& call) {
  if (IsUnsupported(call.dtype) && (call.has_bias || call.has_relu)) {
    return absl::UnimplementedError("no epilogue");
  }
  return MakeKernel("plain:gemm", call, Multiply);
}

absl::StatusOr<Kernel> PlainLibraries::PlanAttention(const AttentionCall& call) {
  if (IsUnsupported(call.dtype)) return absl::UnimplementedError("no engine");
  return Kernel{.name = "plain:attention",
                .run = [call](const KernelArgs& args) { RunAttention(call, args); }};
}

}  // namespace opwire::test
