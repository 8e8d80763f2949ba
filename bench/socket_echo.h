// The limit of any remote call: bytes sent to another thread over loopback TCP, and bytes sent
// back.
#pragma once

#include <sched.h>

#include <cstddef>
#include <thread>
#include <vector>

namespace opwire::bench {

// Like a server, the other thread takes the whole request before it answers. Throws on failure.
class SocketEcho {
 public:
  SocketEcho(size_t request_bytes, size_t reply_bytes);
  ~SocketEcho();

  void RoundTrip();

  // A small echo is several times quicker when its ends happen to share a core, since no core has
  // to wake. These put the calling thread and the other on one core or, if there are two, on two.
  void Pin(bool same_core);
  void Unpin();

 private:
  std::vector<char> request_, reply_;
  int socket_ = -1;
  std::thread peer_;
  cpu_set_t allowed_{};
};

}  // namespace opwire::bench
