#include "tests/fuzz/player.h"

#include <google/protobuf/unknown_field_set.h>
#include <grpcpp/create_channel.h>
#include <sanitizer/common_interface_defs.h>

#include <cstdlib>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "kernels/core/error.h"
#include "kernels/core/tensor_desc.h"
#include "opwire/v1/opwire.grpc.pb.h"

namespace opwire::fuzz {
namespace {

constexpr size_t kMaxInlineBytes = 1 << 20;
constexpr size_t kChunkBytes = 40'000;

// 0 for a tensor that the server must refuse.
size_t BytesOf(const v1::Tensor& tensor) {
  const TensorDesc desc{static_cast<DType>(tensor.dtype() - 1),
                        Shape(tensor.shape().begin(), tensor.shape().end())};
  const bool valid = tensor.dtype() >= v1::F64 && tensor.dtype() <= v1::DType_MAX &&
                     Guarded([&] { CheckShape(desc.shape); }).ok();
  return valid ? desc.bytes() : 0;
}

void Fill(v1::Tensor& tensor, size_t limit) {
  std::string data(tensor.data());
  const size_t bytes = BytesOf(tensor);
  if (data.empty() || bytes > limit) return;
  while (data.size() < bytes) data += data;
  data.resize(bytes);
  tensor.set_data(std::move(data));
}

// In the order that chunks number them. Null for a resident one.
std::vector<v1::Tensor*> TensorsOf(v1::Request& request) {
  std::vector<v1::Tensor*> tensors;
  if (request.has_put()) {
    for (v1::Tensor& tensor : *request.mutable_put()->mutable_tensors()) tensors.push_back(&tensor);
  } else if (request.has_run()) {
    v1::Run& run = *request.mutable_run();
    for (auto* operands : {run.mutable_inputs(), run.mutable_output_grads()}) {
      for (v1::Operand& operand : *operands) {
        tensors.push_back(operand.has_tensor() ? operand.mutable_tensor() : nullptr);
      }
    }
  }
  return tensors;
}

void CheckStatus(int code, std::string_view message) {
  Require(code != grpc::INTERNAL && code != grpc::UNKNOWN && code != grpc::UNAVAILABLE,
          "the status blames the server", message);
  Require(code == grpc::OK || !message.empty(), "a failure has no message");
}

// Sends `garbage` as the bytes of one of `message`'s fields.
void AddGarbage(google::protobuf::Message& message, int field, const std::string& garbage) {
  if (garbage.empty()) return;
  message.GetReflection()->MutableUnknownFields(&message)->AddLengthDelimited(field, garbage);
}

class Conversation {
 public:
  explicit Conversation(v1::Opwire::Stub& stub) : stream_(stub.Session(&context_)) {}

  void Play(Script& script) {
    v1::SessionRequest batch;
    for (const v1::Command& command : script.session.commands()) {
      Prepare(*batch.add_commands() = command);
      if (script.mode != Mode::kBatched) stream_->Write(std::exchange(batch, {}));
      if (script.mode == Mode::kLockstep) AwaitReplies();
    }
    AddGarbage(batch, v1::SessionRequest::kCommandsFieldNumber, script.garbage);
    stream_->Write(batch);

    if (script.mode == Mode::kVanish) {
      Read();
      context_.TryCancel();
    } else {
      if (script.mode != Mode::kCloseEarly) AwaitReplies();
      stream_->WritesDone();
    }
    uploads_.clear();
    while (Read()) {
    }
    const grpc::Status status = stream_->Finish();
    if (script.mode == Mode::kVanish) return;
    CheckStatus(status.error_code(), status.error_message());
    Require(!status.ok() || (unanswered_.empty() && downloads_.empty()),
            "the stream ended with OK, but a reply or a chunk never came");
  }

 private:
  void Prepare(v1::Command& command) {
    if (!command.has_request()) return;
    v1::Request& request = *command.mutable_request();
    unanswered_.insert(request.id());
    if (request.upload()) uploads_.emplace(request.id(), request);
    for (v1::Tensor* tensor : TensorsOf(request)) {
      if (tensor != nullptr)
        request.upload() ? tensor->clear_data() : Fill(*tensor, kMaxInlineBytes);
    }
  }

  void AwaitReplies() {
    while (!unanswered_.empty() && Read()) {
    }
  }

  bool Read() {
    v1::SessionResponse response;
    if (!stream_->Read(&response)) return false;
    for (const v1::Event& event : response.events()) {
      if (event.has_proceed()) Upload(event.proceed());
      if (event.has_reply()) Check(event.reply());
      if (event.has_chunk()) Check(event.chunk());
    }
    return true;
  }

