// Inside kernels/, a failure is thrown as an Error. Callers outside turn it into a status with
// Guarded, at the few places where they call in.
#pragma once

#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace opwire {

class Error : public std::runtime_error {
 public:
  Error(absl::StatusCode code, const std::string& message)
      : std::runtime_error(message), code_(code) {}

  absl::StatusCode code() const { return code_; }

 private:
  absl::StatusCode code_;
};

template <typename... Parts>
[[noreturn]] void Fail(absl::StatusCode code, const Parts&... parts) {
  throw Error(code, absl::StrCat(parts...));
}

// The caller's request is wrong.
template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  Fail(absl::StatusCode::kInvalidArgument, parts...);
}

// Returns what `function` returns, or the status for what it throws.
template <typename Function, typename Result = std::invoke_result_t<Function>>
std::conditional_t<std::is_void_v<Result>, absl::Status, absl::StatusOr<Result>> Guarded(
    Function&& function) {
  try {
    if constexpr (std::is_void_v<Result>) {
      function();
      return absl::OkStatus();
    } else {
      return function();
    }
  } catch (const Error& error) {
    return absl::Status(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server is out of memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace opwire
