// A request inside its session: what it reads, makes and needs, and how far it has come.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "server/runtime/placement.h"
#include "server/runtime/request.h"
#include "server/runtime/resident.h"
#include "server/runtime/runtime.h"

namespace opwire {

class Task;

// Guarded by its session's lock.
struct Job {
  // In order. It waits for something outside the session whenever `cancel_wait` is set.
  enum class Stage : uint8_t { kNew, kResolved, kPlanned, kAdmitted, kGranted, kStarted, kEnded };

  // One for each input of the program.
  struct Input {
    TensorDesc desc;
    ResidentPtr resident;  // null if the client sends it
    size_t slot = 0;
    absl::Cord bytes;
    // What the client sends, from the grant on. For a resident tensor, its cached copy on the
    // job's device, if the job holds one.
    BufferPtr buffer;
    // Of a resident tensor that had been computed when this job was made.
    std::weak_ptr<const Buffer> original;
    size_t received = 0;
    bool is_scalar = false;  // a parameter, which came with the request

    int home() const { return resident ? resident->slots[slot].device : kHost; }
  };

  // One for each output of the program.
  struct Output {
    uint32_t number = 0;   // among the request's results
    ResidentPtr resident;  // null if it is sent
    size_t slot = 0;
  };

  explicit Job(Request request) : request(std::move(request)) {}

  uint64_t id() const { return request.record.number; }

  // Adds the time since the last call to a phase.
  void RecordPhase(Seconds Timing::* phase, Clock::time_point now = Clock::now()) {
    request.record.timing.*phase += now - std::exchange(phase_start, now);
  }

  // Looks up what the request refers to. Refuses what is missing or wrong.
  void Resolve(const Residents& residents);

  // Finds the plan and the device, and refuses what is wrong. If a plan that is slow to build is
  // missing, it returns that plan's signature: add it to `built_plans`, and call again.
  std::optional<Signature> FindPlan(Runtime& runtime);

  // The memory of the plan and of the lists of tensors; before there is a plan, an estimate.
  uint64_t EstimatePlanBytes(bool is_plan_shared) const;

  // The ids and values of all that it makes resident.
  std::vector<std::pair<ResidentId, ResidentPtr>> ListNewResidents() const;

  // Marks the donated inputs, which later requests then cannot use, or removes the marks.
  void MarkDonated(bool is_donated) const;

  // The rest need an executable.

  // Chooses the donated inputs that nothing else can read, for results to take their memory. Every
  // producer of its inputs has ended.
  void MatchDonors(const Residents& residents);

  // By input: whether it is moved to the job's device to become a result there. Other resident
  // inputs that move leave a cached copy.
  std::vector<bool> FindForwardedInputs() const;
  // Holds the inputs' cached copies on the job's device, or with no `copies` lets them go. One that
  // is held needs no memory and no transfer, and cannot be evicted.
  void HoldCachedCopies(const CopyCache* copies);
  // Whether an input's bytes go straight to a GPU as they arrive.
  bool IsStreamed(const Input& input) const {
    return request.upload && !input.resident && device->index() != kHost &&
           input.desc.bytes() > 0 && !input.is_scalar;
  }

  // All that the job needs, and the part that becomes resident.
  Need TotalNeed(size_t device_count) const;
  Need ResidentNeed(size_t device_count) const;

  // The results' types and shapes, with no bytes.
  Response MakeResponseMetadata() const;

  Request request;  // without its operands, once it is resolved
  Stage stage = Stage::kNew;
  Clock::time_point phase_start = request.record.arrival;
  absl::AnyInvocable<void()> cancel_wait;
  std::optional<Timers::Handle> deadline_timer;
  std::optional<Timers::Handle> upload_timer;
  TenantQuota::LeasePtr model_lease;  // these two while it waits to be planned
  TenantQuota::LeasePtr operands_lease;
  TenantQuota::LeasePtr plan_lease;
  TenantQuota::LeasePtr shared_plan_lease;  // of an earlier request with the same plan
  TenantQuota::LeasePtr queue_slot;

  std::vector<Input> inputs;
  size_t first_operand = 0;  // the inputs before this one are saved values
  size_t first_output_grad = 0;
  std::vector<std::pair<size_t, ResidentId>> donations;  // by index into `inputs`
  std::vector<int> donors;                               // as in Executable::RunState
  bool waits_for_producers = false;  // to find donors, without which it does not fit
  ResidentPtr target;
  std::vector<Output> outputs;
  ResidentPtr state;  // the saved state or the graph that this makes
  std::vector<std::pair<Signature, std::shared_ptr<Plan>>> built_plans;
  std::shared_ptr<Plan> plan;
  Device* device = nullptr;
  Seconds estimated_time{};
  std::shared_ptr<const Executable> executable;

  Reservation reservation;
  uint64_t missing_bytes = 0;  // of its upload
  EventPtr upload_end;
  std::shared_ptr<Task> task;
  std::optional<std::vector<BufferPtr>> results;  // while only a producer's end is missing

 private:
  bool HasDonor(size_t result) const { return !donors.empty() && donors[result] >= 0; }
  Signature MakeSignature(const Device& assumed_device) const;
  void CheckBackwardCall() const;
  Workload MeasureWorkload(Runtime& runtime) const;
  void ListOutputs();
};

// What holding `resident` costs on the host, apart from its tensors' bytes.
uint64_t BookkeepingBytes(const Resident& resident);

}  // namespace opwire
