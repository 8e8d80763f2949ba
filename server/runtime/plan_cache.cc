#include "server/runtime/plan_cache.h"

#include <iterator>

#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "kernels/core/text.h"
#include "kernels/graph/passes.h"

namespace opwire {
namespace {

uint64_t EstimateFootprint(const Graph& graph) {
  constexpr uint64_t kBytesPerValue = 128;
  constexpr uint64_t kBytesPerNode = 2048;
  // Libraries generate code for each shape of convolution and matrix product.
  constexpr uint64_t kBytesPerLibraryKernel = 128 << 10;
  absl::flat_hash_set<size_t> shapes;
  uint64_t node_count = 1;
  for (const Node& node : graph.nodes) {
    node_count += EstimateExpandedNodeCount(graph, node);
    if (node.As<Conv>() != nullptr || node.As<ConvGradInput>() != nullptr ||
        node.As<ConvGradFilter>() != nullptr || node.As<MatMul>() != nullptr) {
      shapes.insert(absl::HashOf(node.primitive.index(), graph.values[node.inputs[0]],
                                 graph.values[node.inputs[1]], graph.values[node.outputs[0]]));
    }
  }
  return node_count * kBytesPerNode + graph.values.size() * kBytesPerValue +
         shapes.size() * kBytesPerLibraryKernel;
}

}  // namespace

Plan::Plan(std::shared_ptr<const Program> program)
    : program_(std::move(program)),
      cost_(CostOf(program_->graph)),
      backward_(program_->backward ? std::make_shared<Plan>(program_->backward) : nullptr),
      footprint_(EstimateFootprint(program_->graph) + (backward_ ? backward_->footprint() : 0)) {}

TenantQuota::LeasePtr Plan::FindLease() const {
  const absl::MutexLock lock(mutex_);
  return lease_.lock();
}

void Plan::SetLease(const TenantQuota::LeasePtr& lease) {
  const absl::MutexLock lock(mutex_);
  lease_ = lease;
}

std::shared_ptr<const Executable> Plan::Find(const Device& device,
                                             const CompileOptions& options) const {
  const absl::MutexLock lock(mutex_);
  for (const Compiled& compiled : compiled_) {
    if (compiled.device == device.index() && compiled.options == options)
      return compiled.executable;
  }
  return nullptr;
}

std::shared_ptr<const Executable> Plan::Compile(const Device& device,
                                                const CompileOptions& options) {
  const absl::MutexLock once(compile_mutex_);
  if (auto executable = Find(device, options)) return executable;
  auto executable = device.backend().Compile(program_->graph, options);
  const absl::MutexLock lock(mutex_);
  compiled_.push_back({device.index(), options, executable});
  return executable;
}

bool PlanCache::Key::operator==(const Key& other) const {
  return entry->signature == other.entry->signature &&
         (entry->model == other.entry->model || *entry->model == *other.entry->model);
}

std::shared_ptr<Plan> PlanCache::Touch(const Entry& wanted) {
  const auto found = index_.find(Key{&wanted});
  if (found == index_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->plan;
}

std::shared_ptr<Plan> PlanCache::Find(std::shared_ptr<const Model> model, Signature signature) {
  const Entry entry{std::move(model), std::move(signature)};
  const absl::MutexLock lock(mutex_);
  return Touch(entry);
}

std::shared_ptr<Plan> PlanCache::Build(std::shared_ptr<const Model> model, Signature signature) {
  if (auto plan = Find(model, signature)) return plan;
  Entry entry{std::move(model), std::move(signature)};
  entry.plan = std::make_shared<Plan>(
      std::make_shared<Program>(BuildProgram(*entry.model, entry.signature)));
  entry.bytes = entry.plan->footprint() + entry.model->Footprint() +
                opwire::EstimateFootprint(entry.signature.parameters);
  if (entry.bytes > most_bytes_) {
    Fail(absl::StatusCode::kResourceExhausted, "the graph's plan needs about ",
         FormatBytes(entry.bytes), " and can never fit; this server's memory limit leaves ",
         FormatBytes(most_bytes_), " for one");
  }

  std::list<Entry> evicted;  // outlives the lock, since plans are slow to destroy
  const absl::MutexLock lock(mutex_);
  if (auto plan = Touch(entry)) return plan;
  bytes_ += entry.bytes;
  entries_.push_front(std::move(entry));
  index_.emplace(Key{&entries_.front()}, entries_.begin());
  constexpr size_t kPlansOfAStep = 3;
  while (bytes_ > (entries_.size() > kPlansOfAStep ? budget_bytes_ : most_bytes_)) {
    bytes_ -= entries_.back().bytes;
    index_.erase(Key{&entries_.back()});
    evicted.splice(evicted.end(), entries_, std::prev(entries_.end()));
  }
  return entries_.front().plan;
}

uint64_t PlanCache::bytes() const {
  const absl::MutexLock lock(mutex_);
  return bytes_;
}

}  // namespace opwire
