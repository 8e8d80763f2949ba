// Which of a session's pending requests read the results of which others.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "server/runtime/job.h"

namespace opwire {

// A consumer starts once each producer has ended or, on the same GPU, has been queued. Its response
// waits for their ends, since a producer may yet fail an assertion. Not thread-safe.
class DependencyTracker {
 public:
  // A producer of `consumer` has been queued or has ended.
  struct Notification {
    uint64_t consumer;
    absl::Status status;  // why the consumer must fail, if it must
  };

  // `job` is planned. So are its producers, if they are still pending.
  void Add(const Job& job);
  // `results_ready` is the point on its GPU at which the request's results are written.
  void MarkQueued(uint64_t request, EventPtr results_ready);
  // Does nothing for a request that was not added.
  void Remove(uint64_t request, const absl::Status& status);

  bool IsBlocked(uint64_t request) const { return nodes_.at(request).blocking_producer_count > 0; }
  bool HasPendingProducers(uint64_t request) const {
    return nodes_.at(request).pending_producer_count > 0;
  }
  // The events that the request's run must follow.
  std::vector<EventPtr> TakePrerequisites(uint64_t request) {
    return std::move(nodes_.at(request).prerequisites);
  }

  std::optional<Notification> PopNotification();

 private:
  struct Edge {
    uint64_t consumer;
    bool is_blocking;
  };
  struct Node {
    const Device* device = nullptr;
    int blocking_producer_count = 0;
    int pending_producer_count = 0;
    std::vector<Edge> edges;
    std::vector<EventPtr> prerequisites;
    EventPtr results_ready;
  };

  void AddEdge(const Resident& resident, uint64_t request, Node& consumer);

  absl::flat_hash_map<uint64_t, Node> nodes_;
  std::deque<Notification> notifications_;
};

}  // namespace opwire
