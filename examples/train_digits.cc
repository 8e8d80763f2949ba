// Trains a small convolutional network on scikit-learn's handwritten digits, with the client alone.
// The weights and the optimiser's state stay on the server: a step sends a batch and the learning
// rate, and gets back the loss. With `./dev serve` running:
//
// clang-format off
//   ./dev exec python -c "from sklearn.datasets import load_digits as l; import numpy; d = l(); numpy.c_[d.data, d.target].astype('u1').tofile('digits.bin')"
//   build/release/bin/train_digits digits.bin [HOST:PORT]
// clang-format on
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "opwire/client.h"

namespace {

using opwire::client::Client;
using opwire::client::Graph;
using opwire::client::Result;
using opwire::client::Shape;
using opwire::client::Tensor;

constexpr int64_t kSide = 8;
constexpr int64_t kClasses = 10;
constexpr size_t kBatch = 32;
constexpr int kEpochs = 12;
constexpr float kFirstLearningRate = 0.01F;

// As it lies in the file.
struct Digit {
  std::array<uint8_t, kSide * kSide> pixels;  // from 0 to 16
  uint8_t label;
};
using Digits = absl::Span<const Digit>;

struct Parameter {
  std::string name;
  Shape shape;
};

std::vector<Parameter> Parameters() {
  return {{"filter1", {16, 1, 3, 3}},
          {"bias1", {16}},
          {"filter2", {32, 16, 3, 3}},
          {"bias2", {32}},
          {"weight3", {kClasses, 32 * kSide * kSide / 4}},
          {"bias3", {kClasses}}};
}

template <typename T>
T Must(absl::StatusOr<T> value) {
  if (!value.ok()) throw std::runtime_error(value.status().ToString());
  return *std::move(value);
}

// (parameters..., images, labels) -> (loss, logits)
Graph Network() {
  Graph graph;
  for (const Parameter& parameter : Parameters()) graph.Input(parameter.name);
  std::string h = graph.Add("cast", {graph.Input("images")}, {{"dtype", "f32"}});
  h = graph.Add("scale", {h}, {{"scale", 1.0 / 16}});
  h = graph.Add("relu", {graph.Add("conv2d", {h, "filter1", "bias1"}, {{"paddings", 1}})});
  h = graph.Add("relu", {graph.Add("conv2d", {h, "filter2", "bias2"}, {{"paddings", 1}})});
  h = graph.Add("pool2d", {h}, {{"kernel_size", 2}, {"strides", 2}});
  h = graph.Add("reshape", {h}, {{"shape", {0, -1}}});
  h = graph.Add("linear", {h, "weight3", "bias3"}, {{"transpose_weight", true}});
  graph.Output(
      graph.Add("softmax_cross_entropy", {h, graph.Input("labels")}, {{"reduction", "mean"}}));
  graph.Output(h);
  return graph;
}

// Owns the tensors on the server.
class Trainer {
 public:
  Trainer(Client& client, std::mt19937& random)
      : client_(client), network_(Must(client.Define(Network()))) {
    for (const auto& [name, shape] : Parameters()) {
      const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
      const Tensor zeros(shape, std::vector<float>(count));
      std::vector<float> values(count);
      if (shape.size() > 1) {
        const int64_t fan_in = count / shape[0];
        std::normal_distribution<float> normal(0, std::sqrt(2 / static_cast<float>(fan_in)));
        std::ranges::generate(values, [&] { return normal(random); });
      }
      states_.push_back(Must(client.PutAll({Tensor(shape, std::move(values)), zeros, zeros,
                                            Tensor(Shape{}, std::vector<int64_t>{0})})));
    }
  }

  // Returns the batch's loss. All the calls of a step are sent before any reply is awaited.
  float Step(Digits batch, float learning_rate) {
    constexpr uint32_t kFirstGradient = 2;  // results are numbered outputs first
    const auto pass = client_.Submit(
        network_, Inputs(batch),
        {.output_grads = {Tensor({}, std::vector{1.0F})}, .keep = true, .send = {0}});
    const Tensor rate({}, std::vector{learning_rate});
    for (uint32_t i = 0; i < states_.size(); ++i) {
      std::vector<Tensor>& state = states_[i];
      const auto update = client_.Submit(
          "adamw", {state[0], pass.Kept(kFirstGradient + i), rate, state[1], state[2], state[3]},
          {}, {.keep = true});
      for (uint32_t j = 0; j < state.size(); ++j) state[j] = update.Kept(j);
    }
    return Must(pass.Get()).outputs[0].values<float>()[0];
  }

  double Accuracy(Digits digits) {
    const Result result = Must(client_.Run(network_, Inputs(digits)));
    const float* logits = result.outputs[1].values<float>().data();
    double right = 0;
    for (const Digit& digit : digits) {
      if (std::max_element(logits, logits + kClasses) - logits == digit.label) ++right;
      logits += kClasses;
    }
    return right / static_cast<double>(digits.size());
  }

 private:
  std::vector<Tensor> Inputs(Digits digits) const {
    std::vector<Tensor> inputs;
    inputs.reserve(states_.size() + 2);
    for (const std::vector<Tensor>& state : states_) inputs.push_back(state[0]);
    std::vector<uint8_t> pixels;
    std::vector<int32_t> labels;
    for (const Digit& digit : digits) {
      pixels.insert(pixels.end(), digit.pixels.begin(), digit.pixels.end());
      labels.push_back(digit.label);
    }
    inputs.emplace_back(Shape{std::ssize(digits), 1, kSide, kSide}, std::move(pixels));
    inputs.emplace_back(Shape{std::ssize(digits)}, std::move(labels));
    return inputs;
  }

  Client& client_;
  Graph network_;
  // For each parameter: its value, AdamW's two moments, and the count of steps.
  std::vector<std::vector<Tensor>> states_;
};

std::vector<Digit> ReadDigits(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<Digit> digits;
  for (Digit digit{}; file.read(reinterpret_cast<char*>(&digit), sizeof digit);)
    digits.push_back(digit);
  if (file.gcount() != 0 || digits.size() < 2 * kBatch) {
    throw std::runtime_error("cannot read digits from " + path +
                             "; examples/train_digits.cc says how to export them");
  }
  return digits;
}

void Train(const std::string& path, const std::string& address) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): runs are meant to repeat.
  std::vector<Digit> training = ReadDigits(path);
  std::ranges::shuffle(training, random);
  const std::vector<Digit> held_out(training.end() - std::ssize(training) / 5, training.end());
  training.resize(training.size() - held_out.size());

  Client client(address);
  Trainer trainer(client, random);
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    std::ranges::shuffle(training, random);
    const float rate = kFirstLearningRate * static_cast<float>(kEpochs - epoch) / kEpochs;
    const size_t steps = training.size() / kBatch;
    float loss = 0;
    for (size_t step = 0; step < steps; ++step) {
      loss += trainer.Step(Digits(training).subspan(step * kBatch, kBatch), rate);
    }
    std::cout << "epoch " << epoch + 1 << ": loss " << loss / static_cast<float>(steps) << '\n';
  }
  std::cout << "accuracy on " << held_out.size()
            << " held-out digits: " << 100 * trainer.Accuracy(held_out) << "%\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: train_digits DIGITS_FILE [HOST:PORT]\n";
    return 2;
  }
  try {
    Train(argv[1], argc > 2 ? argv[2] : "127.0.0.1:50051");
  } catch (const std::exception& error) {
    std::cerr << "train_digits: " << error.what() << '\n';
    return 1;
  }
}
