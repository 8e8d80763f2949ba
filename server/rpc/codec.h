// Converts between the protocol's messages and the runtime's types. Decoding refuses what is wrong.
#pragma once

#include <cstddef>
#include <string_view>

#include "absl/strings/cord.h"
#include "opwire/v1/opwire.pb.h"
#include "server/runtime/request.h"
#include "server/runtime/runtime.h"

namespace opwire {

// These fill in `request`, and its record's op as soon as that is known.
void Decode(const v1::Request& message, Request& request);
void Decode(const v1::ExecuteRequest& message, Request& request);

ResidentId Decode(const v1::ResidentId& id);

// The tensor bytes that a message carries.
size_t InlineBytes(const v1::Request& message);

// Rejects an element of `values` that may be an integer which the conversion to double has rounded.
void CheckExactAsValue(DType dtype, double value);

void Encode(const TensorDesc& desc, v1::Tensor& tensor);
void Encode(const Timing& timing, v1::Timing& message);

// A part of a result, without copying. The cord keeps the buffer alive.
absl::Cord BytesOf(const BufferPtr& buffer, size_t offset, size_t size);

// The fields that Reply and ExecuteResponse share.
template <typename Message>
void EncodeProvenance(const Response& response, Message& message) {
  message.set_device(response.record.device);
  if (!response.executable) return;
  for (const std::string& name : response.executable->kernel_names()) message.add_kernels(name);
  Encode(response.record.timing, *message.mutable_timing());
}

void Describe(Runtime& runtime, v1::DescribeResponse& response);

}  // namespace opwire
