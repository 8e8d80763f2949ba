// Runs tests/data/client_scenarios.txt, which explains its steps, with the C++ client.
#include <gtest/gtest.h>
#include <openssl/crypto.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "opwire/client.h"
#include "tests/support/server_process.h"

namespace opwire::test {
namespace {

using client::Result;
using client::Tensor;
using Words = std::vector<std::string>;
using Pending = std::vector<std::pair<client::Future, Tensor>>;

constexpr int64_t kSmall = 8, kLarge = 1 << 19;

struct Scenario {
  std::string name;
  Words lines;

  friend std::ostream& operator<<(std::ostream& out, const Scenario& each) {
    return out << each.name;
  }
};

std::vector<Scenario> LoadScenarios() {
  std::vector<Scenario> scenarios;
  std::ifstream file(OPWIRE_SCENARIOS);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with('[')) {
      std::ranges::replace_if(line, [](char c) { return !absl::ascii_isalnum(c); }, '_');
      scenarios.push_back({line.substr(1, line.size() - 2)});
    } else if (!line.empty() && !line.starts_with('#')) {
      scenarios.back().lines.push_back(line);
    }
  }
  return scenarios;
}

// Different at each call.
Tensor Ramp(int64_t count = kSmall) {
  static std::atomic<int> seeds = 0;
  std::vector<float> values(count);
  std::ranges::generate(values, [next = static_cast<float>(++seeds)]() mutable { return --next; });
  return {{count}, std::move(values)};
}

absl::Status Require(bool holds) {
  return holds ? absl::OkStatus() : absl::DataLossError("the step's condition does not hold");
}

absl::Status Check(const absl::StatusOr<Result>& result, const Tensor& x) {
  ABSL_RETURN_IF_ERROR(result.status());
  return Require(std::ranges::equal(result->outputs.at(0).values<float>(), x.values<float>(),
                                    [](float y, float each) { return y == std::max(each, 0.0F); }));
}

absl::Status Collect(const Pending& pending) {
  for (const auto& [future, x] : pending) ABSL_RETURN_IF_ERROR(Check(future.Get(), x));
  return absl::OkStatus();
}

