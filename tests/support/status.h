// Checks on absl::Status and StatusOr that need no gmock.
#pragma once

#include <gtest/gtest.h>

#include <stdexcept>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"

namespace opwire::test {

// The value. A failure is thrown, which fails the test with its message.
template <typename T>
T Must(absl::StatusOr<T> value) {
  if (!value.ok()) throw std::runtime_error(value.status().ToString());
  return *std::move(value);
}

// For EXPECT_TRUE: it failed with `code`, and its message holds `words`.
inline testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                                      std::string_view words = "") {
  if (status.code() == code && absl::StrContains(status.message(), words))
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "wanted " << code << " with '" << words << "', got " << status;
}

template <typename T>
testing::AssertionResult Fails(const absl::StatusOr<T>& value, absl::StatusCode code,
                               std::string_view words = "") {
  return Fails(value.status(), code, words);
}

}  // namespace opwire::test
