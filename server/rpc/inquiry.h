// Describe and reflection. gRPC's own handlers would parse a message of any size, from anybody.
#pragma once

#include "server/rpc/calls.h"

namespace opwire {

// Each reads nothing from a caller that it does not accept, and deletes itself.
Reactor* AnswerDescribe(Services& services, grpc::CallbackServerContext& context);
Reactor* AnswerReflection(Services& services, grpc::CallbackServerContext& context);

}  // namespace opwire