  void Upload(uint64_t id) {
    Require(unanswered_.contains(id), "a proceed came for a request that is not pending");
    auto request = uploads_.extract(id);
    if (!request) return;
    const std::vector<v1::Tensor*> tensors = TensorsOf(request.mapped());
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (tensors[index] == nullptr) continue;
      if (tensors[index]->data().empty()) tensors[index]->set_data("?");
      Fill(*tensors[index], SIZE_MAX);  // The server has found room for it.
      const absl::Cord& data = tensors[index]->data();
      for (size_t offset = 0; offset < data.size(); offset += kChunkBytes) {
        v1::SessionRequest message;
        v1::Chunk& chunk = *message.add_commands()->mutable_chunk();
        chunk.set_request(id);
        chunk.set_index(index);
        chunk.set_data(data.Subcord(offset, kChunkBytes));
        stream_->Write(message);
      }
    }
  }

  void Check(const v1::Reply& reply) {
    Require(unanswered_.erase(reply.request()) == 1, "a reply came twice, or for no request");
    CheckStatus(reply.code(), reply.message());
    uint32_t number = 0;
    for (const auto* results : {&reply.outputs(), &reply.grads()}) {
      for (const v1::Result& result : *results) {
        CheckSize(result.tensor());
        if (result.chunked()) downloads_[{reply.request(), number}] = BytesOf(result.tensor());
        ++number;
      }
    }
  }

  void Check(const v1::Chunk& chunk) {
    const auto missing = downloads_.find({chunk.request(), chunk.index()});
    Require(missing != downloads_.end() && chunk.data().size() <= missing->second,
            "a chunk came that no reply announced");
    if ((missing->second -= chunk.data().size()) == 0) downloads_.erase(missing);
  }

  static void CheckSize(const v1::Tensor& tensor) {
    Require(tensor.data().empty() || tensor.data().size() == BytesOf(tensor),
            "a result's data does not match its shape");
  }

  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::SessionRequest, v1::SessionResponse>> stream_;
  std::set<uint64_t> unanswered_;
  std::map<uint64_t, v1::Request> uploads_;
  std::map<std::pair<uint64_t, uint32_t>, size_t> downloads_;  // the bytes still to come
};

class GrpcPlayer final : public Player {
 public:
  explicit GrpcPlayer(const std::string& address) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    stub_ = v1::Opwire::NewStub(
        grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  }

  void Play(Script& script) override {
    if (script.mode != Mode::kExecute) return Conversation(*stub_).Play(script);
    v1::ExecuteRequest& request = script.execute;
    AddGarbage(request, v1::ExecuteRequest::kGraphFieldNumber, script.garbage);
    for (v1::Tensor& tensor : *request.mutable_inputs()) Fill(tensor, kMaxInlineBytes);
    if (!request.output_grads().empty()) CompleteGradients(request);
    Execute(request);
  }

 private:
  v1::ExecuteResponse Execute(const v1::ExecuteRequest& request) {
    grpc::ClientContext context;
    v1::ExecuteResponse response;
    const grpc::Status status = stub_->Execute(&context, request, &response);
    CheckStatus(status.error_code(), status.error_message());
    return response;
  }

  void CompleteGradients(v1::ExecuteRequest& request) {
    v1::ExecuteRequest question = request;
    question.clear_output_grads();
    question.clear_grad_outputs();
    question.clear_wrt();
    question.set_validate_only(true);
    const v1::ExecuteResponse answer = Execute(question);
    for (int i = 0; i < request.output_grads_size(); ++i) {
      v1::Tensor& grad = *request.mutable_output_grads(i);
      const uint32_t output = i < request.grad_outputs_size() ? request.grad_outputs(i) : i;
      if (grad.dtype() == v1::DTYPE_UNSPECIFIED && output < answer.outputs().size()) {
        grad.set_dtype(answer.outputs(static_cast<int>(output)).dtype());
        *grad.mutable_shape() = answer.outputs(static_cast<int>(output)).shape();
      }
      Fill(grad, kMaxInlineBytes);
    }
  }

  std::unique_ptr<v1::Opwire::Stub> stub_;
};

}  // namespace

std::unique_ptr<Player> Player::Connect(const std::string& address) {
  return std::make_unique<GrpcPlayer>(address);
}

void Require(bool holds, std::string_view finding, std::string_view detail) {
  if (holds) return;
  // Unlike stderr, which carries the server's log, the sanitizer's channel is never muted.
  __sanitizer_report_error_summary(absl::StrCat("FINDING: ", finding, ": ", detail).c_str());
  std::abort();
}

}  // namespace opwire::fuzz
