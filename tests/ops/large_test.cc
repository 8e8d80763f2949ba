// Calls large enough for long sums and teams of threads, where libraries have known faults.
#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "absl/strings/str_join.h"
#include "tests/ops/conformance.h"
#include "tests/support/status.h"

namespace opwire::test {
namespace {

class Large : public Conformance {
 protected:
  Case Convolution(const char* layout, const Shape& x, const Shape& filter,
                   client::Attributes attrs) {
    attrs["data_format"] = layout;
    return {"conv2d",
            {random_.Uniform(InLayout(x, layout)), random_.Uniform(filter),
             random_.Uniform({filter[0]})},
            attrs};
  }

  // One call for each kind of kernel, with odd sizes.
  std::vector<Case> Assorted(const char* layout) {
    const Values x = random_.Uniform(InLayout({5, 24, 45, 51}, layout)),
                 scale = random_.Uniform({24}, 0.5, 1);
    return {
        Convolution(layout, {5, 20, 29, 31}, {24, 20, 3, 3}, {{"paddings", 1}}),
        Convolution(layout, {5, 40, 45, 51}, {40, 1, 5, 5}, {{"paddings", 2}, {"groups", 40}}),
        Convolution(layout, {5, 32, 45, 51}, {32, 4, 3, 3}, {{"strides", 2}, {"groups", 8}}),
        {"max_pool2d_with_index",
         {x},
         {{"kernel_size", 3}, {"strides", 2}, {"paddings", 1}, {"data_format", layout}}},
        {"pool2d",
         {x},
         {{"kernel_size", 3}, {"paddings", 1}, {"pooling_type", "avg"}, {"data_format", layout}}},
        {"batch_norm",
         {x, scale, scale, scale, scale},
         {{"is_test", false}, {"data_format", layout}}},
        {"softmax", {x}, {{"axis", 1}}},
        {"sigmoid", {x}}};
  }

