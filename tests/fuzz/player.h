// Sends scripts to a server, and checks what the protocol promises about any answer.
#pragma once

#include <memory>
#include <string>

#include "tests/fuzz/script.h"

namespace opwire::fuzz {

// Not thread-safe.
class Player {
 public:
  static std::unique_ptr<Player> Connect(const std::string& address);
  virtual ~Player() = default;

  virtual void Play(Script& script) = 0;
};

// Reports a finding unless `holds`.
void Require(bool holds, std::string_view finding, std::string_view detail = "");

}  // namespace opwire::fuzz
