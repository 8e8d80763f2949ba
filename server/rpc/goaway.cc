#include "server/rpc/goaway.h"

#include <grpcpp/support/byte_buffer.h>

// gRPC exports these methods but does not install their header. A grpc_server is this class, and
// the build pins gRPC's version.
namespace grpc_core {
class Server {
 public:
  void StopListening();
  void SendGoaways();
};
}  // namespace grpc_core

namespace opwire {

void SendGoaways(grpc::Server& server) {
  const auto send = [](void* c_server) {
    static_cast<grpc_core::Server*>(c_server)->StopListening();
    static_cast<grpc_core::Server*>(c_server)->SendGoaways();
  };
  // They need gRPC's execution context on this thread. Destroying a ByteBuffer sets one up, and
  // calls its slice's deleter within it.
  static char byte = 0;
  grpc::ByteBuffer buffer;
  {
    const grpc::Slice slice(&byte, 1, send, server.c_server());
    grpc::ByteBuffer(&slice, 1).Swap(&buffer);
  }
  buffer.Clear();
}

}  // namespace opwire
