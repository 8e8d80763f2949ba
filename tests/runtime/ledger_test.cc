#include <gtest/gtest.h>

#include <future>
#include <utility>

#include "absl/strings/match.h"
#include "server/runtime/memory_ledger.h"

namespace opwire {
namespace {

class LedgerTest : public testing::Test {
 protected:
  using Verdict = std::future<absl::StatusOr<Reservation>>;

  ~LedgerTest() override { timers_.Stop(); }

  Reservation Take(const Need& need, Use use = Use::kWorking) {
    std::optional<Reservation> taken = ledger_.TryReserve(need, use);
    EXPECT_TRUE(taken.has_value());
    return taken ? *std::move(taken) : Reservation(need.size());
  }

  Verdict Wait(Need need) {
    std::promise<absl::StatusOr<Reservation>> promise;
    Verdict verdict = promise.get_future();
    last_ticket_ = ledger_.Reserve(std::move(need), Use::kWorking,
                                   [promise = std::move(promise)](auto reservation) mutable {
                                     promise.set_value(std::move(reservation));
                                   });
    return verdict;
  }

  // Verdicts that are on their way arrive first.
  bool IsWaiting(const Verdict& verdict) {
    std::promise<void> drained;
    const std::future<void> done = drained.get_future();
    timers_.Soon([drained = std::move(drained)]() mutable { drained.set_value(); });
    done.wait();
    return verdict.wait_for(Seconds::zero()) == std::future_status::timeout;
  }

  Timers timers_;
  Reservation* cache_ = nullptr;
  MemoryLedger ledger_{{{"cpu", 100}, {"gpu:0", 100}}, timers_, [this](int /*device*/) {
                         if (cache_ != nullptr) cache_->clear();
                       }};
  MemoryLedger::Ticket last_ticket_ = 0;
};

TEST_F(LedgerTest, GrantsOldestFirst) {
  Reservation running = Take({60});
  Verdict large = Wait({90});
  Verdict small = Wait({20});
  EXPECT_TRUE(IsWaiting(small));
  EXPECT_FALSE(ledger_.TryReserve({1}, Use::kWorking));
  running.clear();
  {
    const auto granted = large.get();
    EXPECT_TRUE(granted.ok());
    EXPECT_TRUE(IsWaiting(small));
  }
  EXPECT_TRUE(small.get().ok());
  EXPECT_EQ(ledger_.pools()[kHost].total(), 0);
}

TEST_F(LedgerTest, AWaiterHoldsNothingAndBlocksOnlyTheDeviceThatItLacks) {
  Reservation on_gpu = Take({0, 80});
  Verdict both = Wait({50, 50});
  EXPECT_EQ(Take({100})[kHost].bytes(), 100);
  EXPECT_TRUE(IsWaiting(both));
  on_gpu.clear();
  EXPECT_TRUE(both.get().ok());
}

TEST_F(LedgerTest, RefusesAWaiterOnceItsMemoryBecomesResident) {
  Reservation running = Take({60});
  Verdict doomed = Wait({50});
  Verdict next = Wait({30});
  running[kHost].SetUse(Use::kResident);
  EXPECT_TRUE(absl::StrContains(doomed.get().status().message(), "resident tensors"));
  EXPECT_TRUE(next.get().ok());
  EXPECT_TRUE(absl::StrContains(Wait({101}).get().status().message(), "can never fit"));
}

TEST_F(LedgerTest, WithdrawingLetsTheNextOneThrough) {
  const Reservation running = Take({60});
  Wait({90});
  const MemoryLedger::Ticket ticket = last_ticket_;
  Verdict small = Wait({20});
  ledger_.Withdraw(ticket);
  EXPECT_TRUE(small.get().ok());
}

TEST_F(LedgerTest, CachedCopiesMakeWayForAWaiter) {
  Reservation cached = Take({80}, Use::kCached);
  cache_ = &cached;
  EXPECT_TRUE(Wait({50}).get().ok());
}

TEST_F(LedgerTest, ResidentSharesLeaveRoomForANewcomer) {
  const auto first = std::make_shared<Tenant>("", 2);
  const auto second = std::make_shared<Tenant>("", 2);
  EXPECT_FALSE(ledger_.CheckShare(*first, {76}).ok());
  Reservation held = Take({75});
  held[kHost].SetUse(Use::kResident, first);
  EXPECT_FALSE(ledger_.CheckShare(*first, {1}).ok());
  EXPECT_TRUE(ledger_.CheckShare(*first, {0, 75}).ok());
  EXPECT_TRUE(ledger_.CheckShare(*second, {19}).ok());
  EXPECT_FALSE(ledger_.CheckShare(*second, {20}).ok());
  held.clear();
  EXPECT_EQ(first->resident_bytes[kHost], 0);
}

}  // namespace
}  // namespace opwire
