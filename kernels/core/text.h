// Helpers for error messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/types/span.h"

namespace opwire {

// Client text, made safe for a message or a log: escaped, shortened and in quotes.
std::string Quote(std::string_view text);

// "; did you mean 'x'?" for the candidate nearest to `text`, or "" if none is close.
std::string Suggest(std::string_view text, absl::Span<const std::string_view> candidates);

// Such as "1.5 MiB".
std::string FormatBytes(uint64_t bytes);

}  // namespace opwire
