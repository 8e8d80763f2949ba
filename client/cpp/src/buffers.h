// Memory for tensors. Large blocks are reused, since faulting in fresh pages costs several times
// more than receiving their bytes does.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "opwire/tensor.h"

namespace opwire::client {

// Nothing if a size is negative or the product overflows.
std::optional<size_t> ByteCount(DType dtype, const Shape& shape);

// Uninitialised; null if the system has no memory. Thread-safe.
std::shared_ptr<void> AllocateBuffer(size_t bytes);

// Makes glibc's malloc keep the buffers that gRPC reads into, which it would otherwise return to
// the system and fault in again for every few MiB. Yields to the program's own malloc settings.
void EncourageMallocToReuse();

}  // namespace opwire::client
