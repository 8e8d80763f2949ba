#include "server/runtime/dependency_tracker.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace opwire {
namespace {

absl::Status MakeLostInputStatus(uint64_t producer, std::string_view cause) {
  return absl::NotFoundError(absl::StrCat("this request needs a result of request ", producer,
                                          ", which failed", cause.empty() ? "" : ": ", cause));
}

}  // namespace

void DependencyTracker::Add(const Job& job) {
  Node& node = nodes_[job.id()] = {.device = job.device};
  if (job.target) AddEdge(*job.target, job.id(), node);
  for (const Job::Input& input : job.inputs) {
    if (input.resident) AddEdge(*input.resident, job.id(), node);
  }
}

void DependencyTracker::AddEdge(const Resident& resident, uint64_t request, Node& consumer) {
  const auto entry = nodes_.find(resident.request);
  if (entry == nodes_.end()) {
    // It may have failed since the consumer looked it up.
    if (resident.failed)
      notifications_.emplace_back(request, MakeLostInputStatus(resident.request, ""));
    return;
  }
  Node& producer = entry->second;
  if (!producer.edges.empty() && producer.edges.back().consumer == request) return;
  const bool is_blocking = !producer.results_ready || producer.device != consumer.device;
  producer.edges.push_back({request, is_blocking});
  if (!is_blocking) consumer.prerequisites.push_back(producer.results_ready);
  consumer.blocking_producer_count += is_blocking ? 1 : 0;
  ++consumer.pending_producer_count;
}

void DependencyTracker::MarkQueued(uint64_t request, EventPtr results_ready) {
  Node& producer = nodes_.at(request);
  producer.results_ready = std::move(results_ready);
  for (Edge& edge : producer.edges) {
    const auto entry = nodes_.find(edge.consumer);
    if (entry == nodes_.end() || entry->second.device != producer.device) continue;
    edge.is_blocking = false;
    --entry->second.blocking_producer_count;
    entry->second.prerequisites.push_back(producer.results_ready);
    notifications_.emplace_back(edge.consumer);
  }
}

void DependencyTracker::Remove(uint64_t request, const absl::Status& status) {
  const auto removed = nodes_.extract(request);
  if (removed.empty()) return;
  // Passing on only the first cause keeps the messages of a long chain short.
  const absl::Status consumer_status = status.ok() || absl::IsNotFound(status)
                                           ? status
                                           : MakeLostInputStatus(request, status.message());
  for (const Edge& edge : removed.mapped().edges) {
    const auto entry = nodes_.find(edge.consumer);
    if (entry == nodes_.end()) continue;
    // A failed producer stays counted, so that nothing can start or complete its consumer.
    if (status.ok()) {
      entry->second.blocking_producer_count -= edge.is_blocking ? 1 : 0;
      --entry->second.pending_producer_count;
    }
    notifications_.emplace_back(edge.consumer, consumer_status);
  }
}

std::optional<DependencyTracker::Notification> DependencyTracker::PopNotification() {
  if (notifications_.empty()) return std::nullopt;
  Notification notification = std::move(notifications_.front());
  notifications_.pop_front();
  return notification;
}

}  // namespace opwire
