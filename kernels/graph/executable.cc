#include "kernels/graph/executable.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "absl/container/fixed_array.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "kernels/core/poison.h"
#include "kernels/graph/arena_planner.h"

namespace opwire {
namespace {

std::vector<std::string> DistinctNames(const std::vector<Step>& steps) {
  std::vector<std::string> names;
  absl::flat_hash_set<std::string_view> seen;
  for (const Step& step : steps) {
    if (seen.insert(step.kernel.name).second) names.push_back(step.kernel.name);
  }
  return names;
}

}  // namespace

std::vector<ValueId> FindOwners(const Graph& graph) {
  std::vector<ValueId> owners(graph.values.size());
  std::iota(owners.begin(), owners.end(), 0);
  for (const Node& node : graph.nodes) {
    if (node.As<Reshape>() != nullptr) owners[node.outputs[0]] = owners[node.inputs[0]];
  }
  return owners;
}

bool NeedsKernel(const Graph& graph, const Node& node) {
  return node.As<Reshape>() == nullptr && graph.values[node.outputs[0]].elements() > 0;
}

Executable::Executable(const Graph& graph, std::vector<Step> steps, int workers,
                       std::vector<Segment> segments)
    : steps_(std::move(steps)),
      segments_(std::move(segments)),
      workers_(workers),
      input_count_(graph.inputs.size()),
      kernel_names_(DistinctNames(steps_)),
      assertions_(graph.assertions) {
  const std::vector<ValueId> owners = FindOwners(graph);
  for (const TensorDesc& desc : graph.values) value_bytes_.push_back(desc.bytes());

  std::vector<std::optional<size_t>> bases(owners.size());
  for (size_t i = 0; i < input_count_; ++i) bases[graph.inputs[i]] = i;
  for (const ValueId output : graph.outputs) {
    std::optional<size_t>& base = bases[owners[output]];
    if (!base) {
      base = input_count_ + result_bytes_.size();
      result_bytes_.push_back(value_bytes_[output]);
    }
    const bool is_input = *base < input_count_;
    output_sources_.push_back({is_input, is_input ? *base : *base - input_count_});
  }
  for (const auto& base : bases) {
    places_.push_back({.base = base.value_or(input_count_ + result_bytes_.size())});
  }

  std::vector<size_t> last_step(owners.size());
  for (size_t i = 0; i < steps_.size(); ++i) {
    for (ValueIds* ids : {&steps_[i].inputs, &steps_[i].outputs}) {
      for (ValueId& id : *ids) last_step[id = owners[id]] = i;
    }
  }
  for (Assertion& assertion : assertions_) {
    last_step[assertion.violations = owners[assertion.violations]] = steps_.size();
  }
  std::vector<ValueIds> dying(steps_.size() + 1);

  ArenaPlanner arena;
  for (size_t i = 0; i < steps_.size(); ++i) {
    for (const ValueId id : steps_[i].outputs) {
      if (bases[id]) continue;
      places_[id].offset = arena.Take(value_bytes_[id]);
      dying[last_step[id]].push_back(id);
    }
    scratch_offsets_.push_back(arena.Take(steps_[i].kernel.scratch_bytes));
    arena.Release(scratch_offsets_.back(), steps_[i].kernel.scratch_bytes);
    for (const ValueId id : dying[i]) arena.Release(places_[id].offset, value_bytes_[id]);
  }
  workspace_bytes_ = arena.peak();
  if (segments_.empty()) segments_.push_back({.end = steps_.size()});
  ListSegmentBases();
  FindCommitStep(graph);
}

void Executable::FindCommitStep(const Graph& graph) {
  // Bounds the time for which a run cannot be cancelled.
  constexpr double kMaxPassesOverInputs = 8;
  double budget = 0;
  for (const ValueId id : graph.inputs)
    budget += kMaxPassesOverInputs * static_cast<double>(value_bytes_[id]);
  absl::flat_hash_set<ValueId> violations;
  for (const Assertion& assertion : assertions_) violations.insert(assertion.violations);
  for (commit_step_ = steps_.size(); commit_step_ > 0; --commit_step_) {
    const Step& step = steps_[commit_step_ - 1];
    for (const ValueIds* ids : {&step.inputs, &step.outputs}) {
      for (const ValueId id : *ids) budget -= static_cast<double>(value_bytes_[id]);
    }
    if (!step.is_elementwise || budget < 0 ||
        std::ranges::any_of(step.outputs, [&](ValueId id) { return violations.contains(id); })) {
      return;
    }
  }
}

std::vector<int> Executable::MatchDonors(const std::vector<bool>& is_donated) const {
  std::vector<bool> is_needed = is_donated;
  is_needed.flip();
  for (const auto [is_input, index] : output_sources_) {
    if (is_input) is_needed[index] = true;
  }
  // From the last step back, each input that dies serves a result that is written later.
  std::vector<int> donors(result_bytes_.size(), -1);
  absl::flat_hash_map<size_t, std::vector<size_t>> waiting_results;  // by size
  for (size_t index = steps_.size(); index-- > 0;) {
    for (const ValueId id : steps_[index].inputs) {
      const size_t base = places_[id].base;
      if (base >= input_count_ || is_needed[base]) continue;
      is_needed[base] = true;
      std::vector<size_t>& results = waiting_results[value_bytes_[id]];
      if (results.empty()) continue;
      donors[results.back()] = static_cast<int>(base);
      results.pop_back();
    }
    for (const ValueId id : steps_[index].outputs) {
      const size_t result = places_[id].base - input_count_;
      if (index >= commit_step_ && result < donors.size())
        waiting_results[value_bytes_[id]].push_back(result);
    }
  }
  return donors;
}

void Executable::ListSegmentBases() {
  size_t index = 0;
  for (const Segment& segment : segments_) {
    std::set<size_t> bases = {input_count_ + result_bytes_.size()};
    for (; index < segment.end; ++index) {
      for (const ValueIds* ids : {&steps_[index].inputs, &steps_[index].outputs}) {
        for (const ValueId id : *ids) bases.insert(places_[id].base);
      }
    }
    // The first base past the inputs is the workspace, unless the segment touches a result.
    if (first_result_segment_ == segment_bases_.size() &&
        *bases.lower_bound(input_count_) == *bases.rbegin()) {
      ++first_result_segment_;
    }
    segment_bases_.emplace_back(std::from_range, bases);
  }
}

struct Executable::QueuedRun {
  Stream& stream;
  RunContext& context;
  absl::Span<std::byte* const> bases;
  // By value: the kept copies that stand in for parts of the workspace.
  absl::FixedArray<const std::byte*> reused;
  EventPtr long_segment_end;
  RunState& state;
};

void Executable::Enqueue(Stream& stream, absl::Span<const std::byte* const> inputs,
                         RunContext& context, RunState& state) const {
  // First, so that it gets the same address as in the last run if it can.
  if (workspace_bytes_ > 0) state.workspace = context.Allocate(stream, workspace_bytes_);
  absl::InlinedVector<std::byte*, 16> bases;
  // Steps only read the inputs.
  for (const std::byte* input : inputs) bases.push_back(const_cast<std::byte*>(input));
  bases.resize(input_count_ + result_bytes_.size());
  bases.push_back(state.workspace.get());

  // A network has hundreds of results. The device computes meanwhile, if they are written last.
  QueuedRun run{stream,  context,
                bases,   absl::FixedArray<const std::byte*>(places_.size(), nullptr),
                nullptr, state};
  EnqueueSegments(0, first_result_segment_, run);
  for (const auto [index, bytes] : std::views::enumerate(result_bytes_)) {
    const int donor = state.donors.empty() ? -1 : state.donors[index];
    const Memory& memory =
        state.results.emplace_back(donor < 0 ? context.Allocate(stream, bytes) : Memory());
    bases[input_count_ + index] = donor < 0 ? memory.get() : bases[donor];
  }
  EnqueueSegments(first_result_segment_, segments_.size(), run);
  PoisonBeyond(bases.back(), workspace_bytes_, workspace_bytes_);
  context.ThrowIfCancelled();
  DownloadViolations(run);
}

void Executable::DownloadViolations(QueuedRun& run) const {
  run.state.violations.resize(assertions_.size());
  for (size_t i = 0; i < assertions_.size(); ++i) {
    const Place& place = places_[assertions_[i].violations];
    PoisonBeyond(run.bases[place.base] + place.offset, sizeof(float), sizeof(float));
    run.stream.Download(&run.state.violations[i], run.bases[place.base] + place.offset,
                        sizeof(float));
  }
}

void Executable::CheckAssertions(const RunState& state) const {
  for (const auto& [assertion, violations] : std::views::zip(assertions_, state.violations)) {
    if (violations != 0) Refuse(assertion.message);
  }
}

std::vector<Memory> Executable::Run(Stream& stream, absl::Span<const std::byte* const> inputs,
                                    RunContext& context) const {
  RunState state;
  try {
    Enqueue(stream, inputs, context, state);
  } catch (...) {
    stream.Finish();
    throw;
  }
  stream.Finish();
  CheckAssertions(state);
  return std::move(state.results);
}

void Executable::EnqueueSegments(size_t first, size_t end, QueuedRun& run) const {
  auto& [stream, context, bases, reused, previous, state] = run;
  size_t begin = first == 0 ? 0 : segments_[first - 1].end;
  for (const auto& [segment, base_indices] : std::views::zip(segments_, segment_bases_) |
                                                 std::views::take(end) | std::views::drop(first)) {
    const auto enqueue = [&] {
      for (size_t index = begin; index < segment.end; ++index) {
        if (!segment.replayer) context.ThrowIfCancelled();
        EnqueueStep(index, run);
      }
    };
    if (segment.replayer) {
      context.ThrowIfCancelled();
      absl::InlinedVector<std::byte*, 16> addresses;
      for (const size_t base : base_indices) addresses.push_back(bases[base]);
      segment.replayer->Run(stream, addresses, enqueue);
    } else {
      enqueue();
    }
    begin = segment.end;
    if (!segment.is_long || begin == steps_.size()) continue;
    // The device has this segment to run meanwhile, so it is never idle.
    if (const EventPtr event = std::exchange(previous, stream.Record())) event->Synchronize();
  }
}

void Executable::EnqueueStep(size_t index, QueuedRun& queued) const {
  auto& [stream, context, bases, reused, long_segment_end, state] = queued;
  if (index == commit_step_ && !state.donors.empty()) {
    DownloadViolations(queued);
    CheckAssertions(state);
    context.Commit();
  }
  const Step& step = steps_[index];
  const auto address = [&](ValueId id) { return bases[places_[id].base] + places_[id].offset; };
  absl::InlinedVector<const void*, kMaxFormulaInputs> inputs;
  absl::InlinedVector<void*, kMaxFormulaResults> outputs;
  for (const ValueId id : step.inputs) {
    inputs.push_back(reused[id] != nullptr ? reused[id] : address(id));
  }
  for (const ValueId id : step.outputs) outputs.push_back(address(id));
  std::byte* scratch = bases.back() + scratch_offsets_[index];
  if (kPoisons) {
    // A step may touch no more of the workspace than its scratch and its operands.
    const auto expose = [](const std::byte* data, size_t size) { PoisonBeyond(data, size, size); };
    PoisonBeyond(bases.back(), 0, workspace_bytes_);
    expose(scratch, step.kernel.scratch_bytes);
    for (const ValueIds* ids : {&step.inputs, &step.outputs}) {
      for (const ValueId id : *ids) {
        if (places_[id].base == bases.size() - 1) expose(address(id), value_bytes_[id]);
      }
    }
  }
  const auto run = [&] { step.kernel.run({stream, inputs, outputs, scratch}); };

  const ValueId first = step.outputs[0];
  if (!step.reuse_key.empty() && places_[step.inputs[0]].base < input_count_ &&
      places_[first].base == bases.size() - 1) {
    reused[first] = context.Reuse(places_[step.inputs[0]].base, step.reuse_key, value_bytes_[first],
                                  [&](std::byte* kept) {
                                    outputs[0] = kept;
                                    run();
                                  });
  }
  if (reused[first] == nullptr) run();
}

}  // namespace opwire
