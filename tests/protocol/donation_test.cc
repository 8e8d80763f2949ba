// Inputs that a call frees, and whose memory its results may take.
#include <gtest/gtest.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/protocol/fixture.h"

namespace opwire::test {
namespace {

using client::Graph;
using client::Result;
using client::Tensor;

class DonationTest : public Served {
 protected:
  // Reads x only in its first step. An index out of range fails it, and otherwise it gives x + 1.
  DonationTest() {
    const std::string picked = graph_.Add("gather", {graph_.Input("x"), graph_.Input("indices")});
    graph_.Output(graph_.Add("scale", {picked}, {{"bias", 1}}));
  }

  Floats Read(const Tensor& tensor) { return FloatsOf(Must(client().Fetch(tensor))); }

  Graph graph_;
  const Floats values_ = {10, 20};
  const Tensor indices_{{2}, std::vector<int32_t>{0, 1}};
  const Tensor bad_indices_{{2}, std::vector<int32_t>{0, 2}};
  const client::CallOptions donate_ = {.keep = true, .donate = {0}};
};

TEST_F(DonationTest, FreesItsInputOnlyIfTheCallSucceeds) {
  const Tensor x = Must(client().Put(Vector(values_)));
  EXPECT_TRUE(Fails(client().Run(graph_, {x, bad_indices_}, donate_), Code::kInvalidArgument));
  EXPECT_TRUE(Fails(client().Run(graph_, {x, Vector({0})}, donate_), Code::kInvalidArgument));
  Must(client().Validate(graph_, {x, indices_}, donate_));
  EXPECT_EQ(Read(x), values_);
  EXPECT_EQ(Read(Must(client().Run(graph_, {x, indices_}, donate_)).outputs.at(0)),
            (Floats{11, 21}));
  EXPECT_TRUE(Fails(client().Fetch(x), Code::kNotFound));
}

TEST_F(DonationTest, NamesOnlyResidentInputs) {
  const Tensor x = Must(client().Put(Vector(values_)));
  for (const uint32_t index : {1U, 2U, UINT32_MAX}) {
    EXPECT_TRUE(Fails(client().Run(graph_, {x, indices_}, {.donate = {0, index}}),
                      Code::kInvalidArgument, "not a resident tensor"));
  }
  EXPECT_EQ(FloatsOf(Must(client().Run(graph_, {x, indices_}, {.donate = {0, 0}})).outputs.at(0)),
            (Floats{11, 21}));
}

TEST_F(DonationTest, LeavesMemoryThatSomethingElseReads) {
  const auto put = [&] { return Must(client().Put(Vector(values_))); };
  Tensor x = put();
  const Tensor view =
      Must(client().Run("reshape", {x}, {{"shape", {1, 2}}}, {.keep = true})).outputs[0];
  Must(client().Run(graph_, {x, indices_}, donate_));
  EXPECT_EQ(Read(view), values_);

  x = put();
  const Result forward = Must(client().Run("multiply", {x, x}, {}, {.save = true}));
  Must(client().Run(graph_, {x, indices_}, donate_));
  EXPECT_EQ(
      FloatsOf(Must(client().Backward(forward.saved, {.output_grads = {Vector({1, 1})}})).grads[0]),
      values_);

  // The same call reads it later under another name, or gives it as an output.
  x = put();
  Graph twice = graph_;
  twice.Output(twice.Add("cumsum", {twice.Input("again")}));
  twice.Output(twice.Add("add", {twice.outputs()[1], "again"}));
  EXPECT_EQ(Read(Must(client().Run(twice, {x, indices_, x}, donate_)).outputs.at(2)),
            (Floats{20, 50}));
  graph_.Output("x");
  EXPECT_EQ(Read(Must(client().Run(graph_, {put(), indices_}, donate_)).outputs.at(1)), values_);
}

TEST_F(DonationTest, AFailedStepOfAPipelineLeavesItsInput) {
  std::vector<Tensor> states = {Must(client().Put(Vector(values_)))};
  for (int step = 0; step < 40; ++step) {
    states.push_back(
        client()
            .Submit(graph_, {states.back(), step == 30 ? bad_indices_ : indices_}, donate_)
            .Kept());
  }
  EXPECT_TRUE(Fails(client().Fetch(states.back()), Code::kNotFound));
  EXPECT_TRUE(Fails(client().Fetch(states[29]), Code::kNotFound));
  EXPECT_EQ(Read(states[30]), (Floats{40, 50}));
}

TEST_F(DonationTest, AnOptimizerStepFitsWhereItsResultsAloneWouldNot) {
  constexpr int kParamCount = 12;
  constexpr int64_t kElementCount = kMiB / sizeof(float);
  UseOwnServer({"--memory-limit", "128MiB"});
  Graph step;
  step.Input("grad");
  step.Input("rate");
  const Tensor zeros = Vector(Floats(2 * kElementCount));
  std::vector<Tensor> inputs = {Must(client().Put(Vector(Floats(2 * kElementCount, 1)))),
                                Vector({1})};
  client::CallOptions options = {.keep = true};
  for (int i = 0; i < kParamCount; ++i) {
    client::Node node{.op = "adamw", .attrs = {{"weight_decay", 0}}};
    for (const std::string name : {"param", "moment1", "moment2", "step"}) {
      node.inputs.push_back(step.Input(absl::StrCat(name, i)));
      node.outputs.push_back(absl::StrCat("new_", name, i));
      step.Output(node.outputs.back());
      options.donate.push_back(inputs.size());
      inputs.push_back(
          Must(client().Put(name == "step" ? Tensor({}, std::vector<int64_t>{0}) : zeros)));
    }
    node.inputs.insert(node.inputs.begin() + 1, {"grad", "rate"});
    step.Add(std::move(node));
  }
  EXPECT_TRUE(Fails(client().Run(step, inputs, {.keep = true}), Code::kResourceExhausted));

  // Each step can find its donors only once the one before it has ended.
  for (int i = 0; i < 5; ++i) {
    const client::Future future = client().Submit(step, inputs, options);
    for (uint32_t output = 0; output + 2 < inputs.size(); ++output)
      inputs[output + 2] = future.Kept(output);
  }
  for (size_t i = 2; i < inputs.size(); i += 4) {
    const Floats param = Read(inputs[i]);
    EXPECT_NEAR(std::ranges::min(param), -5, 1e-4);
    EXPECT_NEAR(std::ranges::max(param), -5, 1e-4);
  }
}

}  // namespace
}  // namespace opwire::test
