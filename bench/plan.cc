// opwire-plan: what a GPU would launch and move for a graph with its gradients. Needs no GPU.
// Reads one JSON case from each line of its input, as bench/graphs.py writes them, and answers
// each.
#include <CLI/CLI.hpp>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "kernels/gpu/lowering.h"
#include "kernels/graph/program.h"
#include "tests/support/json_attributes.h"

namespace opwire {
namespace {

using nlohmann::json;

// A library call counts as one launch that moves each operand once.
class CountingLibraries : public gpu::Libraries {
  absl::StatusOr<Kernel> PlanConv(const gpu::ConvCall& /*call*/) override {
    return Kernel{"cudnn"};
  }
  absl::StatusOr<Kernel> PlanGemm(const gpu::GemmCall& /*call*/) override {
    return Kernel{"cublas"};
  }
  absl::StatusOr<Kernel> PlanAttention(const gpu::AttentionCall& /*call*/) override {
    return Kernel{"cudnn"};
  }
};

struct Traffic {
  int launch_count = 0;
  double bytes = 0;

  gpu::GpuPlan Add(const Graph& graph) {
    CountingLibraries libraries;
    gpu::GpuPlan plan = gpu::PlanGraph(graph, {}, libraries);
    for (const auto& [step, launches] : plan.steps) {
      launch_count += step.launch_count;
      bytes += step.cost.bytes;
    }
    return plan;
  }
};

DType ParseType(const std::string& name) {
  for (int i = 0; i <= std::to_underlying(kLastDType); ++i) {
    if (name == NameOf(static_cast<DType>(i))) return static_cast<DType>(i);
  }
  Refuse("dtype is ", name, "; expected a name such as f32");
}

struct Case {
  GraphSpec spec;
  Signature signature;

  explicit Case(const json& entry) {
    for (const json& input : entry.at("inputs")) {
      if (input.at("has_gradient")) signature.wrt.push_back(spec.inputs.size());
      spec.inputs.push_back(input.at("name"));
      const json& shape = input.at("shape");
      signature.inputs.push_back({ParseType(input.at("dtype")), Shape(shape.begin(), shape.end())});
    }
    for (const json& node : entry.at("nodes")) {
      spec.nodes.push_back(
          {.op = node.at("op"), .inputs = node.at("inputs"), .outputs = node.at("outputs")});
      for (const auto& [name, attribute] : test::AttributesOf(node.at("attrs"))) {
        spec.nodes.back().attrs.push_back({name, test::ConvertAttribute<AttrValue>(attribute)});
      }
    }
    spec.outputs = entry.at("outputs");
  }

  // The outputs, and the gradients of the first one.
  Graph BuildGraph() const {
    const Model model = Model::OfGraph(spec);
    Graph forward = BuildProgram(model, {signature.inputs}).graph;
    if (signature.wrt.empty()) return forward;
    Signature joint = signature;
    joint.output_grads = {forward.values[forward.outputs[0]]};
    return BuildProgram(model, joint).graph;
  }
};

// Each op as a call of its own, forward and then backward, with all the fusion that this allows.
Traffic MeasureOpByOp(const Case& whole) {
  struct NamedValue {
    TensorDesc desc;
    bool has_gradient = false;
    int consumer_count = 0;
  };
  std::map<std::string, NamedValue> values;
  for (size_t i = 0; i < whole.spec.inputs.size(); ++i) {
    values[whole.spec.inputs[i]] = {whole.signature.inputs[i],
                                    std::ranges::contains(whole.signature.wrt, i)};
  }
  Traffic traffic;
  for (const NodeSpec& node : whole.spec.nodes) {
    Signature signature;
    for (const std::string& name : node.inputs) {
      NamedValue& value = values.at(name);
      if (value.has_gradient) signature.wrt.push_back(signature.inputs.size());
      signature.inputs.push_back(value.desc);
      if (!value.has_gradient || value.consumer_count++ == 0) continue;
      // A further consumer's gradient is added to the first one's.
      ++traffic.launch_count;
      traffic.bytes += 3 * static_cast<double>(value.desc.bytes());
    }
    signature.save = !signature.wrt.empty();
    const Program program =
        BuildProgram(Model::OfOp(node.op, node.attrs, node.inputs.size()), signature);
    traffic.Add(program.graph);
    if (signature.save) traffic.Add(program.backward->graph);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      values[node.outputs[i]] = {program.graph.values[program.graph.outputs[i]],
                                 signature.save && i == 0};
    }
  }
  return traffic;
}

json Measure(const Case& entry, const std::filesystem::path& source_directory) {
  const Graph graph = entry.BuildGraph();
  double floor_bytes = 0;
  for (const auto* ids : {&graph.inputs, &graph.outputs}) {
    for (const ValueId id : *ids) floor_bytes += static_cast<double>(graph.values[id].bytes());
  }
  Traffic fused;
  const gpu::GpuPlan plan = fused.Add(graph);
  json steps = json::array();
  for (const auto& [step, launches] : plan.steps) {
    steps.push_back({{"kernel", step.kernel.name}, {"bytes", step.cost.bytes}});
  }
  json modules = json::array();
  for (const gpu::ModuleSource& source : gpu::ListModules(plan)) {
    const std::string name = source.GetFileName();
    modules.push_back(name);
    if (!source_directory.empty()) std::ofstream(source_directory / name) << source.text;
  }
  const Traffic separate = MeasureOpByOp(entry);
  return {{"launches", fused.launch_count},
          {"bytes", fused.bytes},
          {"floor_bytes", floor_bytes},
          {"op_by_op_launches", separate.launch_count},
          {"op_by_op_bytes", separate.bytes},
          {"steps", steps},
          {"modules", modules}};
}

}  // namespace
}  // namespace opwire

int main(int argc, char** argv) try {
  CLI::App app("Counts a GPU's launches and bytes for graphs. Run it as ./dev bench --plan.");
  std::filesystem::path source_directory;
  app.add_option("--sources", source_directory, "Write each module's source here")
      ->check(CLI::ExistingDirectory);
  CLI11_PARSE(app, argc, argv);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << opwire::Measure(opwire::Case(nlohmann::json::parse(line)), source_directory)
              << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << "opwire-plan: " << error.what() << '\n';
  return 1;
}
