#include "kernels/core/text.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace opwire {
namespace {

constexpr size_t kMaxQuoted = 120;

size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string Quote(std::string_view text) {
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, kMaxQuoted)),
                      text.size() > kMaxQuoted ? "...'" : "'");
}

std::string Suggest(std::string_view text, absl::Span<const std::string_view> candidates) {
  const std::string lower = absl::AsciiStrToLower(text.substr(0, kMaxQuoted));
  std::string_view nearest;
  size_t best = lower.size() / 2 + 2;
  for (const std::string_view candidate : candidates) {
    const size_t distance =
        EditDistance(lower, absl::AsciiStrToLower(candidate.substr(0, kMaxQuoted)));
    if (distance < best) {
      best = distance;
      nearest = candidate;
    }
  }
  return nearest.empty() ? "" : absl::StrCat("; did you mean ", Quote(nearest), "?");
}

std::string FormatBytes(uint64_t bytes) {
  auto amount = static_cast<double>(bytes);
  for (const char* unit : {"B", "KiB", "MiB", "GiB"}) {
    if (amount < 1024) return absl::StrFormat("%.4g %s", amount, unit);
    amount /= 1024;
  }
  return absl::StrFormat("%.4g TiB", amount);
}

}  // namespace opwire
