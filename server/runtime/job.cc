#include "server/runtime/job.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "kernels/core/text.h"

namespace opwire {
namespace {

using Action = Request::Action;
using SlotSet = absl::flat_hash_set<std::pair<const Resident*, size_t>>;

ResidentPtr Find(const Residents& residents, const ResidentId& id, Resident::Kind kind) {
  constexpr const char* kKinds[] = {"tensor", "graph", "saved forward pass"};
  const char* wanted = kKinds[static_cast<int>(kind)];
  const auto found = residents.find(id);
  if (found == residents.end()) {
    Fail(absl::StatusCode::kNotFound, "this session has no resident ", wanted, " ", id.first, ":",
         id.second, "; it was freed, its request failed, or it belongs to another session");
  }
  if (found->second->kind != kind) {
    Refuse("resident id ", id.first, ":", id.second, " is a ",
           kKinds[static_cast<int>(found->second->kind)], "; expected a ", wanted);
  }
  if (found->second->is_donated) {
    Fail(absl::StatusCode::kNotFound, "resident tensor ", id.first, ":", id.second,
         " is donated to an earlier request");
  }
  return found->second;
}

Job::Input ResolveOperand(Operand& operand, const Request& request, const Residents& residents) {
  if (const auto* id = std::get_if<ResidentId>(&operand)) {
    ResidentPtr resident = Find(residents, *id, Resident::Kind::kTensor);
    return {.desc = resident->slots[0].desc, .resident = std::move(resident)};
  }
  auto& [desc, bytes] = std::get<Payload>(operand);
  CheckShape(desc.shape);
  if (request.upload && !bytes.empty()) Refuse("has data, but the request is an upload");
  if (!request.upload && bytes.size() != desc.bytes() &&
      !(request.validate_only && bytes.empty())) {
    Refuse("has ", bytes.size(), " bytes of data, but its type and shape, ", ToString(desc),
           ", need ", desc.bytes());
  }
  return {.desc = std::move(desc), .bytes = std::move(bytes)};
}

// Whether building its plan takes under a millisecond.
bool IsQuickToPlan(const Model& model) {
  return model.nodes().size() <= 16 && model.input_count() + model.parameter_count() <= 256 &&
         model.Footprint() <= 16 << 10;
}

const TensorDesc& OutputDesc(const Program& program, size_t index) {
  return program.graph.values[program.graph.outputs[index]];
}

void CheckReplySize(const Program& program, const Request::ReplyLimit& limit) {
  uint64_t bytes = 0;
  for (size_t i = 0; i < program.graph.outputs.size(); ++i) {
    const TensorDesc& desc = OutputDesc(program, i);
    bytes += limit.as_doubles ? desc.elements() * sizeof(double) : desc.bytes();
  }
  if (bytes <= limit.bytes) return;
  Fail(absl::StatusCode::kResourceExhausted, "the results take ", FormatBytes(bytes),
       " and can never fit one message, whose limit (--max-message-size) is ",
       FormatBytes(limit.bytes), "; use Session for larger tensors");
}

}  // namespace

uint64_t BookkeepingBytes(const Resident& resident) {
  constexpr uint64_t kBytesPerSlot = 512;
  return (resident.slots.size() + 1) * kBytesPerSlot +
         (resident.model ? resident.model->Footprint() : 0) +
         (resident.backward ? resident.backward->footprint() : 0);
}

void Job::Resolve(const Residents& residents) {
  if (request.action == Action::kRunDefined) {
    target = Find(residents, request.target, Resident::Kind::kGraph);
  } else if (request.action == Action::kRunBackward) {
    target = Find(residents, request.target, Resident::Kind::kSaved);
    if (!request.inputs.empty() || !request.wrt.empty() || !request.grad_outputs.empty() ||
        !request.parameters.empty() || request.save) {
      Refuse("a backward call takes only output_grads; its forward call fixed the rest");
    }
    for (const Slot& slot : target->slots) inputs.push_back({slot.desc, target, first_operand++});
  }

  inputs.reserve(inputs.size() + request.inputs.size() + request.output_grads.size());
  for (auto* operands : {&request.inputs, &request.output_grads}) {
    for (size_t i = 0; i < operands->size(); ++i) {
      try {
        inputs.push_back(ResolveOperand((*operands)[i], request, residents));
      } catch (const Error& error) {
        const Model* model = target ? target->model.get() : request.model.get();
        const OpDef* op = model != nullptr ? model->lone_op() : nullptr;
        const bool named = operands == &request.inputs && i < model->input_count();
        Fail(error.code(), op != nullptr ? absl::StrCat(op->name, ": ") : "",
             named
                 ? model->DescribeInput(i)
                 : absl::StrCat(operands == &request.inputs ? "inputs[" : "output_grads[", i, "]"),
             ": ", error.what());
      }
    }
  }
  for (Input& input : inputs) {
    if (input.resident) input.original = input.resident->slots[input.slot].buffer;
  }
  for (const uint32_t index : std::exchange(request.donate, {})) {
    const auto* id =
        index < request.inputs.size() ? std::get_if<ResidentId>(&request.inputs[index]) : nullptr;
    if (id == nullptr) Refuse("donate names input ", index, ", which is not a resident tensor");
    if (!request.validate_only) donations.emplace_back(index, *id);
  }
  first_output_grad = first_operand + std::exchange(request.inputs, {}).size();
  request.output_grads = std::vector<Operand>();
  if (request.action == Action::kRunDefined) request.model = target->model;
  if (request.model && request.action != Action::kDefine) {
    for (const double scalar : request.model->ExtractScalars(request.parameters)) {
      inputs.push_back({.desc = {DType::kF64, {}},
                        .bytes = absl::Cord(std::string_view(reinterpret_cast<const char*>(&scalar),
                                                             sizeof scalar)),
                        .received = sizeof scalar,
                        .is_scalar = true});
    }
  }
  if (request.action == Action::kDefine) {
    // It waits for its memory like any request, and computes nothing.
    state = std::make_shared<Resident>(Resident{.kind = Resident::Kind::kGraph, .request = id()});
    state->model = std::exchange(request.model, std::make_shared<Model>(Model::Identity(0)));
  }
}

Signature Job::MakeSignature(const Device& assumed_device) const {
  Signature signature{.grad_outputs = request.grad_outputs,
                      .wrt = request.wrt,
                      .parameters = request.parameters,
                      .save = request.save,
                      .recomputes = request.save && assumed_device.backend().info().recomputes};
  for (size_t i = first_operand; i < inputs.size() && !inputs[i].is_scalar; ++i) {
    (i < first_output_grad ? signature.inputs : signature.output_grads).push_back(inputs[i].desc);
  }
  return signature;
}

void Job::CheckBackwardCall() const {
  const Graph& graph = plan->program().graph;
  if (inputs.size() != graph.inputs.size()) {
    Refuse("got ", inputs.size() - first_operand, " output_grads; the forward call expects ",
           graph.inputs.size() - first_operand);
  }
  for (size_t i = first_operand; i < inputs.size(); ++i) {
    CheckOutputGrad(i - first_operand, inputs[i].desc, graph.values[graph.inputs[i]]);
  }
}

void Job::ListOutputs() {
  const Program& program = plan->program();
  const size_t count = program.output_count + program.has_gradient.size();
  outputs.clear();
  std::vector<bool> kept(count, request.keep && !request.validate_only);
  for (const uint32_t number : request.send) {
    if (number >= count)
      Refuse("send names result ", number, ", but there are ", count, " results");
    kept[number] = false;
  }
  for (uint32_t number = 0; number < count; ++number) {
    if (number >= program.output_count && !program.has_gradient[number - program.output_count]) {
      continue;
    }
    Output output{number};
    if (kept[number]) {
      output.resident = std::make_shared<Resident>(Resident{.request = id()});
      output.resident->slots.push_back({OutputDesc(program, outputs.size())});
    }
    outputs.push_back(std::move(output));
  }

  if (!plan->backward() || request.validate_only) return;
  state = std::make_shared<Resident>(
      Resident{.kind = Resident::Kind::kSaved, .request = id(), .backward = plan->backward()});
  for (size_t slot = 0; slot < program.saved_count; ++slot) {
    state->slots.push_back({OutputDesc(program, outputs.size())});
    outputs.push_back({.resident = state, .slot = slot});
  }
}

Workload Job::MeasureWorkload(Runtime& runtime) const {
  Workload workload{plan->cost(), plan->program().graph.nodes.size()};
  for (size_t i = 0; i < outputs.size(); ++i) {
    (outputs[i].resident ? workload.kept_bytes : workload.sent_bytes) +=
        static_cast<double>(OutputDesc(plan->program(), i).bytes());
  }
  const size_t device_count = runtime.devices().size();
  if (device_count == 1) return workload;

  workload.transfer_bytes.assign(device_count, std::vector<double>(device_count));
  SlotSet seen;
  for (const Input& input : inputs) {
    if (input.resident && !seen.emplace(input.resident.get(), input.slot).second) continue;
    const auto bytes = static_cast<double>(input.desc.bytes());
    workload.input_bytes += bytes;
    const std::shared_ptr<const Buffer> original = input.original.lock();
    for (int device = 0; device < device_count; ++device) {
      if (device == input.home() || (original && runtime.copies().Find(*original, device, "")))
        continue;
      workload.transfer_bytes[device][input.home()] += bytes;
    }
  }
  return workload;
}

std::optional<Signature> Job::FindPlan(Runtime& runtime) {
  bool is_cache_hit = built_plans.empty();
  const auto find_plan = [&](const Device& assumed_device) {
    const Signature signature = MakeSignature(assumed_device);
    const auto built = std::ranges::find_if(
        built_plans, [&](const auto& entry) { return entry.first == signature; });
    plan =
        built != built_plans.end() ? built->second : runtime.plans().Find(request.model, signature);
    if (!plan && IsQuickToPlan(*request.model)) {
      plan = runtime.plans().Build(request.model, signature);
      is_cache_hit = false;
    }
    return plan != nullptr;
  };
  // Placement needs a plan, and what a plan saves depends on its device. So one is assumed first.
  const Devices& devices = runtime.devices();
  const Device& assumed =
      absl::StartsWithIgnoreCase(request.device, "gpu") ? *devices.back() : *devices[kHost];
  if (request.action == Action::kRunBackward) {
    plan = target->backward;
    CheckBackwardCall();
  } else if (!find_plan(assumed)) {
    return MakeSignature(assumed);
  }
  ListOutputs();
  if (!request.validate_only) CheckReplySize(plan->program(), request.reply_limit);
  const Workload workload = MeasureWorkload(runtime);
  device = &Place(devices, request.device, workload, runtime.gpu_problem());
  if (request.save && device->backend().info().recomputes != assumed.backend().info().recomputes) {
    if (!find_plan(*device)) return MakeSignature(*device);
    ListOutputs();
  }
  if (request.model && !plan->program().graph.nodes.empty()) {
    runtime.counters().plans.Count(is_cache_hit);
  }

  estimated_time = Seconds(EstimateSeconds(devices, *device, workload));
  if (const Seconds limit = runtime.options().max_job_time;
      estimated_time > limit && !request.validate_only) {
    Fail(absl::StatusCode::kResourceExhausted, "the request would take about ",
         estimated_time.count(), " s on ", device->name(),
         " and can never run; the limit on one request's work is ", limit.count(), " s");
  }
  for (const Output& output : outputs) {
    if (output.resident) output.resident->slots[output.slot].device = device->index();
  }
  request.record.device = device->name();
  request.model.reset();
  for (auto* list : {&request.send, &request.wrt, &request.grad_outputs}) std::exchange(*list, {});
  request.parameters = std::vector<AttrValue>();
  built_plans.clear();
  return std::nullopt;
}

uint64_t Job::EstimatePlanBytes(bool is_plan_shared) const {
  constexpr uint64_t kBytesPerTensor = 256;
  constexpr uint64_t kBytesPerModelNode = 16 << 10;
  const uint64_t bytes = kBytesPerTensor * (inputs.size() + outputs.size()) +
                         (state && state->model ? state->model->Footprint() : 0);
  if (plan) return bytes + (is_plan_shared ? 0 : plan->footprint());
  return bytes + kBytesPerModelNode * request.model->nodes().size() + request.model->Footprint();
}

std::vector<std::pair<ResidentId, ResidentPtr>> Job::ListNewResidents() const {
  std::vector<std::pair<ResidentId, ResidentPtr>> residents;
  for (const Output& output : outputs) {
    if (output.resident && output.resident != state) {
      residents.emplace_back(ResidentId{id(), output.number}, output.resident);
    }
  }
  if (state) {
    const Program& program = plan->program();
    residents.emplace_back(ResidentId{id(), program.output_count + program.has_gradient.size()},
                           state);
  }
  return residents;
}

void Job::MarkDonated(bool is_donated) const {
  for (const auto& [index, id] : donations) inputs[index].resident->is_donated = is_donated;
}

void Job::MatchDonors(const Residents& residents) {
  if (donations.empty()) return;
  std::vector<bool> is_exclusive(inputs.size());
  for (const auto& [index, id] : donations) {
    const ResidentPtr& resident = inputs[index].resident;
    // The buffer's two owners are its slot and the slot's Residency.
    is_exclusive[index] = resident.use_count() == (residents.contains(id) ? 2 : 1) &&
                          resident->slots[0].buffer.use_count() == 2 &&
                          resident->slots[0].device == device->index();
  }
  donors = executable->MatchDonors(is_exclusive);
  if (std::ranges::none_of(donors, [](int donor) { return donor >= 0; })) donors.clear();
}

std::vector<bool> Job::FindForwardedInputs() const {
  std::vector<bool> is_forwarded(inputs.size());
  for (const auto& [source, output] : std::views::zip(executable->output_sources(), outputs)) {
    if (source.is_input && (output.resident || device->index() == kHost))
      is_forwarded[source.index] = true;
  }
  return is_forwarded;
}

void Job::HoldCachedCopies(const CopyCache* copies) {
  for (auto&& [input, is_forwarded] : std::views::zip(inputs, FindForwardedInputs())) {
    if (!input.resident || input.home() == device->index() || is_forwarded) continue;
    const BufferPtr& original = input.resident->slots[input.slot].buffer;
    input.buffer =
        copies != nullptr && original ? copies->Find(*original, device->index(), "") : nullptr;
  }
}

Need Job::TotalNeed(size_t device_count) const {
  Need need(device_count);
  const int here = device->index();
  SlotSet seen;
  for (const auto& [input, is_forwarded] : std::views::zip(inputs, FindForwardedInputs())) {
    const bool needs_transfer = input.home() != here;
    if (input.resident &&
        (!needs_transfer || input.buffer ||
         (!is_forwarded && !seen.emplace(input.resident.get(), input.slot).second))) {
      continue;
    }
    const size_t bytes = HostPool::Footprint(input.desc.bytes());
    // Inline bytes land on the host, and so does whatever leaves a GPU.
    if (input.resident ? input.home() != kHost : !IsStreamed(input)) need[kHost] += bytes;
    if (needs_transfer && here != kHost) need[here] += bytes;
  }
  for (const auto [index, bytes] : std::views::enumerate(executable->result_bytes())) {
    if (!HasDonor(index)) need[here] += HostPool::Footprint(bytes);
  }
  need[here] += HostPool::Footprint(executable->workspace_bytes());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].resident && outputs[i].resident != state) {
      need[kHost] += BookkeepingBytes(*outputs[i].resident);
    } else if (!outputs[i].resident && here != kHost) {
      need[kHost] += HostPool::Footprint(OutputDesc(plan->program(), i).bytes());
    }
  }
  if (state) need[kHost] += BookkeepingBytes(*state);
  return need;
}

