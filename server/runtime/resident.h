// What a session holds between requests. Only that session touches these, under its lock.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/runtime/plan_cache.h"
#include "server/runtime/request.h"

namespace opwire {

// A tensor whose type, shape and home are known before its bytes are.
struct Slot {
  TensorDesc desc;
  int device = kHost;
  BufferPtr buffer;
  std::optional<Residency> residency;  // once its request has succeeded
};

// It exists from the moment that its request is checked, so that later requests can be checked
// against it. They share it, and so still see it after it has been freed.
struct Resident {
  enum class Kind : uint8_t { kTensor, kGraph, kSaved };

  Kind kind = Kind::kTensor;
  uint64_t request = 0;
  bool failed = false;
  bool is_donated = false;             // to a pending request
  std::vector<Slot> slots;             // a tensor's one, or the saved values
  std::shared_ptr<const Model> model;  // of a graph
  std::shared_ptr<Plan> backward;      // of saved state
  Charge bookkeeping;
};
using ResidentPtr = std::shared_ptr<Resident>;
using Residents = absl::flat_hash_map<ResidentId, ResidentPtr>;

}  // namespace opwire
