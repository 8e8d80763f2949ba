#include "definition.h"

#include <algorithm>
#include <optional>

namespace opwire::client {

void Definition::SetTarget(const std::shared_ptr<Session>& session, PendingRequest& pending) {
  v1::Run& run = *pending.request->mutable_run();
  {
    const absl::MutexLock lock(mutex_);
    const auto copy = std::ranges::find_if(
        copies_, [&](const Copy& each) { return session->Holds(*each.resident); });
    if (copy != copies_.end()) {
      if (copy->definition != nullptr &&
          session->Wait(*copy->definition, absl::InfinitePast()) == absl::OkStatus()) {
        copy->definition.reset();
      }
      if (copy->definition == nullptr) return Encode(copy->resident->id(), *run.mutable_defined());
      *run.mutable_graph() = graph_;
      return;
    }
  }
  *run.mutable_graph() = graph_;
  PendingRequest define{.deadline = pending.deadline};
  *define.request->mutable_define() = graph_;
  // Without the lock, since it may wait. A second copy made meanwhile only takes some room.
  std::shared_ptr<Call> call = session->Submit(std::move(define));
  if (call->id == 0) return;
  const absl::MutexLock lock(mutex_);
  std::erase_if(copies_, [](const Copy& each) { return each.resident->work_queue().closed(); });
  copies_.push_back({session->ResidentOf(*call, 0), call});
}

}  // namespace opwire::client
