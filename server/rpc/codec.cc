#include "server/rpc/codec.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "kernels/core/element.h"
#include "kernels/core/text.h"
#include "kernels/ops/registry.h"

namespace opwire {
namespace {

static_assert(static_cast<int>(DType::kF64) + 1 == v1::F64 &&
              static_cast<int>(kLastDType) + 1 == v1::DType_MAX);

// No valid name is this long, so a truncated one is still rejected.
constexpr size_t kMaxDeviceName = 64;

template <typename Repeated>
auto ToVector(const Repeated& field) {
  return std::vector(field.begin(), field.end());
}

void CheckOperandCount(int count) {
  if (count > kMaxOperands) Refuse("there are ", count, " tensors; the limit is ", kMaxOperands);
}

AttrValue DecodeAttr(const std::string& name, const v1::Attribute& attr) {
  switch (attr.value_case()) {
    case v1::Attribute::kBoolValue:
      return attr.bool_value();
    case v1::Attribute::kIntValue:
      return attr.int_value();
    case v1::Attribute::kFloatValue:
      return attr.float_value();
    case v1::Attribute::kStringValue:
      return attr.string_value();
    case v1::Attribute::kInts:
      return ToVector(attr.ints().values());
    case v1::Attribute::kFloats:
      return ToVector(attr.floats().values());
    case v1::Attribute::kNestedInts: {
      std::vector<Ints> lists;
      for (const v1::IntList& list : attr.nested_ints().lists()) {
        lists.push_back(ToVector(list.values()));
      }
      return lists;
    }
    case v1::Attribute::kParameter:
      return AttrParameter{attr.parameter()};
    case v1::Attribute::VALUE_NOT_SET:
      break;
  }
  Refuse("attribute ", Quote(name), " has no value");
}

Attrs DecodeAttrs(const google::protobuf::Map<std::string, v1::Attribute>& attrs) {
  Attrs decoded;
  for (const auto& [name, attr] : attrs) decoded.push_back({name, DecodeAttr(name, attr)});
  return decoded;
}

std::shared_ptr<const Model> DecodeGraph(const v1::Graph& graph) {
  CheckGraphSize(graph.inputs_size(), graph.nodes_size(), graph.outputs_size());
  GraphSpec spec{.inputs = ToVector(graph.inputs()), .outputs = ToVector(graph.outputs())};
  for (const v1::Node& node : graph.nodes()) {
    NodeSpec& decoded = spec.nodes.emplace_back(node.name(), node.op(), ToVector(node.inputs()),
                                                ToVector(node.outputs()));
    decoded.is_vjp = node.vjp();
    decoded.attrs = Labelled(LabelOf(decoded), [&] { return DecodeAttrs(node.attrs()); });
  }
  return std::make_shared<Model>(Model::OfGraph(std::move(spec)));
}

absl::Cord PackValues(const v1::Tensor& tensor, const TensorDesc& desc) {
  if (!tensor.data().empty()) Refuse("a tensor has both data and values; give only one");
  CheckShape(desc.shape);
  if (tensor.values_size() != desc.elements()) {
    Refuse("a tensor has ", tensor.values_size(), " values, but its shape, ", ToString(desc.shape),
           ", needs ", desc.elements());
  }
  std::string bytes(desc.bytes(), '\0');
  for (int i = 0; i < tensor.values_size(); ++i) {
    const double value = tensor.values(i);
    CheckExactAsValue(desc.dtype, value);
    StoreElement(bytes.data(), desc.dtype, i, value);
    if (!IsFloat(desc.dtype) && LoadElement<double>(bytes.data(), desc.dtype, i) != value) {
      Refuse("the value ", value, " does not fit type ", NameOf(desc.dtype));
    }
  }
  return absl::Cord(std::move(bytes));
}

Payload DecodeTensor(const v1::Tensor& tensor, bool allow_values) {
  if (tensor.dtype() < v1::F64 || tensor.dtype() > v1::DType_MAX) {
    Refuse("a tensor's dtype is ", static_cast<int>(tensor.dtype()),
           "; expected one of F64, F32, F16, BF16, I8, I16, I32, I64, U8, BOOL");
  }
  TensorDesc desc{static_cast<DType>(tensor.dtype() - 1),
                  Shape(tensor.shape().begin(), tensor.shape().end())};
  // The session checks shapes, and names the input. This only bounds their memory until then.
  if (desc.rank() > 2 * kMaxRank) CheckShape(desc.shape);
  if (tensor.values().empty()) return {std::move(desc), tensor.data()};
  if (!allow_values) Refuse("a tensor has values, which are for Execute only; use data");
  return {desc, PackValues(tensor, desc)};
}

Operand DecodeOperand(const v1::Tensor& tensor) { return DecodeTensor(tensor, true); }

Operand DecodeOperand(const v1::Operand& operand) {
  if (operand.has_resident()) return Decode(operand.resident());
  return DecodeTensor(operand.tensor(), false);
}

// The fields that Run and ExecuteRequest share.
template <typename Message>
void DecodeRun(const Message& run, Request& request) {
  if (run.has_graph() || request.action != Request::Action::kRun) {
    request.record.op = "graph";
    if (!run.op().empty() || !run.attrs().empty()) {
      Refuse("a request for a graph has no op or attrs; its nodes have their own");
    }
    if (run.has_graph()) request.model = DecodeGraph(run.graph());
  } else {
    request.record.op = FindOp(run.op()).name;
    request.model = std::make_shared<Model>(
        Model::OfOp(request.record.op, DecodeAttrs(run.attrs()), run.inputs_size()));
  }
  for (const int count :
       {run.inputs_size(), run.output_grads_size(), run.grad_outputs_size(), run.wrt_size()}) {
    CheckOperandCount(count);
  }
  for (const auto& input : run.inputs()) request.inputs.push_back(DecodeOperand(input));
  for (const auto& grad : run.output_grads()) request.output_grads.push_back(DecodeOperand(grad));
  if (run.parameters_size() > kMaxOperands) {
    Refuse("there are ", run.parameters_size(), " parameters; the limit is ", kMaxOperands);
  }
  for (const v1::Attribute& parameter : run.parameters()) {
    const std::string name = absl::StrCat("parameters[", request.parameters.size(), "]");
    if (!IsValidAttrValue(request.parameters.emplace_back(DecodeAttr(name, parameter))) ||
        parameter.has_parameter()) {
      Refuse(name, " holds NaN, a list or text that is too long, or another parameter");
    }
  }
  request.grad_outputs = ToVector(run.grad_outputs());
  request.wrt = ToVector(run.wrt());
  request.device = run.device().substr(0, kMaxDeviceName);
  request.options.allow_tf32 = run.allow_tf32();
  request.validate_only = run.validate_only();
}

void DescribePorts(const std::vector<Port>& ports,
                   google::protobuf::RepeatedPtrField<v1::TensorInfo>& infos) {
  for (const Port& port : ports) {
    v1::TensorInfo& info = *infos.Add();
    info.set_name(port.name);
    info.set_optional(port.optional);
    info.set_differentiable(port.differentiable);
    info.set_repeated(port.repeated);
  }
}

}  // namespace

ResidentId Decode(const v1::ResidentId& id) { return {id.request(), id.index()}; }

void Decode(const v1::ExecuteRequest& message, Request& request) { DecodeRun(message, request); }

void Decode(const v1::Request& message, Request& request) {
  request.upload = message.upload();
  switch (message.action_case()) {
    case v1::Request::kRun: {
      const v1::Run& run = message.run();
      if (run.has_defined()) request.action = Request::Action::kRunDefined;
      if (run.has_saved()) request.action = Request::Action::kRunBackward;
      request.target = Decode(run.has_saved() ? run.saved() : run.defined());
      DecodeRun(run, request);
      request.save = run.save();
      request.keep = run.keep();
      CheckOperandCount((run.send_size() + 1) / 2);  // outputs and gradients
      request.send = ToVector(run.send());
      CheckOperandCount(run.donate_size());
      request.donate = ToVector(run.donate());
      break;
    }
    case v1::Request::kPut:
      request.record.op = "put";
      request.model = std::make_shared<Model>(Model::Identity(message.put().tensors_size()));
      for (const v1::Tensor& tensor : message.put().tensors()) {
        request.inputs.emplace_back(DecodeTensor(tensor, false));
      }
      request.device = message.put().device().substr(0, kMaxDeviceName);
      request.keep = true;
      break;
    case v1::Request::kFetch:
      request.record.op = "fetch";
      request.model = std::make_shared<Model>(Model::Identity(message.fetch().tensors_size()));
      for (const v1::ResidentId& id : message.fetch().tensors()) {
        request.inputs.emplace_back(Decode(id));
      }
      request.device = "cpu";
      break;
    case v1::Request::kDefine:
      request.record.op = "define";
      request.action = Request::Action::kDefine;
      request.model = DecodeGraph(message.define());
      break;
    case v1::Request::ACTION_NOT_SET:
      Refuse("the request has no action; expected run, put, fetch or define");
  }
  const double timeout = message.timeout_seconds();
  if (std::isnan(timeout) || timeout < 0) {
    Refuse("timeout_seconds is ", timeout, "; expected a positive number, or 0 for no deadline");
  }
  if (timeout > 0) request.deadline = After(Seconds(timeout));
}

size_t InlineBytes(const v1::Request& message) {
  size_t bytes = 0;
  for (const auto* operands : {&message.run().inputs(), &message.run().output_grads()}) {
    for (const v1::Operand& operand : *operands) bytes += operand.tensor().data().size();
  }
  for (const v1::Tensor& tensor : message.put().tensors()) bytes += tensor.data().size();
  return bytes;
}

void CheckExactAsValue(DType dtype, double value) {
  if (dtype == DType::kI64 && std::abs(value) >= 0x1p53) {
    Refuse("an i64 element is ", value,
           ", but 'values' holds integers exactly only below 2^53; use 'data'");
  }
}

void Encode(const TensorDesc& desc, v1::Tensor& tensor) {
  tensor.set_dtype(static_cast<v1::DType>(static_cast<int>(desc.dtype) + 1));
  tensor.mutable_shape()->Assign(desc.shape.begin(), desc.shape.end());
}

void Encode(const Timing& timing, v1::Timing& message) {
  message.set_receive_seconds(timing.receive.count());
  message.set_plan_seconds(timing.plan.count());
  message.set_queue_seconds(timing.queue.count());
  message.set_compute_seconds(timing.compute.count());
}

absl::Cord BytesOf(const BufferPtr& buffer, size_t offset, size_t size) {
  const auto* data = reinterpret_cast<const char*>(buffer->memory.get());
  return absl::MakeCordFromExternal({data + offset, size}, [buffer] {});
}

void Describe(Runtime& runtime, v1::DescribeResponse& response) {
  response.set_version(OPWIRE_VERSION);
  for (const OpDef& op : AllOps()) {
    v1::OpInfo& info = *response.add_ops();
    info.set_name(op.name);
    info.set_summary(op.summary);
    DescribePorts(op.inputs, *info.mutable_inputs());
    DescribePorts(op.outputs, *info.mutable_outputs());
    for (const AttrDef& attr : op.attrs) {
      v1::AttributeInfo& described = *info.add_attrs();
      described.set_name(attr.name);
      described.set_description(attr.description);
      for (const std::string_view alias : attr.aliases) described.add_aliases(alias);
    }
  }
  const std::vector<MemoryLedger::Pool> pools = runtime.ledger().pools();
  for (const auto& device : runtime.devices()) {
    v1::DeviceInfo& info = *response.add_devices();
    info.set_name(device->name());
    info.set_description(device->backend().info().description);
    info.set_workers(device->backend().info().workers);
    info.set_memory_limit_bytes(runtime.MemoryLimit(*device));
    info.set_memory_used_bytes(pools[device->index()].total());
  }
  response.set_gpu_problem(runtime.gpu_problem());
  v1::Limits& limits = *response.mutable_limits();
  limits.set_max_job_seconds(runtime.options().max_job_time.count());
  limits.set_max_rank(kMaxRank);
  limits.set_max_graph_nodes(kMaxGraphNodes);
  limits.set_max_queued_requests(runtime.options().max_queue);
}

}  // namespace opwire
