// A compiled graph: kernels in order, with an offset in memory for every value.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "kernels/graph/kernel.h"
#include "kernels/graph/stream.h"
#include "kernels/ir/graph.h"

namespace opwire {

// What one run asks of its caller.
class RunContext {
 public:
  virtual ~RunContext() = default;

  // Called around steps. Must throw if a kernel may have seen IsCancelled() and returned early.
  virtual void ThrowIfCancelled() = 0;

  // Called before the first write into a donated input, unless it throws. If the run fails
  // afterwards, that input is lost.
  virtual void Commit() {}

  // May free other memory to make room.
  virtual Memory Allocate(Stream& stream, size_t bytes) { return stream.Allocate(bytes); }

  // Offers to keep a rearrangement of input number `input`. Returns its memory, having called
  // `fill` on it if it is new, or null to decline. The memory stays valid for this run.
  virtual const std::byte* Reuse(size_t input, const std::string& key, size_t bytes,
                                 absl::FunctionRef<void(std::byte*)> fill) = 0;
};

// Records the work of a run of steps, to queue it again at less cost. Thread-safe.
class Replayer {
 public:
  virtual ~Replayer() = default;

  // Queues what `enqueue` queues, which depends only on `addresses`.
  virtual void Run(Stream& stream, absl::Span<std::byte* const> addresses,
                   absl::FunctionRef<void()> enqueue) = 0;
};

// Immutable, so any number of threads may run it at once.
class Executable {
 public:
  // The steps from the previous segment's end to `end`.
  struct Segment {
    size_t end = 0;
    std::unique_ptr<Replayer> replayer;  // may be null; if any is set, no step has a reuse_key
    // At most two long segments are queued at once, so that a run can still be stopped.
    bool is_long = false;
  };

  // The memory of one run, which its caller keeps until the stream has completed it.
  struct RunState {
    std::vector<int> donors;      // set by the caller, from MatchDonors, or empty
    std::vector<Memory> results;  // one for each of result_bytes(); null where it has a donor
    Memory workspace;
    std::vector<float> violations;  // by assertion
  };

  // `steps` compute `graph`'s roots from its inputs. They leave out Reshape nodes and empty values
  // (see NeedsKernel), and may use values that the back end has added to the graph.
  Executable(const Graph& graph, std::vector<Step> steps, int workers = 1,
             std::vector<Segment> segments = {});

  // How many of the back end's workers a run occupies.
  int workers() const { return workers_; }
  const std::vector<std::string>& kernel_names() const { return kernel_names_; }

  // The sizes of the allocations that a run makes: those that it returns, and its workspace.
  const std::vector<size_t>& result_bytes() const { return result_bytes_; }
  size_t workspace_bytes() const { return workspace_bytes_; }

  // Where an output lies: in an input, which it then shares, or in an allocation of its own.
  struct Source {
    bool is_input = false;
    size_t index = 0;  // into the inputs, or into result_bytes()
  };
  const std::vector<Source>& output_sources() const { return output_sources_; }

  // For each of result_bytes(), the input whose memory it can take, or -1. Only an input that
  // `is_donated` and is no longer read serves, and only in the element-wise steps that end the run.
  std::vector<int> MatchDonors(const std::vector<bool>& is_donated) const;

  // Queues a run. It may have queued a part of one if it throws.
  void Enqueue(Stream& stream, absl::Span<const std::byte* const> inputs, RunContext& context,
               RunState& state) const;
  // After completion: throws if the data has broken an assertion.
  void CheckAssertions(const RunState& state) const;

  // Both of those, with a wait between them. The stream is idle afterwards, even if this throws.
  std::vector<Memory> Run(Stream& stream, absl::Span<const std::byte* const> inputs,
                          RunContext& context) const;

 private:
  // Bases are numbered: inputs, results, then the workspace.
  struct Place {
    size_t base = 0;
    size_t offset = 0;
  };

  struct QueuedRun;

  void ListSegmentBases();
  void FindCommitStep(const Graph& graph);
  void EnqueueSegments(size_t first, size_t end, QueuedRun& run) const;
  void DownloadViolations(QueuedRun& run) const;
  void EnqueueStep(size_t index, QueuedRun& run) const;

  std::vector<Step> steps_;  // with each value replaced by the one whose memory it shares
  std::vector<Segment> segments_;
  std::vector<std::vector<size_t>> segment_bases_;  // that each segment touches
  size_t first_result_segment_ = 0;
  size_t commit_step_ = 0;  // the first that may write into a donated input
  int workers_;
  size_t input_count_;
  std::vector<std::string> kernel_names_;
  std::vector<Place> places_;  // by value
  std::vector<size_t> value_bytes_;
  std::vector<size_t> scratch_offsets_;  // by step
  std::vector<size_t> result_bytes_;
  size_t workspace_bytes_ = 0;
  std::vector<Source> output_sources_;
  std::vector<Assertion> assertions_;
};

// For each value, the value whose memory it shares.
std::vector<ValueId> FindOwners(const Graph& graph);

}  // namespace opwire
