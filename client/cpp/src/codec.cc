#include "codec.h"

#include <utf8_validity.h>

#include <cstring>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "absl/functional/overload.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "buffers.h"

namespace opwire::client {
namespace {

// Below this, sharing costs more than copying.
constexpr size_t kSmallestShared = 4096;

template <typename... Parts>
void Refuse(PendingRequest& pending, const Parts&... parts) {
  pending.status.Update(absl::InvalidArgumentError(absl::StrCat(parts...)));
}

// The server could not parse a message with other text, and would end the whole session.
std::string_view Text(std::string_view text, PendingRequest& pending) {
  if (!utf8_range::IsStructurallyValid(text))
    Refuse(pending, "'", absl::CHexEscape(text), "' is not UTF-8");
  return text;
}

PendingRequest MakeRequest(absl::Duration timeout) {
  PendingRequest pending;
  if (timeout != absl::InfiniteDuration()) pending.deadline = absl::Now() + timeout;
  return pending;
}

PendingRequest MakeRequest(const CallOptions& options) {
  PendingRequest pending = MakeRequest(options.timeout);
  if (!options.traceparent.empty())
    pending.request->set_traceparent(Text(options.traceparent, pending));
  return pending;
}

void Encode(const Attribute& attribute, v1::Attribute& message, PendingRequest& pending) {
  const auto assign = [](auto* list, const auto& values) {
    list->mutable_values()->Assign(values.begin(), values.end());
  };
  std::visit(absl::Overload{
                 [&](bool value) { message.set_bool_value(value); },
                 [&](int64_t value) { message.set_int_value(value); },
                 [&](double value) { message.set_float_value(value); },
                 [&](const std::string& value) { message.set_string_value(Text(value, pending)); },
                 [&](const Parameter& parameter) { message.set_parameter(parameter.index); },
                 [&](const Attribute::Ints& values) { assign(message.mutable_ints(), values); },
                 [&](const Attribute::Floats& values) { assign(message.mutable_floats(), values); },
                 [&](const Attribute::NestedInts& lists) {
                   v1::IntLists* nested = message.mutable_nested_ints();
                   for (const auto& values : lists) assign(nested->add_lists(), values);
                 }},
             attribute.value());
}

void Encode(const Attributes& attrs, google::protobuf::Map<std::string, v1::Attribute>& messages,
            PendingRequest& pending) {
  for (const auto& [name, attribute] : attrs)
    Encode(attribute, messages[Text(name, pending)], pending);
}

void Encode(const Graph& graph, v1::Graph& message, PendingRequest& pending) {
  for (const std::string& name : graph.inputs()) message.add_inputs(Text(name, pending));
  for (const std::string& name : graph.outputs()) message.add_outputs(Text(name, pending));
  for (const Node& node : graph.nodes()) {
    v1::Node& added = *message.add_nodes();
    added.set_name(Text(node.name, pending));
    added.set_op(Text(node.op, pending));
    for (const std::string& name : node.inputs) added.add_inputs(Text(name, pending));
    for (const std::string& name : node.outputs) added.add_outputs(Text(name, pending));
    added.set_vjp(node.vjp);
    Encode(node.attrs, *added.mutable_attrs(), pending);
  }
}

void Use(const Resident& resident, v1::ResidentId& message, PendingRequest& pending) {
  pending.residents.push_back(&resident);
  Encode(resident.id(), message);
}

void EncodeType(const Tensor& tensor, v1::Tensor& message) {
  message.set_dtype(static_cast<v1::DType>(tensor.dtype()));
  message.mutable_shape()->Assign(tensor.shape().begin(), tensor.shape().end());
}

void AddPayload(const Tensor& tensor, uint32_t index, v1::Tensor& message,
                PendingRequest& pending) {
  const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes().data()),
                               tensor.bytes().size());
  const std::optional<size_t> needed = ByteCount(tensor.dtype(), tensor.shape());
  if (!tensor) {
    Refuse(pending, "tensor ", index, " has no type, shape or elements");
  } else if (!needed) {
    Refuse(pending, "tensor ", index, ": the shape of ", ToString(tensor),
           " has a negative size, or too many elements");
  } else if (*needed != bytes.size()) {
    Refuse(pending, "tensor ", index, " has ", bytes.size(), " bytes, but the shape of ",
           ToString(tensor), " needs ", *needed);
  } else if (bytes.size() >= kSmallestShared) {
    // gRPC may hold the bytes after the call has ended, so the Cord owns them too.
    pending.payloads.push_back({index, absl::MakeCordFromExternal(bytes, [tensor] {}), &message});
  } else if (!bytes.empty()) {
    pending.payloads.push_back({index, absl::Cord(bytes), &message});
  }
}

