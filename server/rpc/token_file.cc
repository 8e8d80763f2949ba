#include "server/rpc/token_file.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <fstream>
#include <ranges>
#include <sstream>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"

namespace opwire {
namespace {

constexpr std::chrono::seconds kGracePeriod{1};
// A file without any token is far more often truncated than meant to be so.
constexpr std::chrono::seconds kEmptyFileGracePeriod{5};
constexpr int kMaxLoggedErrors = 10;

}  // namespace

std::optional<ParsedTokens> TokenFile::ReadChanges() {
  const std::ifstream file(path_);
  std::ostringstream text;
  text << file.rdbuf();
  const auto digest = file ? std::optional(DigestOf(text.view())) : std::nullopt;
  if (std::exchange(content_digest_, digest) == digest) return std::nullopt;
  return file ? ParseTokens(text.view()) : ParsedTokens{.errors = {"cannot read it"}};
}

void TokenFile::Adopt(ParsedTokens tokens) {
  for (const std::string& error : tokens.errors | std::views::take(kMaxLoggedErrors)) {
    LOG(ERROR) << "the token file " << path_.string() << ": " << error;
  }
  LOG(INFO) << "valid tokens in the token file: " << tokens.entries.size();
  const auto grace_end = std::chrono::steady_clock::now() +
                         (tokens.entries.empty() ? kEmptyFileGracePeriod : kGracePeriod);
  const auto is_listed = [&](const auto& token) {
    return std::ranges::contains(tokens.entries, token.digest, &TokenEntry::digest);
  };
  const absl::MutexLock lock(mutex_);
  std::erase_if(removed_, is_listed);
  for (const TokenEntry& entry : tokens_.entries) {
    if (!is_listed(entry)) removed_.push_back({entry.digest, grace_end});
  }
  tokens_ = std::move(tokens);
}

absl::Status TokenFile::Load() {
  ParsedTokens tokens = ReadChanges().value_or(ParsedTokens{});
  if (tokens.entries.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the token file ", path_.string(),
        " has no valid token: ", tokens.errors.empty() ? "it is empty" : tokens.errors.front()));
  }
  Adopt(std::move(tokens));
  return absl::OkStatus();
}

bool TokenFile::Poll() {
  if (std::optional<ParsedTokens> tokens = ReadChanges()) Adopt(*std::move(tokens));
  const auto now = std::chrono::steady_clock::now();
  const absl::MutexLock lock(mutex_);
  return std::erase_if(removed_, [&](const auto& token) { return token.grace_end <= now; }) > 0;
}

std::optional<std::string> TokenFile::Find(const TokenDigest& digest) const {
  const absl::MutexLock lock(mutex_);
  const TokenEntry* match = nullptr;
  for (const TokenEntry& entry : tokens_.entries) {
    if (CRYPTO_memcmp(entry.digest.data(), digest.data(), digest.size()) == 0) match = &entry;
  }
  return match != nullptr ? std::optional(match->name) : std::nullopt;
}

bool TokenFile::IsRevoked(const TokenDigest& digest) const {
  const absl::MutexLock lock(mutex_);
  return !std::ranges::contains(tokens_.entries, digest, &TokenEntry::digest) &&
         !std::ranges::contains(removed_, digest, &RemovedToken::digest);
}

size_t TokenFile::CountInvalidLines() const {
  const absl::MutexLock lock(mutex_);
  return tokens_.errors.size();
}

}  // namespace opwire
