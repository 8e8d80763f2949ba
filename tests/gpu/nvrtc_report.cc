// usage: opwire-nvrtc-report DIRECTORY ARCHITECTURE...
// Compiles each module in DIRECTORY with the real NVRTC for each architecture, such as 90, and
// prints a line for each: file, architecture, registers, spilled bytes, 16-byte loads, seconds.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <print>
#include <regex>
#include <sstream>
#include <thread>
#include <vector>

#include "kernels/gpu/nvrtc_compiler.h"

namespace opwire::gpu {
namespace {

int SumMatches(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  int sum = 0;
  for (std::sregex_iterator match(text.begin(), text.end(), expression), end; match != end;
       ++match) {
    sum += match->size() > 1 ? std::stoi((*match)[1]) : 1;
  }
  return sum;
}

void Report(const NvrtcCompiler& compiler, int architecture, const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  const auto start = std::chrono::steady_clock::now();
  const auto [binary, ptx, log] =
      compiler.Compile({.kernel_name = path.filename(), .text = text.str()});
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  // A local array that is indexed by a variable counts too, since it leaves the registers.
  const int spilled_bytes = SumMatches(log, R"((\d+) bytes spill stores)") +
                            SumMatches(ptx, R"(__local_depot\d+\[(\d+)\])");
  std::println("{} {} {} {} {} {:.2f}", path.filename().string(), architecture,
               SumMatches(log, R"(Used (\d+) registers)"), spilled_bytes,
               SumMatches(ptx, R"(ld\.global[.a-z]*\.(?:v4\..32|v2\..64))"), seconds.count());
}

}  // namespace
}  // namespace opwire::gpu

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: opwire-nvrtc-report DIRECTORY ARCHITECTURE...");
  const std::vector<std::filesystem::path> paths(std::filesystem::directory_iterator(argv[1]), {});
  std::atomic<bool> has_failed = paths.empty();
  for (int i = 2; i < argc; ++i) {
    const int architecture = std::stoi(argv[i]);
    const opwire::gpu::NvrtcCompiler compiler(architecture);
    std::atomic<size_t> next = 0;
    std::vector<std::jthread> threads(std::thread::hardware_concurrency());
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (size_t index = next++; index < paths.size(); index = next++) {
          const absl::Status status =
              opwire::Guarded([&] { opwire::gpu::Report(compiler, architecture, paths[index]); });
          if (status.ok()) continue;
          std::println(stderr, "{}", status.message());
          has_failed = true;
        }
      });
    }
  }
  return has_failed ? 1 : 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