std::vector<TensorInfo> Decode(const google::protobuf::RepeatedPtrField<v1::TensorInfo>& messages) {
  std::vector<TensorInfo> tensors;
  for (const v1::TensorInfo& info : messages) {
    tensors.push_back(
        {std::string(info.name()), info.optional(), info.differentiable(), info.repeated()});
  }
  return tensors;
}

}  // namespace

void Encode(ResidentId id, v1::ResidentId& message) {
  message.set_request(id.request);
  message.set_index(id.index);
}

PendingRequest MakeRetryRequest(const RetryState& retry_state) {
  PendingRequest pending{.deadline = retry_state.deadline,
                         .payloads = retry_state.payloads,
                         .definition = retry_state.definition};
  v1::Request& request = *pending.request;
  if (!request.ParseFromString(retry_state.request))
    return {absl::InternalError("cannot copy the call")};
  for (Payload& payload : pending.payloads) {
    const int index = static_cast<int>(payload.index);
    if (request.has_put()) {
      payload.tensor = request.mutable_put()->mutable_tensors(index);
      continue;
    }
    v1::Run& run = *request.mutable_run();
    const int grad = index - run.inputs_size();
    payload.tensor =
        (grad < 0 ? run.mutable_inputs(index) : run.mutable_output_grads(grad))->mutable_tensor();
  }
  return pending;
}

PendingRequest MakeRunRequest(Client::Inputs inputs, const CallOptions& options,
                              bool validate_only) {
  PendingRequest pending = MakeRequest(options);
  v1::Run& run = *pending.request->mutable_run();
  uint32_t index = 0;
  const auto encode = [&](const Tensor& tensor, v1::Operand& operand) {
    if (const Resident* resident = Resident::Of(tensor)) {
      Use(*resident, *operand.mutable_resident(), pending);
    } else {
      EncodeType(tensor, *operand.mutable_tensor());
      if (!validate_only) AddPayload(tensor, index, *operand.mutable_tensor(), pending);
    }
    ++index;
  };
  for (const Tensor& tensor : inputs) encode(tensor, *run.add_inputs());
  for (const Tensor& tensor : options.output_grads) encode(tensor, *run.add_output_grads());
  run.mutable_grad_outputs()->Assign(options.grad_outputs.begin(), options.grad_outputs.end());
  run.mutable_wrt()->Assign(options.wrt.begin(), options.wrt.end());
  run.mutable_send()->Assign(options.send.begin(), options.send.end());
  run.mutable_donate()->Assign(options.donate.begin(), options.donate.end());
  for (const Attribute& parameter : options.parameters)
    Encode(parameter, *run.add_parameters(), pending);
  if (!options.device.empty()) run.set_device(Text(options.device, pending));
  run.set_allow_tf32(options.allow_tf32);
  run.set_validate_only(validate_only);
  run.set_keep(options.keep);
  run.set_save(options.save);
  return pending;
}

void SetOp(std::string_view op, const Attributes& attrs, PendingRequest& pending) {
  v1::Run& run = *pending.request->mutable_run();
  run.set_op(Text(op, pending));
  if (!attrs.empty()) Encode(attrs, *run.mutable_attrs(), pending);
}

void SetGraph(const Graph& graph, PendingRequest& pending) {
  Encode(graph, *pending.request->mutable_run()->mutable_graph(), pending);
}

void SetSaved(const SavedPass& saved, PendingRequest& pending) {
  if (saved == nullptr)
    return Refuse(pending, "no pass was saved: run the forward half with `save`");
  Use(*saved, *pending.request->mutable_run()->mutable_saved(), pending);
}

PendingRequest MakePutRequest(Client::Inputs tensors, const CallOptions& options) {
  PendingRequest pending = MakeRequest(options);
  v1::Put& put = *pending.request->mutable_put();
  put.set_device(Text(options.device, pending));
  for (uint32_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].on_server()) Refuse(pending, "tensor ", index, " is on the server already");
    v1::Tensor& message = *put.add_tensors();
    EncodeType(tensors[index], message);
    AddPayload(tensors[index], index, message, pending);
  }
  return pending;
}

