// Compiled modules as files in one directory, which several servers may share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace opwire::gpu {

// SHA-256, in hexadecimal.
std::string ComputeDigest(std::string_view bytes);

// Thread-safe. Nothing here fails: a file that is missing, corrupt or unwritable is only a miss.
class DiskCache {
 public:
  // With an empty `directory` or no `max_bytes`, it stores nothing.
  DiskCache(std::filesystem::path directory, uint64_t max_bytes);

  // `key` is a digest.
  std::optional<std::string> Read(const std::string& key) const;
  void Write(const std::string& key, std::string_view binary);

 private:
  std::filesystem::path GetPath(const std::string& key) const;
  void EvictOldFiles() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::filesystem::path directory_;
  const uint64_t max_bytes_;
  absl::Mutex mutex_;
  uint64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // at the last scan, plus what has been written
  bool has_warned_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace opwire::gpu
