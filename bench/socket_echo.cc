#include "bench/socket_echo.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <span>
#include <system_error>

namespace opwire::bench {
namespace {

int Checked(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "socket echo");
  return result;
}

bool Send(int socket, std::span<const char> bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent <= 0) return false;
    bytes = bytes.subspan(sent);
  }
  return true;
}

bool Receive(int socket, std::span<char> bytes) {
  while (!bytes.empty()) {
    const ssize_t received = recv(socket, bytes.data(), bytes.size(), 0);
    if (received <= 0) return false;
    bytes = bytes.subspan(received);
  }
  return true;
}

}  // namespace

SocketEcho::SocketEcho(size_t request_bytes, size_t reply_bytes)
    : request_(request_bytes, 1), reply_(reply_bytes) {
  Checked(sched_getaffinity(0, sizeof(allowed_), &allowed_));
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t length = sizeof(loopback);
  const int listener = Checked(socket(AF_INET, SOCK_STREAM, 0));
  Checked(bind(listener, address, length));
  Checked(listen(listener, 1));
  Checked(getsockname(listener, address, &length));
  socket_ = Checked(socket(AF_INET, SOCK_STREAM, 0));
  Checked(connect(socket_, address, length));
  const int accepted = Checked(accept(listener, nullptr, nullptr));
  close(listener);
  const int on = 1;
  for (const int end : {socket_, accepted})
    Checked(setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));

  peer_ = std::thread([=] {
    std::vector<char> buffer(std::max(request_bytes, reply_bytes));
    while (Receive(accepted, {buffer.data(), request_bytes}) &&
           Send(accepted, {buffer.data(), reply_bytes})) {
    }
    close(accepted);
  });
}

SocketEcho::~SocketEcho() {
  close(socket_);
  peer_.join();
}

void SocketEcho::RoundTrip() {
  Checked(Send(socket_, request_) && Receive(socket_, reply_) ? 0 : -1);
}

void SocketEcho::Pin(bool same_core) {
  cpu_set_t here{}, elsewhere = allowed_;
  const int core = Checked(sched_getcpu());
  CPU_SET(core, &here);
  CPU_CLR(core, &elsewhere);
  if (same_core || CPU_COUNT(&elsewhere) == 0) elsewhere = here;
  Checked(sched_setaffinity(0, sizeof(here), &here));
  pthread_setaffinity_np(peer_.native_handle(), sizeof(elsewhere), &elsewhere);
}

void SocketEcho::Unpin() { Checked(sched_setaffinity(0, sizeof(allowed_), &allowed_)); }

}  // namespace opwire::bench
