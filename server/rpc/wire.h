// Messages to and from gRPC's bytes. Tensor data is shared, not copied.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include "absl/status/status.h"

namespace opwire {

// Empties `bytes`. Refuses a message of so many fields that parsing it would take far more memory
// than its bytes do.
absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

// Whether parsing and decoding it would take more than a few milliseconds.
bool IsSlowToParse(grpc::ByteBuffer& bytes, const google::protobuf::Descriptor& type);

grpc::ByteBuffer Serialize(const google::protobuf::Message& message);

}  // namespace opwire
