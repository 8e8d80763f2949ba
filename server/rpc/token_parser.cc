#include "server/rpc/token_parser.h"

#include <openssl/sha.h>
#include <re2/re2.h>

#include <algorithm>
#include <expected>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace opwire {
namespace {

// Names are public, and are shorter than any token so that one is never accepted as a token.
constexpr LazyRE2 kName = {R"([\pL\pN][^\pC\pZ]{0,30})"};
constexpr LazyRE2 kToken = {"[!-~]{32,}"};

std::vector<std::string_view> SplitFields(std::string_view line) {
  line = absl::StripAsciiWhitespace(line);
  if (line.starts_with("//") || line.starts_with(';')) return {};
  std::vector<std::string_view> fields =
      absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  const auto is_comment = [](std::string_view field) { return field.starts_with('#'); };
  fields.erase(std::ranges::find_if(fields, is_comment), fields.end());
  return fields;
}

std::expected<TokenEntry, std::string> ParseEntry(std::span<const std::string_view> fields,
                                                  std::span<const TokenEntry> earlier_entries) {
  if (fields.size() > 2) {
    return std::unexpected(
        absl::StrCat("has ", fields.size(), " fields; expected 'TOKEN' or 'NAME TOKEN'"));
  }
  if (!RE2::FullMatch(fields.back(), *kToken)) {
    return std::unexpected("has no token of at least 32 printable ASCII characters");
  }
  if (fields.size() == 2 && !RE2::FullMatch(fields[0], *kName)) {
    return std::unexpected(
        "has an invalid name; expected at most 31 printable UTF-8 characters, starting with a "
        "letter or digit");
  }
  TokenEntry entry{std::string(fields.size() == 2 ? fields[0] : ""), DigestOf(fields.back())};
  const auto duplicate = std::ranges::find(earlier_entries, entry.digest, &TokenEntry::digest);
  if (duplicate != earlier_entries.end() && duplicate->name != entry.name) {
    return std::unexpected("gives the token of an earlier line another name");
  }
  return entry;
}

}  // namespace

TokenDigest DigestOf(std::string_view token) {
  TokenDigest digest;
  SHA256(reinterpret_cast<const uint8_t*>(token.data()), token.size(), digest.data());
  return digest;
}

ParsedTokens ParseTokens(std::string_view text) {
  // A byte order mark may also follow a line end, where files were concatenated.
  const std::string normalized = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\xEF\xBB\xBF", ""}});
  ParsedTokens parsed;
  int line_number = 0;
  for (const std::string_view line : absl::StrSplit(normalized, absl::ByAnyChar("\r\n"))) {
    ++line_number;
    const std::vector<std::string_view> fields = SplitFields(line);
    if (fields.empty()) continue;
    auto entry = line.contains('\0')
                     ? std::unexpected("has NUL bytes, as UTF-16 does; save the file as UTF-8")
                     : ParseEntry(fields, parsed.entries);
    if (entry) {
      parsed.entries.push_back(*std::move(entry));
    } else {
      parsed.errors.push_back(absl::StrCat("line ", line_number, " ", entry.error()));
    }
  }
  return parsed;
}

}  // namespace opwire
