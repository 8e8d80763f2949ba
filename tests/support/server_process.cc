#include "tests/support/server_process.h"

#include <fcntl.h>
#include <httplib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"

namespace opwire::test {
namespace {

std::string ServerPath() {
  if (const char* path = std::getenv("OPWIRE_SERVER")) return path;
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("opwire-server");
}

std::vector<std::string> EnvironmentWith(std::map<std::string, std::string> variables) {
  variables.emplace("OPWIRE_LISTEN", "127.0.0.1:0");
  variables.emplace("OPWIRE_METRICS_LISTEN", "127.0.0.1:0");
  for (char** entry = environ; *entry != nullptr; ++entry) {
    variables.insert(
        std::pair<std::string, std::string>(absl::StrSplit(*entry, absl::MaxSplits('=', 1))));
  }
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

std::vector<char*> PointersTo(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

}  // namespace

ServerProcess::ServerProcess(const ServerOptions& options) {
  std::vector<std::string> arguments = options.flags;
  arguments.insert(arguments.begin(), ServerPath());
  std::vector<std::string> environment = EnvironmentWith(options.environment);
  const std::vector<char*> argv = PointersTo(arguments);
  const std::vector<char*> envp = PointersTo(environment);

  std::array<int, 2> output{};
  if (pipe2(output.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot make a pipe");
  // Unlike fork, this does not run gRPC's handlers, which disturb the parent's connections.
  pid_ = vfork();  // NOLINT(bugprone-unsafe-functions,clang-analyzer-security.insecureAPI.vfork)
  if (pid_ == 0) {
    // NOLINTBEGIN(clang-analyzer-unix.Vfork): plain system calls.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output[1], STDOUT_FILENO);
    // NOLINTEND(clang-analyzer-unix.Vfork)
    execve(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  close(output[1]);
  std::string line;
  for (char next = 0; read(output[0], &next, 1) == 1 && next != '\n';) line += next;
  close(output[0]);

  for (const std::string_view word : absl::StrSplit(line, ' ')) {
    if (word.starts_with("grpc=")) address_ = word.substr(word.find('=') + 1);
    if (word.starts_with("metrics=")) metrics_address_ = word.substr(word.find('=') + 1);
  }
  if (address_.empty()) {
    const int status = Stop(line.empty() ? 0 : SIGKILL);
    throw std::runtime_error(absl::StrCat(arguments[0], " did not start: exit status ", status));
  }
}

std::string ServerProcess::Get(const std::string& path) const {
  httplib::Client client("http://" + metrics_address_);
  const httplib::Result response = client.Get(path);
  if (!response || response->status != 200) throw std::runtime_error("cannot get " + path);
  return response->body;
}

double ServerProcess::Metric(std::string_view name, const std::vector<std::string>& labels) const {
  double sum = 0;
  const std::string page = Get("/metrics");
  for (const std::string_view line : absl::StrSplit(page, '\n')) {
    const auto has = [&](const std::string& label) { return absl::StrContains(line, label); };
    if (line.substr(0, line.find_first_of("{ ")) == name && std::ranges::all_of(labels, has)) {
      sum += std::stod(std::string(line.substr(line.rfind(' '))));
    }
  }
  return sum;
}

int ServerProcess::Stop(int signal) {
  if (pid_ > 0) {
    kill(pid_, signal);
    int status = 0;
    waitpid(std::exchange(pid_, -1), &status, 0);
    exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exit_status_;
}

bool WaitUntil(const std::function<bool()>& condition, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  while (!condition()) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(5));
  }
  return true;
}

}  // namespace opwire::test
