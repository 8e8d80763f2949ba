#include "server/rpc/wire.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/impl/proto_utils.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <cstdint>

#include "absl/strings/str_cat.h"

namespace opwire {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using Traits = grpc::SerializationTraits<google::protobuf::Message>;

// A field of two bytes can take a hundred once parsed. The largest graph has about a million.
constexpr int64_t kMaxFields = int64_t{3} << 19;

// Counts fields without building them. False if there are more than `limit`, or if the bytes are
// malformed. The protocol has no recursive types, so the depth is fixed.
bool CountFields(CodedInputStream& input, const Descriptor& type, int64_t limit, int64_t& count) {
  for (uint32_t tag = input.ReadTag(); tag != 0; tag = input.ReadTag()) {
    if (++count > limit) return false;
    const WireFormatLite::WireType wire_type = WireFormatLite::GetTagWireType(tag);
    if (wire_type == WireFormatLite::WIRETYPE_START_GROUP) return false;
    if (wire_type != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (!WireFormatLite::SkipField(&input, tag)) return false;
      continue;
    }
    int size = 0;
    if (!input.ReadVarintSizeAsInt(&size)) return false;
    const FieldDescriptor* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    if (field != nullptr && field->message_type() != nullptr) {
      const CodedInputStream::Limit outer = input.PushLimit(size);
      if (!CountFields(input, *field->message_type(), limit, count)) return false;
      input.PopLimit(outer);
      continue;
    }
    // A packed integer grows from one byte to eight.
    if (field != nullptr && field->is_packable() && field->type() != FieldDescriptor::TYPE_DOUBLE) {
      count += size / 8;
    }
    if (!input.Skip(size)) return false;
  }
  return count <= limit;
}

// Stops counting past `limit`. -1 for malformed bytes, and 0 if there are too few bytes to pass it.
int64_t CountFieldsUpTo(grpc::ByteBuffer& bytes, const Descriptor& type, int64_t limit) {
  int64_t count = 0;
  if (bytes.Length() <= limit) return count;
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream input(&reader);
  return CountFields(input, type, limit, count) || count > limit ? count : -1;
}

}  // namespace

absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  const int64_t fields = CountFieldsUpTo(bytes, *message.GetDescriptor(), kMaxFields);
  if (fields >= 0 && fields <= kMaxFields && Traits::Deserialize(&bytes, &message).ok()) {
    return absl::OkStatus();
  }
  bytes.Clear();
  return absl::InvalidArgumentError(
      fields > kMaxFields ? absl::StrCat("the message has more fields than the limit, ", kMaxFields)
                          : absl::StrCat("the message is not a valid ", message.GetTypeName()));
}

bool IsSlowToParse(grpc::ByteBuffer& bytes, const Descriptor& type) {
  constexpr int64_t kMaxQuickFields = 20'000;
  return CountFieldsUpTo(bytes, type, kMaxQuickFields) > kMaxQuickFields;
}

grpc::ByteBuffer Serialize(const google::protobuf::Message& message) {
  grpc::ByteBuffer bytes;
  bool owned = false;
  // It fails only past 2 GiB, which no reply reaches.
  static_cast<void>(Traits::Serialize(message, &bytes, &owned));
  return bytes;
}

}  // namespace opwire
