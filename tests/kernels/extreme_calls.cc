#include "tests/kernels/extreme_calls.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

#include "absl/functional/overload.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"

namespace opwire {
namespace {

class CallGenerator {
 public:
  CallGenerator(const OpDef& op, std::mt19937& random)
      : op_(op), random_(random), call_{std::string(op.name)} {}

  ExtremeCall Generate() {
    if (NameContains("conv")) {
      AddConvolution();
    } else if (NameContains("pool")) {
      AddPooling();
    } else if (op_.name == "matmul" || op_.name == "linear") {
      AddProduct();
    } else if (op_.name == "attention") {
      AddAttention();
    } else if (op_.name == "embedding" || NameContains("index") || op_.name == "gather" ||
               op_.name == "scatter") {
      AddIndexing();
    } else {
      AddGeneralOp();
    }
    return call_;
  }

 private:
  int64_t Pick(std::initializer_list<int64_t> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  bool NameContains(std::string_view text) const { return absl::StrContains(op_.name, text); }
  void AddInput(Shape shape) { call_.inputs.push_back({dtype_, std::move(shape)}); }
  void SetAttr(const char* name, AttrValue value) {
    call_.attrs.push_back({name, std::move(value)});
  }

  // Whatever the rank, the product of that many reaches about a million.
  int64_t PickSize(size_t rank) {
    const int64_t large = rank == 1 ? 300'000 : rank == 2 ? 600 : 70;
    return Pick({1, 1, 2, 7, large / 4, large / 2, large, rank > 1 ? 20'000 : large});
  }

  Shape PickShape(size_t rank) {
    Shape shape(rank);
    for (int64_t& size : shape) size = PickSize(rank);
    return shape;
  }

  size_t GetSpatialRank() const { return NameContains("1d") ? 1 : NameContains("3d") ? 3 : 2; }

  void AddImages(int64_t channels, Shape spatial) {
    const bool is_channel_last = Pick({0, 1}) == 1;
    spatial.insert(is_channel_last ? spatial.end() : spatial.begin(), channels);
    spatial.insert(spatial.begin(), Pick({1, 1, 3}));
    AddInput(std::move(spatial));
    SetAttr("data_format", is_channel_last ? "NHWC" : "NCHW");
  }

  // Returns the kernel's sizes.
  Ints AddWindow(const Shape& spatial) {
    Ints kernel, strides, dilations, paddings;
    for (const int64_t size : spatial) {
      kernel.push_back(Pick({1, 3, size, size / 2 + 1, PickSize(spatial.size())}));
      strides.push_back(Pick({1, 1, 1, 2, kernel.back(), 1000}));
      dilations.push_back(Pick({1, 1, 1, 1, 2, 1000}));
      const int64_t span = (kernel.back() - 1) * dilations.back() + 1;
      paddings.push_back(Pick({0, 0, span / 2, span - 1, 300}));
    }
    SetAttr("strides", strides);
    SetAttr("dilations", dilations);
    SetAttr("paddings", paddings);
    return kernel;
  }

  void AddConvolution() {
    const int64_t groups = Pick({1, 1, 1, 16});
    const int64_t inputs = Pick({1, 1, 3, 16});
    const int64_t outputs = Pick({1, 1, 3, 16});
    const Shape spatial = PickShape(GetSpatialRank());
    AddImages(groups * inputs, spatial);
    Shape filter = NameContains("transpose") ? Shape{groups * inputs, outputs}
                                             : Shape{groups * outputs, inputs};
    for (const int64_t size : AddWindow(spatial)) filter.push_back(size);
    AddInput(filter);
    SetAttr("groups", groups);
  }

  void AddPooling() {
    const Shape spatial = PickShape(GetSpatialRank());
    AddImages(Pick({1, 1, 3, 16}), spatial);
    SetAttr("kernel_size", AddWindow(spatial));
    SetAttr("adaptive", Pick({0, 0, 0, 1}) == 1);
    if (!NameContains("max")) SetAttr("pooling_type", Pick({0, 1}) == 1 ? "avg" : "max");
  }

  void AddProduct() {
    const auto pick_size = [&] { return Pick({1, 1, 2, 33, 1500, 300'000}); };
    const int64_t depth = pick_size();
    AddInput({pick_size(), pick_size(), depth});
    AddInput({depth, pick_size()});
    if (op_.name == "matmul" && Pick({0, 1}) == 1) {
      call_.inputs[1].shape.insert(call_.inputs[1].shape.begin(), call_.inputs[0].shape[0]);
    }
  }

  void AddAttention() {
    const auto pick_size = [&] { return Pick({1, 1, 2, 33, 1500, 130'000}); };
    const int64_t batch = pick_size(), query_count = pick_size(), key_count = pick_size();
    const int64_t depth = pick_size();
    AddInput({batch, Pick({1, 8}), query_count, depth});
    AddInput({batch, 1, key_count, depth});
    AddInput({batch, 1, key_count, pick_size()});
    if (Pick({0, 1}) == 1) AddInput({Pick({1, query_count}), key_count});
    call_.inputs.push_back({DType::kI64, {2}});
    SetAttr("dropout_p", Pick({0, 1}) == 1 ? 0.5 : 0.0);
    SetAttr("is_causal", Pick({0, 1}) == 1);
  }

  // The indices are zeros, so they all collide.
  void AddIndexing() {
    Shape shape = PickShape(op_.name == "embedding" ? 2 : Pick({1, 2, 3}));
    AddInput(shape);
    shape[0] = PickSize(1);
    const bool is_write = op_.inputs.size() == 3;
    if (is_write) AddInput(shape);
    if (is_write) SetAttr("accumulate", Pick({0, 1}) == 1);
    if (op_.name != "gather" && op_.name != "scatter") shape.resize(1);
    call_.inputs.push_back({DType::kI64, shape});
    if (op_.name == "embedding") std::ranges::reverse(call_.inputs);
  }

  void AddGeneralOp() {
    const Shape shape = PickShape(Pick({1, 2, 3, 3, 4}));
    const auto rank = static_cast<int64_t>(shape.size());
    const auto axis = static_cast<int64_t>(random_() % rank);
    const auto make_ints = [&](int64_t count, const auto& make) {
      Ints ints(count);
      std::ranges::generate(ints, make);
      return ints;
    };
    if (!op_.inputs.empty()) AddInput(shape);
    for (const Port& port : op_.inputs | std::views::drop(1)) {
      Shape other = shape;
      if (op_.name == "layer_norm" || op_.name == "rms_norm") {
        other.erase(other.begin(), other.begin() + axis);
      } else if (NameContains("_norm")) {
        other = {shape[std::min<int64_t>(rank - 1, 1)]};
      } else if (port.name == "learning_rate" || port.name == "step") {
        other = {};
      } else if (port.name == "labels") {
        other.erase(other.begin() + axis);
      } else if (port.name == "weight") {
        other = {shape[axis]};
      } else if (op_.inputs.size() == 2) {
        for (int64_t& size : other) size = Pick({size, 1});
      }
      AddInput(other);
      if (port.name == "labels" || port.name == "step") call_.inputs.back().dtype = DType::kI32;
    }
    for (auto [port, input] : std::views::zip(op_.inputs, call_.inputs)) {
      if (port.name == "state") input = {DType::kI64, {2}};
      if (port.name == "condition") input.dtype = DType::kBool;
    }
    if (op_.name == "pow" && Pick({0, 1}) == 1) call_.inputs.pop_back();
    if (op_.name == "concat") call_.inputs.resize(Pick({2, 300}), TensorDesc(call_.inputs[0]));

    Ints order(rank);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    for (const AttrDef& attr : op_.attrs) {
      const std::string_view name = attr.name;
      std::optional<AttrValue> value;
      if (name == "axis" || name == "begin_norm_axis") value = axis;
      if (name == "axes" && !NameContains("slice"))
        value = Ints(order.begin(), order.begin() + axis + 1);
      if (name == "perm") value = order;
      if (name == "factor" && call_.inputs.size() == 1) value = 2.5;
      if (name == "k") value = Pick({1, shape[axis]});
      if (name == "end") value = PickSize(1);
      if (name == "dtype") value = "f16";
      if (name == "groups") value = Pick({1, shape[std::min<int64_t>(rank - 1, 1)]});
      if (name == "is_test") value = false;
      if (name == "starts") value = Ints(rank, 0);
      if (name == "ends") value = Ints(shape.begin(), shape.end());
      if (name == "strides") value = make_ints(rank, [&] { return Pick({1, 2, 1000}); });
      if (name == "paddings")
        value = make_ints(2 * rank, [&] { return Pick({0, 0, 1, PickSize(rank)}); });
      if (name == "size")
        value = make_ints(std::max<int64_t>(rank - 2, 1), [&] { return PickSize(2); });
      if (name == "mode" && op_.name == "pad") {
        value = std::array{"constant", "reflect", "replicate", "circular"}[random_() % 4];
      } else if (name == "mode" && op_.name == "interpolate") {
        value = std::array{"nearest", "linear", "cubic"}[random_() % 3];
      }
      if (name == "shape") {
        Ints sizes = op_.name == "reshape" ? Ints{-1} : Ints(shape.begin(), shape.end());
        std::ranges::replace(sizes, 1, PickSize(rank));
        value = sizes;
      }
      if (value) call_.attrs.push_back({std::string(name), *std::move(value)});
    }
  }

  const OpDef& op_;
  std::mt19937& random_;
  ExtremeCall call_;
  const DType dtype_ = static_cast<DType>(
      op_.types == TypeSet::kFloat ? Pick({0, 1, 1, 1, 2, 3}) : Pick({0, 1, 1, 2, 3, 5, 8, 9}));
};

}  // namespace

std::string ExtremeCall::ToString() const {
  std::string text = op;
  for (const TensorDesc& input : inputs | std::views::take(6)) {
    absl::StrAppend(&text, " ", opwire::ToString(input));
  }
  const absl::Overload format{[](const Ints& ints) { return absl::StrJoin(ints, ","); },
                              [](const std::string& word) { return word; },
                              [](int64_t number) { return absl::StrCat(number); },
                              [](bool flag) { return std::string(flag ? "true" : "false"); },
                              [](const auto& /*other*/) { return std::string("..."); }};
  for (const Attr& attr : attrs)
    absl::StrAppend(&text, " ", attr.name, "=", std::visit(format, attr.value));
  return text;
}

ExtremeCall MakeExtremeCall(const OpDef& op, std::mt19937& random) {
  return CallGenerator(op, random).Generate();
}

}  // namespace opwire
