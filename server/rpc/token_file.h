// The bearer tokens that the server accepts, from a file that may change while it runs.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/rpc/token_parser.h"

namespace opwire {

// The const methods are thread-safe; calls of Load and Poll must not overlap.
class TokenFile {
 public:
  explicit TokenFile(std::filesystem::path path) : path_(std::move(path)) {}

  // Fails if the file has no valid token.
  absl::Status Load();

  // Adopts the file's current tokens; an unreadable file has none. True if a removed token's
  // grace period has ended.
  bool Poll();

  // The token's name, which may be empty, if it is accepted. Takes the same time for every token.
  std::optional<std::string> Find(const TokenDigest& digest) const;

  // Whether the token's open calls must end. They get a grace period, as a file that is being
  // rewritten lacks tokens that are about to return.
  bool IsRevoked(const TokenDigest& digest) const;

  // An unreadable file counts as one.
  size_t CountInvalidLines() const;

 private:
  struct RemovedToken {
    TokenDigest digest;
    std::chrono::steady_clock::time_point grace_end;
  };

  // Nothing if the file is as it was at the last call.
  std::optional<ParsedTokens> ReadChanges();
  void Adopt(ParsedTokens tokens);

  const std::filesystem::path path_;
  std::optional<TokenDigest> content_digest_ = TokenDigest{};  // nothing while it is unreadable
  mutable absl::Mutex mutex_;
  ParsedTokens tokens_ ABSL_GUARDED_BY(mutex_);
  std::vector<RemovedToken> removed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace opwire
