#include "kernels/core/cancellation.h"

#include <ctime>
#include <utility>

#include "kernels/core/error.h"

namespace opwire {
namespace {

thread_local const CancellationToken* current_token = nullptr;

}  // namespace

bool CancellationToken::IsCancelled() const {
  // The coarse clock has steady_clock's epoch, and costs a fifth as much to read.
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const TimePoint time(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
  return is_cancel_requested_ || time >= deadline_.load();
}

CancellationScope::CancellationScope(const CancellationToken* token)
    : previous_(std::exchange(current_token, token)) {}

CancellationScope::~CancellationScope() { current_token = previous_; }

const CancellationToken* CancellationScope::GetCurrentToken() { return current_token; }

bool IsCancelled() { return current_token != nullptr && current_token->IsCancelled(); }

void ThrowIfCancelled() {
  if (IsCancelled()) Fail(absl::StatusCode::kCancelled, "the request was cancelled");
}

}  // namespace opwire
