#include <iostream>
#include <vector>

#include "opwire/client.h"

// Nothing listens at this path, so a call that gets as far as the connection is a success.
int main() {
  opwire::client::Client client("unix:absent.socket");
  const auto result = client.Run("relu", {{{2}, std::vector<float>{-1, 2}}});
  std::cout << result.status() << '\n';
  return absl::IsUnavailable(result.status()) ? 0 : 1;
}