class Scenarios : public testing::TestWithParam<Scenario> {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    names_["{dir}"] = folder_;
  }

  void TearDown() override {
    workers_.clear();
    for (const std::string& name : variables_) unsetenv(name.c_str());
    std::filesystem::remove_all(folder_);
  }

  std::string Expand(const std::string& text) const { return absl::StrReplaceAll(text, names_); }

  absl::Status Step(const std::string& verb, const Words& words) {
    const std::string first = words.empty() ? "" : words[0];
    for (const auto kind : {&Scenarios::Arrange, &Scenarios::Call, &Scenarios::Observe}) {
      if (auto status = (this->*kind)(verb, first, words)) return *status;
    }
    return absl::UnimplementedError(verb);
  }

 private:
  // Each gives nothing for a verb that is not its own.
  using Outcome = std::optional<absl::Status>;

  Outcome Arrange(const std::string& verb, const std::string& first, const Words& words) {
    if (verb == "start") {
      Start(first, {words.begin() + 1, words.end()});
    } else if (verb == "kill") {
      servers_.at(first)->Stop(SIGKILL);
    } else if (verb == "drain") {
      kill(servers_.at(first)->pid(), SIGTERM);
    } else if (verb == "freeze") {
      kill(servers_.at(first)->pid(), SIGSTOP);
      waitpid(servers_.at(first)->pid(), nullptr, WUNTRACED);
    } else if (verb == "exited") {
      return Require(servers_.at(first)->Stop(/*signal=*/0) == 0);
    } else if (verb == "records") {
      const std::lock_guard lock(records_mutex_);
      records_.emplace();
      for (const std::string& name : words) records_->push_back(servers_.at(name)->address());
    } else if (verb == "client") {
      Connect(first, {words.begin() + 1, words.end()});
    } else if (verb == "write") {
      std::ofstream(first) << absl::StrJoin(words.begin() + 1, words.end(), " ");
    } else if (verb == "copy") {
      std::filesystem::copy(first, words.at(1), std::filesystem::copy_options::overwrite_existing);
    } else if (verb == "setenv") {
      setenv(variables_.emplace_back(first).c_str(), words.at(1).c_str(), 1);
    } else if (verb == "authority") {
      return MakeCertificate(first, "");
    } else if (verb == "issue") {
      return MakeCertificate(absl::StrCat(first, "-", words.at(1)),
                             absl::StrCat("-CA ", first, ".crt -CAkey ", first,
                                          ".key -addext basicConstraints=CA:FALSE",
                                          " -addext subjectAltName=DNS:", words.at(2)));
    } else {
      return std::nullopt;
    }
    return absl::OkStatus();
  }

  Outcome Call(const std::string& verb, const std::string& first, const Words& /*words*/) {
    const Tensor x = Ramp();
    if (verb == "run") return RunOne(first.empty() ? 60 : std::stod(first));
    if (verb == "collect") return Collect(pending_);
    if (verb == "graph") return Check(client_->Run(graph_, {x}), x);
    if (verb == "describe") return client_->Describe().status();
    if (verb == "oversized") {
      return client_->Run("relu", {x}, {{"name", std::string(12 << 20, 'x')}}).status();
    }
    if (verb == "use") {
      return Check(client_->Run("relu", {tensors_.at(first).first}), tensors_.at(first).second);
    }
    if (verb == "submit") {
      pending_ = Submit();
    } else if (verb == "load") {
      for (int i = 0; i < 3; ++i) workers_.emplace_back([this](const auto& stop) { Work(stop); });
    } else if (verb == "unload") {
      workers_.clear();
    } else if (verb == "put") {
      tensors_[first] = {client_->Put(x).value(), x};
    } else if (verb == "keep") {
      tensors_[first] = {client_->Run("relu", {x}, {}, {.keep = true}).value().outputs.at(0), x};
    } else if (verb == "define") {
      graph_.Output(graph_.Add("relu", {graph_.Input("x")}));
      graph_ = client_->Define(graph_).value();
    } else {
      return std::nullopt;
    }
    return absl::OkStatus();
  }

  Outcome Observe(const std::string& verb, const std::string& first, const Words& words) {
    if (verb == "identified") {
      const Words id = absl::StrSplit(client_->Run("relu", {Ramp()}).value().request_id, '-');
      const std::string next = client::RequestIdOf(client_->Run("no_such_op", {Ramp()}).status());
      return Require(!id[0].empty() && next == absl::StrCat(id[0], "-", std::stoi(id.at(1)) + 1));
    }
    if (verb == "serving") {
      std::map<std::string, double> goals;
      for (const std::string& name : words) goals[name] = Answered(name) + 10;
      const auto reached = [&](const std::string& name) { return Answered(name) >= goals[name]; };
      return RunUntil([&] { return std::ranges::all_of(words, reached); });
    }
    if (verb == "unused") {
      double count = -1;
      return RunUntil([&] {
        const double before = std::exchange(count, Answered(first));
        return count == before;
      });
    }
    if (verb == "sessions") {
      return RunUntil(
          [&] { return servers_.at(first)->Metric("opwire_sessions") == std::stod(words.at(1)); });
    }
    if (verb != "home") return std::nullopt;
    const auto holds = [](const auto& entry) {
      return entry.second->Metric("opwire_memory_bytes", {"use=\"resident\""}) > 0;
    };
    ABSL_RETURN_IF_ERROR(Require(WaitUntil([&] { return std::ranges::any_of(servers_, holds); })));
    ABSL_RETURN_IF_ERROR(Require(std::ranges::count_if(servers_, holds) == 1));
    servers_.emplace("home", std::ranges::find_if(servers_, holds)->second);
    return absl::OkStatus();
  }

  void Start(const std::string& name, Words flags) {
    std::string& address = names_[absl::StrCat("{", name, "}")];
    if (!address.empty()) flags.insert(flags.end(), {"--listen", address});
    flags.insert(flags.end(), {"--no-gpu", "--threads", "1"});
    servers_[name] = std::make_shared<ServerProcess>(ServerOptions{flags});
    address = servers_[name]->address();
    names_[absl::StrCat("{", name, ".port}")] = address.substr(address.find(':') + 1);
  }

  void Connect(const std::string& address, const Words& pairs) {
    std::map<std::string, std::string> given = {{"connect_timeout", "10"},
                                                {"resolve_interval", "10"}};
    for (const std::string& pair : pairs) {
      given[pair.substr(0, pair.find('='))] = pair.substr(pair.find('=') + 1);
    }
    client::ClientOptions options = {
        .connect_timeout = absl::Seconds(std::stod(given["connect_timeout"])),
        .resolve_interval = absl::Seconds(std::stod(given["resolve_interval"])),
        .token = given["token"],
        .token_file = given["token_file"],
        .tls = given.contains("tls"),
        .tls_ca = given["tls_ca"],
        .tls_cert = given["tls_cert"],
        .tls_key = given["tls_key"],
        .tls_server_name = given["tls_server_name"],
        .insecure = given.contains("insecure")};
    if (records_) {
      options.resolver = [this](const std::string& /*address*/) {
        const std::lock_guard lock(records_mutex_);
        return records_.value_or(Words());
      };
    }
    client_ = std::make_unique<client::Client>(address, options);
  }

  absl::Status MakeCertificate(const std::string& name, const std::string& options) const {
    const std::string command =
        absl::StrCat("cd '", folder_, "' && openssl req -x509 -nodes -days 2 -subj /CN=", name,
                     " -newkey ec -pkeyopt ec_paramgen_curve:P-256 -out ", name, ".crt -keyout ",
                     name, ".key ", options, " 2>/dev/null");
    return Require(std::system(command.c_str()) == 0);
  }

  absl::Status RunOne(double timeout = 60) {
    const Tensor x = Ramp();
    return Check(client_->Run("relu", {x}, {}, {.timeout = absl::Seconds(timeout)}), x);
  }

  Pending Submit() {
    Pending pending;
    for (const int64_t count : {kSmall, kLarge, kSmall, kSmall}) {
      const Tensor x = Ramp(count);
      pending.emplace_back(client_->Submit("relu", {x}), x);
    }
    return pending;
  }

  void Work(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const Pending pending = Submit();
      ASSERT_EQ(RunOne(), absl::OkStatus());
      ASSERT_EQ(Collect(pending), absl::OkStatus());
    }
  }

  double Answered(const std::string& name) const {
    return servers_.at(name)->Metric("opwire_requests_total", {"op=\"relu\"", "code=\"OK\""});
  }

  absl::Status RunUntil(const std::function<bool()>& condition) {
    absl::Status status;
    const bool held = WaitUntil([&] {
      for (int i = 0; i < 20; ++i) status.Update(RunOne());
      return !status.ok() || condition();
    });
    status.Update(Require(held));
    return status;
  }

  std::string folder_ = testing::TempDir() + "opwire-XXXXXX";
  std::map<std::string, std::string> names_;
  Words variables_;
  std::map<std::string, std::shared_ptr<ServerProcess>> servers_;
  std::mutex records_mutex_;
  std::optional<Words> records_;
  std::unique_ptr<client::Client> client_;
  // Each is on the server, and here.
  std::map<std::string, std::pair<Tensor, Tensor>> tensors_;
  client::Graph graph_;
  Pending pending_;
  std::vector<std::jthread> workers_;
};

TEST_P(Scenarios, Passes) {
  // OpenSSL's exit handler would orphan the state of gRPC's threads, which reads as a leak.
  ASSERT_EQ(OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr), 1);
  for (const std::string& line : GetParam().lines) {
    SCOPED_TRACE(line);
    const std::pair<std::string, std::string> halves = absl::StrSplit(Expand(line), " => ");
    Words words = absl::StrSplit(halves.first, ' ');
    for (std::string& word : words) absl::StrReplaceAll({{"\\n", "\n"}, {"\\r", "\r"}}, &word);
    const auto [code, message] =
        std::pair<std::string, std::string>(absl::StrSplit(halves.second, absl::MaxSplits(' ', 1)));

    const absl::Status status = Step(words[0], {words.begin() + 1, words.end()});
    ASSERT_EQ(absl::StatusCodeToString(status.code()), code.empty() ? "OK" : code) << status;
    ASSERT_TRUE(absl::StrContains(status.message(), message)) << status;
    ASSERT_FALSE(absl::StrContains(status.ToString(), "s3cret")) << status;
  }
}

INSTANTIATE_TEST_SUITE_P(Table, Scenarios, testing::ValuesIn(LoadScenarios()),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace opwire::test