Need Job::ResidentNeed(size_t device_count) const {
  Need need(device_count);
  std::vector<bool> counted(inputs.size() + executable->result_bytes().size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].resident) continue;
    if (outputs[i].resident != state) need[kHost] += BookkeepingBytes(*outputs[i].resident);
    const auto [is_input, index] = executable->output_sources()[i];
    const size_t allocation = is_input ? index : inputs.size() + index;
    const bool already_resident =
        is_input ? inputs[index].resident && inputs[index].home() == device->index()
                 : HasDonor(index);
    if (already_resident || counted[allocation]) continue;
    counted[allocation] = true;
    need[device->index()] += HostPool::Footprint(OutputDesc(plan->program(), i).bytes());
  }
  if (state) need[kHost] += BookkeepingBytes(*state);
  return need;
}

Response Job::MakeResponseMetadata() const {
  const Program& program = plan->program();
  Response response{
      .results = std::vector<Result>(program.output_count + program.has_gradient.size()),
      .output_count = program.output_count,
      .has_state = state != nullptr,
      .executable = executable,
      .plan_leases = {plan_lease, shared_plan_lease}};
  for (size_t i = 0; i < program.graph.outputs.size() - program.saved_count; ++i) {
    response.results[outputs[i].number] = {OutputDesc(program, i), outputs[i].resident != nullptr};
  }
  return response;
}

}  // namespace opwire
