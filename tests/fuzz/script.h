// One input of the fuzzer: a byte that says how to send, then the message to send.
//
// Two things are left for the player to complete, so that a mutation of a shape or an attribute
// still runs: a tensor's data is repeated to fill its shape, and an Execute call's output gradient
// with no dtype takes its output's type and shape.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "opwire/v1/opwire.pb.h"

namespace opwire::fuzz {

// seeds.py knows these numbers.
enum class Mode : uint8_t {
  kExecute,
  kBatched,     // a session's commands go in one message
  kPipelined,   // in a message each
  kLockstep,    // each after the replies to those before it
  kCloseEarly,  // pipelined, and the client's half closes before any upload
  kVanish,      // pipelined, and the stream is cancelled at its first event
};
inline constexpr int kModeCount = 6;

struct Script {
  explicit Script(std::string_view bytes) {
    if (bytes.empty()) return;
    mode = static_cast<Mode>(static_cast<uint8_t>(bytes[0]) % kModeCount);
    if (message().ParseFromString(bytes.substr(1))) return;
    message().Clear();
    // It will be sent as a command's bytes, and may happen to be one.
    if (mode != Mode::kExecute && session.add_commands()->ParseFromString(bytes.substr(1))) return;
    message().Clear();
    garbage = bytes.substr(1);
  }

  google::protobuf::Message& message() {
    if (mode == Mode::kExecute) return execute;
    return session;
  }
  std::string Serialize() { return static_cast<char>(mode) + message().SerializeAsString(); }

  Mode mode = Mode::kExecute;
  v1::ExecuteRequest execute;
  v1::SessionRequest session;
  std::string garbage;  // what did not parse
};

}  // namespace opwire::fuzz
