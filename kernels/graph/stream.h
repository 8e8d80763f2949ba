// An ordered queue of work on one device, and that device's memory.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <string>

#include "kernels/core/error.h"
#include "kernels/core/memory.h"

namespace opwire {

// The device is unusable until the process restarts.
class DeviceLost : public Error {
 public:
  explicit DeviceLost(const std::string& message)
      : Error(absl::StatusCode::kUnavailable, message) {}
};

// A point in a stream's work. Thread-safe.
class Event {
 public:
  virtual ~Event() = default;

  // Blocks until the stream has passed it. Throws if the work before it has failed.
  virtual void Synchronize() const = 0;
};
using EventPtr = std::shared_ptr<const Event>;

// Used by one thread at a time, though not always the same one. Calls may return before their work
// is done, so a caller keeps all device memory that it has passed, and the targets of downloads,
// until completion: OnCompletion's callback, or the end of Finish. Memory is therefore idle when it
// is freed, and no other tenant's work can meet it.
//
// The defaults suit a stream that does its work before it returns.
class Stream {
 public:
  // Gets null, or why the work has failed. It must not throw.
  using Callback = std::move_only_function<void(const std::exception_ptr& error)>;

  virtual ~Stream() = default;

  // Uninitialised, aligned to kMemoryAlignment, and usable by this stream's later work. Throws
  // RESOURCE_EXHAUSTED if there is none.
  virtual Memory Allocate(size_t bytes) = 0;

  // Reads `host` before it returns.
  virtual void Upload(void* device, const void* host, size_t bytes) = 0;
  virtual void Download(void* host, const void* device, size_t bytes) = 0;

  // The end of the work queued so far; null if there is nothing to wait for.
  virtual EventPtr Record() { return nullptr; }
  // Later work runs after `event`, which is of the same device. The host does not wait.
  virtual void Wait(const Event& /*event*/) {}

  // Calls back once, from any thread, when all work queued so far is done. Never throws. If that
  // work includes a download, the stream must not be used until then.
  virtual void OnCompletion(Callback callback) { callback(nullptr); }

  // Blocks until all work queued so far is done.
  virtual void Finish() {}
};

}  // namespace opwire
