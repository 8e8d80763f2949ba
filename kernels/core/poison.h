// Shows the address sanitizer the bounds of memory that is handed out from larger blocks. In other
// builds these do nothing.
#pragma once

#include <cstddef>

#include "absl/base/config.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/common_interface_defs.h>
#endif

namespace opwire {

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
inline constexpr bool kPoisons = true;
#else
inline constexpr bool kPoisons = false;
#endif

// Of the `capacity` bytes at `data`, only the first `bytes` may be touched from now on.
inline void PoisonBeyond([[maybe_unused]] const std::byte* data, [[maybe_unused]] size_t bytes,
                         [[maybe_unused]] size_t capacity) {
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
  // Plain poisoning has to be off, as the prebuilt libraries never undo what their headers do.
  const std::byte* end = data + capacity;
  __sanitizer_annotate_contiguous_container(data, end, end, data);
  __sanitizer_annotate_contiguous_container(data, end, data, data + bytes);
#endif
}

}  // namespace opwire
