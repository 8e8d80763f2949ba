// A graph that has been defined, and its copies on servers.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "session.h"

namespace opwire::client {

// Thread-safe.
class Definition {
 public:
  Definition(v1::Graph graph, std::shared_ptr<Resident> first) : graph_(std::move(graph)) {
    copies_.push_back({.resident = std::move(first)});
  }

  // Names the session's copy in a run. Until there is one, the graph travels with each call.
  void SetTarget(const std::shared_ptr<Session>& session, PendingRequest& pending);

 private:
  struct Copy {
    std::shared_ptr<Resident> resident;
    // Until it has succeeded.
    std::shared_ptr<Call> definition;
  };

  const v1::Graph graph_;
  absl::Mutex mutex_;
  std::vector<Copy> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace opwire::client
