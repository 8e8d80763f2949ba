#include "kernels/gpu/disk_cache.h"

#include <openssl/sha.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <sstream>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace opwire::gpu {
namespace {

namespace fs = std::filesystem;

// Eviction touches no other file.
constexpr std::string_view kExtension = ".opwire-kernel";
constexpr size_t kDigestLength = 2 * SHA256_DIGEST_LENGTH;

}  // namespace

std::string ComputeDigest(std::string_view bytes) {
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), digest);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest), sizeof digest});
}

DiskCache::DiskCache(fs::path directory, uint64_t max_bytes)
    : directory_(max_bytes > 0 ? std::move(directory) : fs::path()), max_bytes_(max_bytes) {
  const absl::MutexLock lock(mutex_);
  EvictOldFiles();
}

fs::path DiskCache::GetPath(const std::string& key) const {
  return directory_ / absl::StrCat(key, kExtension);
}

// A file holds the digest of its key and its binary, and then the binary.
std::optional<std::string> DiskCache::Read(const std::string& key) const {
  if (directory_.empty()) return std::nullopt;
  std::ostringstream file;
  file << std::ifstream(GetPath(key), std::ios::binary).rdbuf();
  if (file.view().size() < kDigestLength) return std::nullopt;
  std::string binary(file.view().substr(kDigestLength));
  if (!file.view().starts_with(ComputeDigest(key + binary))) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(GetPath(key), fs::file_time_type::clock::now(), ignored);
  return binary;
}

void DiskCache::Write(const std::string& key, std::string_view binary) {
  if (directory_.empty()) return;
  std::error_code error;
  // The files are code that the server runs, so a directory of its own making is private.
  if (fs::create_directories(directory_, error)) {
    fs::permissions(directory_, fs::perms::owner_all, error);
  }
  const fs::path temporary = GetPath(absl::StrCat(key, ".", std::random_device()()));
  std::ofstream(temporary, std::ios::binary) << ComputeDigest(absl::StrCat(key, binary)) << binary;
  if (!error) fs::rename(temporary, GetPath(key), error);

  const absl::MutexLock lock(mutex_);
  if (error && !std::exchange(has_warned_, true)) {
    LOG(WARNING) << "cannot write to --kernel-cache-dir " << directory_ << ": " << error.message()
                 << "; kernels will be compiled again after a restart";
  }
  bytes_ += kDigestLength + binary.size();
  if (bytes_ > max_bytes_) EvictOldFiles();
}

void DiskCache::EvictOldFiles() {
  std::vector<std::tuple<fs::file_time_type, uint64_t, fs::path>> files;
  bytes_ = 0;
  std::error_code error;
  for (fs::directory_iterator entry(directory_, error), end; entry != end; entry.increment(error)) {
    const uint64_t size = entry->file_size(error);
    if (error || entry->path().extension() != kExtension) continue;
    files.emplace_back(entry->last_write_time(error), size, entry->path());
    bytes_ += size;
  }
  if (bytes_ <= max_bytes_) return;
  std::ranges::sort(files);
  // A quarter is left free, so that scans are rare.
  for (const auto& [time, size, path] : files) {
    if (bytes_ <= max_bytes_ - max_bytes_ / 4) break;
    fs::remove(path, error);
    bytes_ -= size;
  }
}

}  // namespace opwire::gpu
