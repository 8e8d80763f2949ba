#include "server/rpc/inquiry.h"

#include <google/protobuf/descriptor.pb.h>

#include <functional>
#include <utility>

#include "grpc/reflection/v1/reflection.pb.h"
#include "server/rpc/codec.h"
#include "server/rpc/wire.h"

namespace opwire {
namespace {

namespace reflection = grpc::reflection::v1;

constexpr size_t kMaxQuestionBytes = 4096;

template <typename Question, typename Answer>
class Inquiry final : public Reactor {
 public:
  using Handler = std::function<void(const Question&, Answer&)>;

  static Reactor* Open(Services& services, grpc::CallbackServerContext& context, Handler handler) {
    const absl::Status status = services.Authenticate(context).status();
    return status.ok() ? new Inquiry(std::move(handler)) : Refusal(status);
  }

 private:
  explicit Inquiry(Handler handler) : handler_(std::move(handler)) { StartRead(&bytes_); }

  void OnReadDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::OK);
    Question question;
    const absl::Status status =
        bytes_.Length() <= kMaxQuestionBytes
            ? Parse(bytes_, question)
            : absl::InvalidArgumentError(absl::StrCat("the message has ", bytes_.Length(),
                                                      " bytes; the limit is ", kMaxQuestionBytes));
    if (!status.ok()) return Finish(ToGrpc(status));
    Answer answer;
    handler_(question, answer);
    bytes_ = Serialize(answer);
    StartWrite(&bytes_);
  }

  void OnWriteDone(bool ok) override {
    bytes_.Clear();
    ok ? StartRead(&bytes_) : Finish(grpc::Status::CANCELLED);
  }

  void OnDone() override { delete this; }

  const Handler handler_;
  grpc::ByteBuffer bytes_;
};

// None of the server's files imports another, or has extensions.
void Reflect(const reflection::ServerReflectionRequest& question,
             reflection::ServerReflectionResponse& answer) {
  answer.set_valid_host(question.host());
  *answer.mutable_original_request() = question;
  if (question.has_list_services()) {
    for (const char* name :
         {"grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection", "opwire.v1.Opwire"}) {
      answer.mutable_list_services_response()->add_service()->set_name(name);
    }
    return;
  }
  if (question.has_all_extension_numbers_of_type()) {
    return answer.mutable_all_extension_numbers_response()->set_base_type_name(
        question.all_extension_numbers_of_type());
  }
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  const auto* file = question.has_file_by_filename()
                         ? pool.FindFileByName(question.file_by_filename())
                         : pool.FindFileContainingSymbol(question.file_containing_symbol());
  if (file == nullptr) {
    answer.mutable_error_response()->set_error_code(grpc::NOT_FOUND);
    return answer.mutable_error_response()->set_error_message("no such file or symbol");
  }
  google::protobuf::FileDescriptorProto copy;
  file->CopyTo(&copy);
  answer.mutable_file_descriptor_response()->add_file_descriptor_proto(copy.SerializeAsString());
}

}  // namespace

Reactor* AnswerDescribe(Services& services, grpc::CallbackServerContext& context) {
  const auto describe = [&services](const v1::DescribeRequest&, v1::DescribeResponse& answer) {
    Describe(services.runtime(), answer);
    answer.mutable_limits()->set_max_message_bytes(services.options().max_message_bytes);
    answer.mutable_limits()->set_max_sessions(services.options().max_sessions);
  };
  return Inquiry<v1::DescribeRequest, v1::DescribeResponse>::Open(services, context, describe);
}

Reactor* AnswerReflection(Services& services, grpc::CallbackServerContext& context) {
  return Inquiry<reflection::ServerReflectionRequest, reflection::ServerReflectionResponse>::Open(
      services, context, Reflect);
}

}  // namespace opwire
