// Builds cuDNN plans for a described H100, which needs no GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "kernels/gpu/cublas_gemm.h"
#include "kernels/gpu/cudnn_attention.h"
#include "kernels/gpu/cudnn_conv.h"
#include "kernels/gpu/lowering.h"
#include "kernels/graph/program.h"
#include "tests/support/json_attributes.h"

namespace opwire::gpu {
namespace {

using nlohmann::json;

json Read(const std::string& path) {
  return json::parse(std::ifstream(OPWIRE_SOURCE_DIR "/" + path));
}

class DescribedH100 : public Libraries {
 public:
  absl::StatusOr<Kernel> PlanConv(const ConvCall& call) override {
    const auto [entry, is_new] = plans_.try_emplace(call);
    if (is_new) entry->second = PlanCudnnConv(call, device_);
    if (!entry->second.ok()) return entry->second.status();
    if (entry->second->uses_tensor_cores) ++tensor_core_plans;
    return entry->second->kernel;
  }
  absl::StatusOr<Kernel> PlanGemm(const GemmCall& call) override { return PlanCublasGemm(call); }
  absl::StatusOr<Kernel> PlanAttention(const AttentionCall& call) override {
    absl::StatusOr<Kernel> kernel = PlanCudnnAttention(call, device_);
    attention_status.Update(kernel.status());
    return kernel;
  }

  absl::Status attention_status;
  int tensor_core_plans = 0;

 private:
  std::string device_ = Read("tests/data/h100.json").dump();
  std::map<ConvCall, absl::StatusOr<CudnnConv>> plans_;
};

// Forward, with every gradient.
Graph GraphOf(const json& entry, DType dtype) {
  Attrs attrs;
  for (const auto& [name, attr] : test::AttributesOf(entry.at("attrs"))) {
    attrs.push_back({name, test::ConvertAttribute<AttrValue>(attr)});
  }
  Signature signature;
  for (const json& shape : entry.at("inputs")) {
    signature.inputs.push_back({dtype, Shape(shape.begin(), shape.end())});
  }
  const Model model =
      Model::OfOp(entry.at("op").get<std::string>(), attrs, signature.inputs.size());
  const Graph forward = BuildProgram(model, signature).graph;
  signature.output_grads = {forward.values[forward.outputs[0]]};
  return BuildProgram(model, signature).graph;
}

// Those of the conformance cases and of the benchmark, which runs in both layouts.
std::vector<json> Convolutions() {
  std::vector<json> entries = Read("tests/data/cases.json").at("cases");
  for (const json& group : Read("bench/workloads.json")) {
    for (json entry : group) {
      entries.push_back(entry);
      auto& shape = entry["inputs"][0].get_ref<json::array_t&>();
      if (shape.size() < 3) continue;
      std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
      entry["attrs"]["data_format"] = "NHWC";
      entries.push_back(entry);
    }
  }
  std::erase_if(entries, [](const json& entry) {
    return !absl::StrContains(entry.at("op").get<std::string>(), "conv") ||
           entry.at("inputs")[0][0] == 0;
  });
  return entries;
}

// None is left to the general kernels.
void ExpectTunedKernelInEveryDirection(const GpuPlan& plan) {
  std::set<std::string> directions;
  for (const auto& [step, launches] : plan.steps) {
    std::string_view name = step.kernel.name;
    if (absl::ConsumePrefix(&name, "cudnn:") || absl::ConsumePrefix(&name, "generated:grouped_")) {
      directions.emplace(absl::StripSuffix(name.substr(0, name.find(':')), "_bias"));
    }
  }
  EXPECT_EQ(directions, (std::set<std::string>{"conv", "conv_grad_filter", "conv_grad_input"}));
}

class PlansTest : public testing::TestWithParam<DType> {};

TEST_P(PlansTest, EveryConvolutionHasAPlanInEveryDirection) {
  DescribedH100 h100;
  const std::vector<json> entries = Convolutions();
  ASSERT_GT(entries.size(), 50);
  for (const json& entry : entries) {
    SCOPED_TRACE(entry.dump());
    ExpectTunedKernelInEveryDirection(PlanGraph(GraphOf(entry, GetParam()), {}, h100));
  }
  if (GetParam() == DType::kF32) {
    EXPECT_EQ(h100.tensor_core_plans, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Types, PlansTest,
                         testing::Values(DType::kF64, DType::kF32, DType::kF16, DType::kBF16),
                         [](const auto& test) { return NameOf(test.param); });

TEST(TensorCoresTest, ServeADenseLayerWithABiasWhereverTheyMay) {
  const json dense = json::parse(R"({"op": "conv2d", "attrs": {"data_format": "NHWC"},
                                     "inputs": [[8, 56, 56, 64], [64, 64, 3, 3], [64]]})");
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    DescribedH100 h100;
    ExpectTunedKernelInEveryDirection(
        PlanGraph(GraphOf(dense, dtype), {.allow_tf32 = dtype == DType::kF32}, h100));
    EXPECT_EQ(h100.tensor_core_plans, 3) << NameOf(dtype);
  }
}

// Of the forward and the backward pass, with four query heads for each key head.
std::vector<Kernel> PlanAttentionKernels(DescribedH100& h100, DType dtype, int length,
                                         bool is_causal) {
  const json key = {4, 4, length, 64};
  const json entry = {{"op", "attention"},
                      {"attrs", {{"is_causal", is_causal}}},
                      {"inputs", {{4, 16, length, 64}, key, key}}};
  std::vector<Kernel> kernels;
  for (const auto& [step, launches] : PlanGraph(GraphOf(entry, dtype), {}, h100).steps) {
    if (step.kernel.name.starts_with("cudnn:attention")) kernels.push_back(step.kernel);
  }
  return kernels;
}

TEST(AttentionPlansTest, UseCudnnIn16BitsWithABoundedWorkspace) {
  DescribedH100 h100;
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    for (const int length : {128, 4099}) {
      const auto kernels = PlanAttentionKernels(h100, dtype, length, dtype == DType::kBF16);
      ASSERT_EQ(kernels.size(), 2) << length << " " << h100.attention_status;
      for (const Kernel& kernel : kernels) EXPECT_LT(kernel.scratch_bytes, 300 << 20);
    }
  }
  EXPECT_TRUE(PlanAttentionKernels(h100, DType::kF32, 128, false).empty());
  EXPECT_TRUE(PlanAttentionKernels(h100, DType::kBF16, 64, false).empty());
  EXPECT_TRUE(PlanAttentionKernels(h100, DType::kBF16, 333, false).empty());
}

}  // namespace
}  // namespace opwire::gpu