  Random random_{11};
};

constexpr std::array kLayouts = {"NCHW", "NHWC"};

TEST_F(Large, EachKindOfKernelMatches) {
  for (const char* layout : kLayouts) {
    for (const Case& call : Assorted(layout)) {
      Check(call, DType::kF32);
      Check(call, random_.Pick({DType::kF64, DType::kF16, DType::kBF16}));
    }
  }
}

TEST_F(Large, AveragesOfConstantDataKeepTheirBounds) {
  for (const char* layout : kLayouts) {
    const Values x = Constant(InLayout({1, 2, 500, 501}, layout), 1000.1);
    for (client::Attributes attrs :
         {client::Attributes{{"global_pooling", true}, {"kernel_size", 1}},
          {{"adaptive", true}, {"kernel_size", {1, 2}}},
          {{"kernel_size", 500}}}) {
      attrs.insert({{"pooling_type", "avg"}, {"data_format", layout}});
      CheckAllTypes({"pool2d", {x}, attrs}, {.gradients = false});
    }
  }
  CheckAllTypes({"softmax", {Constant({2, 100'003}, 1000.1)}}, {.gradients = false});
}

TEST_F(Large, BatchNormKeepsItsBoundsFarFromZero) {
  for (const char* layout : kLayouts) {
    const Shape shape = InLayout({8, 2, 150, 151}, layout);
    const Values ones = Constant({2}, 1);
    Case call{"batch_norm",
              {random_.Uniform(shape, 990, 1010), ones, ones, ones, ones},
              {{"is_test", false}, {"data_format", layout}}};
    CheckAllTypes(call);
    call.attrs["is_test"] = true;
    call.inputs[0] = Constant(shape, 1.1);
    CheckAllTypes(call, {.output_grad = Constant(shape, 0.1)});
  }
}

TEST_F(Large, BiasAndFilterGradientsKeepTheirBoundsOverALargeBatch) {
  for (const char* layout : kLayouts) {
    for (const int groups : {1, 4}) {
      Case call = Convolution(layout, {32, 4, 80, 80}, {4, 4 / groups, 3, 3},
                              {{"paddings", 1}, {"groups", groups}});
      const Shape shape = call.inputs[0].shape;
      // Numbers of one sign, whose rounding errors do not cancel as readily.
      call.inputs[0] = random_.Uniform(shape, 0, 1);
      for (const DType dtype : {DType::kF32, DType::kBF16})
        Check(call, dtype, {.output_grad = Constant(shape, 0.1)});
    }
  }
}

// oneDNN's filter gradient is wrong or crashes for some of these.
TEST_F(Large, StridedPointwiseConvolutionWithFewChannelsOnEachThreadCount) {
  for (const char* threads : {"1", "2", "3", "4"}) {
    ServerOptions settings = ServerSettings();
    settings.environment["OPWIRE_THREADS"] = threads;
    const ServerProcess server(settings);
    client::Client client(server.address());
    SCOPED_TRACE(testing::Message() << threads << " threads");
    for (int channels = 1; channels <= 9; ++channels) {
      for (const char* layout : kLayouts) {
        Check(Convolution(layout, {2, channels, 9, 10}, {5, channels, 1, 1}, {{"strides", 2}}),
              DType::kF32, {.client = &client});
      }
      Check(Convolution("NHWC", {4, channels, 64, 66}, {48, channels, 1, 1}, {{"strides", 2}}),
            DType::kF32, {.client = &client});
    }
  }
}

std::string BitsOf(const client::Result& result) {
  std::string bits;
  for (const auto* tensors : {&result.outputs, &result.grads}) {
    for (const client::Tensor& tensor : *tensors) {
      bits.append(reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size());
    }
  }
  return bits;
}

// Threads run the same call at once, which a plan with scratch memory of its own would not survive.
TEST_F(Large, ResultsHaveTheSameBitsUnderLoad) {
  for (const char* layout : kLayouts) {
    std::vector<Case> calls = Assorted(layout);
    calls.push_back(Convolution(layout, {1, 16, 14, 14}, {16, 16, 3, 3}, {}));
    for (const Case& call : calls) {
      const std::vector<client::Tensor> inputs = InputsOf(call, DType::kF32);
      const Shape y = Must(Call(call, inputs, {})).outputs[0].shape();
      const client::CallOptions options = {
          .output_grads = {ToTensor(random_.Uniform(y), DType::kF32)}};
      const std::string alone = BitsOf(Must(Call(call, inputs, options)));
      std::vector<std::jthread> threads(4);
      for (std::jthread& thread : threads) {
        thread = std::jthread([&] {
          for (int repeat = 0; repeat < 2; ++repeat) {
            const auto result = Call(call, inputs, options);
            EXPECT_TRUE(result.ok() && BitsOf(*result) == alone)
                << ToString(call) << ": " << result.status();
          }
        });
      }
    }
  }
}

TEST_F(Large, TheResNetStemRunsOnAJitKernelOfOneDnn) {
  if (Device() != "cpu") GTEST_SKIP() << "oneDNN serves the CPU only";
  for (const char* layout : kLayouts) {
    const Case stem =
        Convolution(layout, {1, 3, 224, 224}, {64, 3, 7, 7}, {{"strides", 2}, {"paddings", 3}});
    const std::vector<std::string> kernels = Must(Call(stem, DType::kF32)).kernels;
    const auto is_jit = [](const std::string& kernel) {
      const auto has = [&](const char* word) { return absl::StrContains(kernel, word); };
      // oneDNN calls its slow fallback gemm:jit.
      return has("onednn") && (has("jit") || has("brg")) && !has("gemm:jit");
    };
    EXPECT_TRUE(std::ranges::any_of(kernels, is_jit)) << absl::StrJoin(kernels, ", ");
  }
}

}  // namespace
}  // namespace opwire::test
