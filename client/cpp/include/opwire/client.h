// The C++ client of an opwire server. docs/cpp.md shows it in use.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "opwire/attributes.h"   // IWYU pragma: export
#include "opwire/call.h"         // IWYU pragma: export
#include "opwire/description.h"  // IWYU pragma: export
#include "opwire/graph.h"        // IWYU pragma: export
#include "opwire/options.h"      // IWYU pragma: export
#include "opwire/tensor.h"       // IWYU pragma: export

namespace opwire::client {

class Connection;
class DrainWatcher;
struct PendingRequest;

// Thread-safe. Connects on first use and after a loss, and repeats interrupted calls that use no
// tensor on the server; those tensors are lost with their connection. Destroying it cancels the
// calls that have not ended.
class Client {
 public:
  using Inputs = absl::Span<const Tensor>;

  // `address` is "host:port", or several replicas with commas between them. A name stands for all
  // of its addresses.
  explicit Client(std::string_view address = "127.0.0.1:50051", const ClientOptions& options = {});
  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;
  ~Client();

  // Runs an op or a graph, and waits for it.
  absl::StatusOr<Result> Run(std::string_view op, Inputs inputs, const Attributes& attrs = {},
                             const CallOptions& options = {});
  absl::StatusOr<Result> Run(const Graph& graph, Inputs inputs, const CallOptions& options = {});

  // Finishes a run made with `save`, taking `options.output_grads`. Returns only gradients.
  absl::StatusOr<Result> Backward(const SavedPass& saved, const CallOptions& options);

  // As above, but these wait only to connect, or while the server's cap on calls is reached.
  Future Submit(std::string_view op, Inputs inputs, const Attributes& attrs = {},
                const CallOptions& options = {});
  Future Submit(const Graph& graph, Inputs inputs, const CallOptions& options = {});
  Future SubmitBackward(const SavedPass& saved, const CallOptions& options);

  // As Run, but only checks the call and gives its results' types and shapes. Sends no elements.
  absl::StatusOr<Result> Validate(std::string_view op, Inputs inputs, const Attributes& attrs = {},
                                  const CallOptions& options = {});
  absl::StatusOr<Result> Validate(const Graph& graph, Inputs inputs,
                                  const CallOptions& options = {});

  // Copies tensors to the server. Of the options, only `device`, `timeout` and `traceparent` apply.
  absl::StatusOr<Tensor> Put(const Tensor& tensor, const CallOptions& options = {});
  absl::StatusOr<std::vector<Tensor>> PutAll(Inputs tensors, const CallOptions& options = {});

  // Copies tensors from the server; any that are here already come back as they are.
  absl::StatusOr<Tensor> Fetch(const Tensor& tensor,
                               absl::Duration timeout = absl::InfiniteDuration());
  absl::StatusOr<std::vector<Tensor>> FetchAll(Inputs tensors,
                                               absl::Duration timeout = absl::InfiniteDuration());

  // Sends a graph once. Calls with the returned graph only name it, and it follows the client to
  // any other server.
  absl::StatusOr<Graph> Define(Graph graph, absl::Duration timeout = absl::InfiniteDuration());

  absl::StatusOr<Description> Describe();

  // Has `callback` called on a background thread when the server that holds this client's tensors
  // begins to shut down, so that it can fetch them. Until all callbacks return, those tensors work
  // and new ones join them. Then they are lost, and new ones go to another server.
  //
  // `callback` must not throw, nor destroy the client. The destructor waits for a running callback,
  // so whatever that uses must outlive the client.
  void OnDraining(std::function<void()> callback);

 private:
  static PendingRequest MakeGraphRequest(const Graph& graph, Inputs inputs,
                                         const CallOptions& options, bool validate_only);
  absl::StatusOr<Result> Finish(PendingRequest pending);
  Future Start(PendingRequest pending);

  std::shared_ptr<Connection> connection_;
  std::unique_ptr<DrainWatcher> drain_watcher_;
};

}  // namespace opwire::client
