// The syntax of a token file, which docs/operations.md describes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace opwire {

// Tokens are held and compared only as SHA-256 digests, which all have one length.
using TokenDigest = std::array<uint8_t, 32>;
TokenDigest DigestOf(std::string_view token);

struct TokenEntry {
  std::string name;  // may be empty
  TokenDigest digest;
};

struct ParsedTokens {
  std::vector<TokenEntry> entries;
  std::vector<std::string> errors;  // one for each invalid line; they never quote the text
};

// An invalid line grants nothing, and has no effect on the others.
ParsedTokens ParseTokens(std::string_view text);

}  // namespace opwire
