// The first step of a drain, which gRPC's public API lacks.
#pragma once

#include <grpcpp/server.h>

namespace opwire {

// Closes the listening socket, and tells each connection to start no new calls. Unlike
// grpc::Server::Shutdown, it still serves the calls that are already on their way.
void SendGoaways(grpc::Server& server);

}  // namespace opwire