PendingRequest MakeFetchRequest(Client::Inputs tensors, absl::Duration timeout) {
  PendingRequest pending = MakeRequest(timeout);
  v1::Fetch& fetch = *pending.request->mutable_fetch();
  for (const Tensor& tensor : tensors) {
    if (const Resident* resident = Resident::Of(tensor))
      Use(*resident, *fetch.add_tensors(), pending);
  }
  return pending;
}

PendingRequest MakeDefineRequest(const Graph& graph, absl::Duration timeout) {
  PendingRequest pending = MakeRequest(timeout);
  Encode(graph, *pending.request->mutable_define(), pending);
  return pending;
}

std::shared_ptr<Resident> Receiver::ResidentOf(uint32_t number) {
  std::shared_ptr<Resident>& resident = residents_[number];
  if (resident == nullptr)
    resident = std::make_shared<Resident>(work_queue_, ResidentId{request_, number});
  return resident;
}

absl::Status Receiver::Accept(const v1::Reply& reply) {
  if (reply.code() != 0) return {static_cast<absl::StatusCode>(reply.code()), reply.message()};
  absl::Status status;
  uint32_t number = 0;
  for (const v1::Result& output : reply.outputs())
    result_.outputs.push_back(Decode(output, number++, status));
  for (const v1::Result& grad : reply.grads())
    result_.grads.push_back(Decode(grad, number++, status));
  if (reply.has_state()) result_.saved = ResidentOf(reply.state().index());
  result_.device = reply.device();
  result_.kernels.assign(reply.kernels().begin(), reply.kernels().end());
  const v1::Timing& timing = reply.timing();
  result_.timing = {absl::Seconds(timing.receive_seconds()), absl::Seconds(timing.plan_seconds()),
                    absl::Seconds(timing.queue_seconds()), absl::Seconds(timing.compute_seconds())};
  return status;
}

Tensor Receiver::Decode(const v1::Result& message, uint32_t number, absl::Status& status) {
  const auto dtype = static_cast<DType>(message.tensor().dtype());
  Shape shape(message.tensor().shape().begin(), message.tensor().shape().end());
  const absl::Cord& data = message.tensor().data();
  if (!message.chunked() && data.empty()) {
    Tensor tensor(dtype, std::move(shape));
    if (message.has_resident()) Resident::Attach(ResidentOf(message.resident().index()), tensor);
    return tensor;
  }
  Tensor tensor = Tensor::Allocate(dtype, std::move(shape));
  const absl::Span<std::byte> bytes = tensor.mutable_bytes();
  if (bytes.data() == nullptr) {
    status.Update(absl::ResourceExhaustedError(
        absl::StrCat("this process has no memory for a result of ", ToString(tensor))));
  } else if (message.chunked()) {
    if (!bytes.empty()) missing_[number] = bytes;
  } else if (data.size() == bytes.size()) {
    CopyBytes(data, bytes.data());
  } else {
    status.Update(absl::InternalError(
        absl::StrCat("the server sent ", data.size(), " bytes for ", ToString(tensor))));
  }
  return tensor;
}

std::byte* Receiver::Claim(uint32_t number, size_t size) {
  const auto found = missing_.find(number);
  if (found == missing_.end() || found->second.size() < size) return nullptr;
  std::byte* destination = found->second.data();
  found->second.remove_prefix(size);
  if (found->second.empty()) missing_.erase(found);
  return destination;
}

void CopyBytes(const absl::Cord& source, std::byte* destination) {
  for (const std::string_view piece : source.Chunks()) {
    std::memcpy(destination, piece.data(), piece.size());
    destination += piece.size();
  }
}

Description Decode(const v1::DescribeResponse& message) {
  const v1::Limits& limits = message.limits();
  Description description{.version = std::string(message.version()),
                          .limits = {limits.max_message_bytes(), limits.max_rank(),
                                     limits.max_graph_nodes(), limits.max_queued_requests()},
                          .gpu_problem = std::string(message.gpu_problem())};
  for (const v1::OpInfo& op : message.ops()) {
    description.ops.push_back({std::string(op.name()), std::string(op.summary()),
                               Decode(op.inputs()), Decode(op.outputs())});
    for (const v1::AttributeInfo& attr : op.attrs()) {
      description.ops.back().attrs.push_back({std::string(attr.name()),
                                              {attr.aliases().begin(), attr.aliases().end()},
                                              std::string(attr.description())});
    }
  }
  for (const v1::DeviceInfo& device : message.devices()) {
    description.devices.push_back({std::string(device.name()), std::string(device.description()),
                                   device.workers(), device.memory_limit_bytes(),
                                   device.memory_used_bytes()});
  }
  return description;
}

}  // namespace opwire::client
