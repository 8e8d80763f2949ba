#include "server/runtime/runtime.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"

namespace opwire {
namespace {

constexpr Seconds kMaintenancePeriod{5};
constexpr absl::Duration kIdleBlockLife = absl::Seconds(30);

uint64_t GetMaxPlanBytes(uint64_t memory_limit) {
  return std::max(memory_limit / 8, uint64_t{256} << 20);
}

TenantQuota MakePlanQuota(uint64_t memory_limit, Timers& timers) {
  const uint64_t limit = GetMaxPlanBytes(memory_limit);
  return {limit, limit / 8, timers};
}

int CountPlanners(const Device& cpu) { return std::max(3, cpu.backend().info().workers / 4); }

std::string GpuName(size_t slot) { return absl::StrCat("gpu:", slot); }

std::string ProblemOf(const GpuInventory& inventory) {
  std::vector<std::string> problems;
  if (!inventory.problem.empty()) problems.push_back(inventory.problem);
  for (size_t slot = 0; slot < inventory.gpus.size(); ++slot) {
    const GpuSlot& gpu = inventory.gpus[slot];
    if (!gpu.backend) problems.push_back(absl::StrCat(GpuName(slot), ": ", gpu.problem));
  }
  return absl::StrJoin(problems, "; ");
}

Devices MakeDevices(std::unique_ptr<Backend> cpu, std::vector<GpuSlot> gpus) {
  Devices devices;
  devices.push_back(std::make_unique<Device>(kHost, "cpu", std::move(cpu)));
  for (size_t slot = 0; slot < gpus.size(); ++slot) {
    if (!gpus[slot].backend) continue;
    devices.push_back(
        std::make_unique<Device>(devices.size(), GpuName(slot), std::move(gpus[slot].backend)));
  }
  return devices;
}

std::vector<MemoryLedger::Pool> PoolsOf(const Devices& devices, uint64_t host_bytes) {
  std::vector<MemoryLedger::Pool> pools;
  for (const auto& device : devices) {
    pools.push_back({device->name(), device->index() == kHost
                                         ? host_bytes
                                         : device->backend().info().memory_bytes});
  }
  return pools;
}

}  // namespace

uint64_t Runtime::TensorBytes(uint64_t memory_limit) {
  constexpr uint64_t kMaxPlanBytes = uint64_t{512} << 20;
  return memory_limit - std::min(memory_limit / 16, kMaxPlanBytes);
}

Runtime::Runtime(RuntimeOptions options, HostPool& host_pool, std::unique_ptr<Backend> cpu,
                 GpuInventory gpus)
    : options_(std::move(options)),
      host_pool_(host_pool),
      gpu_problem_(ProblemOf(gpus)),
      devices_(MakeDevices(std::move(cpu), std::move(gpus.gpus))),
      ledger_(PoolsOf(devices_, TensorBytes(options_.memory_limit)), timers_,
              [this](int device) { copies_.DropCopiesOn(device); }),
      plans_(options_.memory_limit - TensorBytes(options_.memory_limit),
             GetMaxPlanBytes(options_.memory_limit)),
      queue_slots_(options_.max_queue, 1, timers_),
      plan_quota_(MakePlanQuota(options_.memory_limit, timers_)),
      backlog_quota_(MakePlanQuota(options_.memory_limit, timers_)),
      // One tenant's slow plans never hold up another's first calls.
      planners_(CountPlanners(*devices_[kHost]), CountPlanners(*devices_[kHost]) - 1),
      continuations_(2) {
  RunMaintenance();
}

Runtime::~Runtime() {
  planners_.Stop();
  continuations_.Stop();
  for (const auto& device : devices_) device->Stop();
  timers_.Stop();
}

Memory Runtime::AllocateEvicting(int device, absl::FunctionRef<Memory()> allocate) {
  try {
    return allocate();
  } catch (const Error& error) {
    if (error.code() != absl::StatusCode::kResourceExhausted) throw;
  }
  copies_.DropCopiesOn(device);
  return allocate();
}

void Runtime::RunMaintenance() {
  host_pool_.Trim(absl::Now() - kIdleBlockLife);
  timers_.At(After(kMaintenancePeriod), [this] { RunMaintenance(); });
  const absl::MutexLock lock(tenants_mutex_);
  absl::erase_if(tenants_, [](const auto& entry) { return entry.second.expired(); });
}

std::shared_ptr<Tenant> Runtime::FindTenant(const std::string& key, const std::string& name) {
  if (key.empty()) return std::make_shared<Tenant>(name, devices_.size());
  const absl::MutexLock lock(tenants_mutex_);
  std::weak_ptr<Tenant>& known = tenants_[key];
  std::shared_ptr<Tenant> tenant = known.lock();
  if (!tenant) known = tenant = std::make_shared<Tenant>(name, devices_.size());
  return tenant;
}

std::vector<std::shared_ptr<Tenant>> Runtime::GetNamedTenants() const {
  std::vector<std::shared_ptr<Tenant>> named;
  const absl::MutexLock lock(tenants_mutex_);
  for (const auto& [key, known] : tenants_) {
    if (auto tenant = known.lock(); tenant && !tenant->name.empty()) named.push_back(tenant);
  }
  return named;
}

}  // namespace opwire
