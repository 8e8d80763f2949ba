// The server's side of Session. An upload that is held back stands for work that has not finished,
// so these tests do not depend on how fast anything runs.
#include <gtest/gtest.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "tests/protocol/fixture.h"
#include "tests/protocol/raw_client.h"

namespace opwire::test {
namespace {

using SessionTest = Served;

// Positive f32 numbers, which relu leaves as they are.
std::string Bytes(int64_t count) {
  return std::string(count, '\1');
}  // NOLINT(modernize-return-braced-init-list)

std::string Upload(int id, int64_t bytes) {
  return absl::Substitute("request {id: $0 upload: true put {tensors {dtype: F32 shape: $1}}}", id,
                          bytes / 4);
}

std::string InlineRelu(int id) {
  return absl::Substitute(
      R"(request {id: $0 run {op: "relu" inputs {tensor {dtype: F32 data: "abcd"}}}})", id);
}

std::string ReluOf(int id, int producer, const char* run_fields = "",
                   const char* request_fields = "") {
  return absl::Substitute(
      R"(request {id: $0 $3 run {op: "relu" inputs {resident {request: $1}} $2}})", id, producer,
      run_fields, request_fields);
}

void SendChunks(RawSession& session, int id, int64_t bytes) {
  for (int64_t sent = 0; sent < bytes; sent += kMiB)
    session.SendChunk(id, 0, Bytes(std::min(kMiB, bytes - sent)));
}

void Put(RawSession& session, int id, int64_t bytes) {
  session.Send(Upload(id, bytes));
  session.AwaitProceed(id);
  SendChunks(session, id, bytes);
  ASSERT_EQ(session.AwaitStatus(id), absl::OkStatus());
}

// Shows that the server has handled all that was sent before, and that the stream still works.
void Ping(RawSession& session, int id) {
  session.Send(absl::Substitute(
      R"(request {id: $0 run {op: "relu" validate_only: true inputs {tensor {dtype: F32}}}})", id));
  ASSERT_EQ(session.AwaitStatus(id), absl::OkStatus());
}

TEST_F(SessionTest, RequestsWaitForTheirInputsAndOthersOvertakeThem) {
  RawSession session(server().address());
  session.Send(Upload(1, 8));
  session.Send(ReluOf(2, 1, "keep: true"));
  session.Send("free {request: 1}");
  session.Send("request {id: 3 fetch {tensors {request: 2}}}");
  session.Send("free {request: 2}");
  session.Send(InlineRelu(9));
  EXPECT_EQ(session.AwaitReply(9).outputs(0).tensor().data(), "abcd");
  session.AwaitProceed(1);
  EXPECT_TRUE(session.events().empty());
  session.SendChunk(1, 0, "abc");
  session.SendChunk(1, 0, "defgh");
  EXPECT_EQ(session.AwaitReply(3).outputs(0).tensor().data(), "abcdefgh");
  EXPECT_EQ(session.AwaitReply(2).outputs(0).resident().request(), 2);
  EXPECT_TRUE(WaitUntil([&] { return Memory("resident") == 0; }));
}

TEST_F(SessionTest, OnlyEarlierRequestsSeeADonatedInputUnlessItsRequestFails) {
  RawSession session(server().address());
  const auto send_maximum = [&](int id, const char* fields) {
    session.Send(absl::Substitute(R"(request {id: $0 upload: true run {op: "maximum" $1
        inputs {resident {request: 1}} inputs {tensor {dtype: F32 shape: 1}}}})",
                                  id, fields));
    session.AwaitProceed(id);
  };
  Put(session, 1, 4);
  send_maximum(2, "");
  send_maximum(3, "donate: 0");
  session.Send(ReluOf(4, 1));
  EXPECT_TRUE(Fails(session.AwaitStatus(4), Code::kNotFound, "donated"));
  session.Send("cancel: 3");
  EXPECT_TRUE(Fails(session.AwaitStatus(3), Code::kCancelled));

  // Its last step would write into the input, if request 2 did not hold that.
  session.Send(R"(request {id: 5 run {donate: 0 inputs {resident {request: 1}} graph {inputs: "x"
      nodes {op: "cumsum" inputs: "x" outputs: "sums"}
      nodes {op: "negate" inputs: "sums" outputs: "y"} outputs: "y"}}})");
  EXPECT_EQ(session.AwaitStatus(5), absl::OkStatus());
  session.SendChunk(2, 1, std::string(4, '\0'));
  EXPECT_EQ(session.AwaitReply(2).outputs(0).tensor().data(), Bytes(4));
  EXPECT_TRUE(WaitUntil([&] { return Memory("resident") == 0; }));
}

TEST_F(SessionTest, FreedFailedUnknownAndForeignIdsAreNotFound) {
  RawSession owner(server().address()), session(server().address());
  Put(owner, 7, 4);
  Put(session, 1, 4);
  session.Send("free {request: 1}");
  session.Send("free {request: 7}");
  session.Send("cancel: 99");
  session.Send(R"(request {id: 2 run {op: "no_such_op" keep: true}})");
  int id = 10;
  for (const int producer : {1, 2, 7, 0, 1000}) {
    session.Send(ReluOf(++id, producer));
    EXPECT_TRUE(Fails(session.AwaitStatus(id), Code::kNotFound)) << producer;
  }
  session.Send(ReluOf(20, 20, "keep: true"));
  EXPECT_TRUE(Fails(session.AwaitStatus(20), Code::kNotFound));
  owner.Send(ReluOf(8, 7));
  EXPECT_EQ(owner.AwaitReply(8).outputs(0).tensor().data(), Bytes(4));
}

TEST_F(SessionTest, ABadRequestFailsAlone) {
  RawSession session(server().address());
  Put(session, 1, 4);
  session.Send(R"(request {id: 2 define {inputs: "x" outputs: "x"}})");
  int id = 2;
  for (
      const char* body : {
          "",
          "run {}",
          R"(put {tensors {dtype: F32 shape: 2 data: "1234"}})",
          R"(put {tensors {dtype: F32 values: 1}})",
          R"(upload: true put {tensors {dtype: F32 data: "1234"}})",
          R"(upload: true put {tensors {dtype: F64 shape: [2305843009213693952, 8]}})",
          R"(timeout_seconds: nan fetch {tensors {request: 1}})",
          R"(timeout_seconds: -1 fetch {tensors {request: 1}})",
          R"(fetch {tensors {request: 2}})",
          R"(run {op: "relu" inputs {}})",
          R"(run {op: "relu" inputs {resident {request: 2}}})",
          R"(run {op: "relu" inputs {resident {request: 1}} keep: true send: 9})",
          R"(run {op: "relu" inputs {resident {request: 1}} output_grads {resident {request: 1}} save: true})",
          R"(run {defined {request: 1} inputs {resident {request: 1}}})",
          R"(run {saved {request: 2} output_grads {resident {request: 1}}})",
      }) {
    session.Send(absl::StrCat("request {id: ", ++id, " ", body, "}"));
    EXPECT_TRUE(Fails(session.AwaitStatus(id), Code::kInvalidArgument)) << body;
  }
  session.Send(ReluOf(100, 1, "", "timeout_seconds: 1e300"));
  EXPECT_EQ(session.AwaitStatus(100), absl::OkStatus());
}

TEST_F(SessionTest, AChunkThatFitsNoTensorFailsItsRequest) {
  RawSession session(server().address());
  int id = 0;
  for (const auto& [index, bytes] : {std::pair{0U, 9}, {1U, 4}, {0xffffffffU, 4}}) {
    session.Send(Upload(++id, 8));
    session.AwaitProceed(id);
    session.SendChunk(id, index, Bytes(bytes));
    EXPECT_TRUE(Fails(session.AwaitStatus(id), Code::kInvalidArgument, "chunk"));
    session.SendChunk(id, 0, Bytes(8));
  }
  Ping(session, 10);
}

TEST_F(SessionTest, DeadlinesAndCancellationEndARequestAndThoseThatNeedIt) {
  RawSession session(server().address());
  session.Send(Upload(1, kMiB));
  session.Send(ReluOf(2, 1, "keep: true", "timeout_seconds: 0.2"));
  session.Send(ReluOf(3, 2));
  session.Send(ReluOf(4, 1));
  EXPECT_TRUE(Fails(session.AwaitStatus(2), Code::kDeadlineExceeded));
  EXPECT_TRUE(Fails(session.AwaitStatus(3), Code::kNotFound));
  session.Send("cancel: 1");
  EXPECT_TRUE(Fails(session.AwaitStatus(1), Code::kCancelled));
  EXPECT_TRUE(Fails(session.AwaitStatus(4), Code::kNotFound));
  EXPECT_TRUE(WaitUntil([&] { return Memory("working") == 0; }));
}

TEST_F(SessionTest, ClosingTheClientsHalfLetsRequestsFinish) {
  RawSession session(server().address());
  Put(session, 1, 8 * kMiB);
  session.Send(ReluOf(2, 1));
  session.Send(Upload(3, 4));
  session.CloseSending();
  EXPECT_EQ(session.Finish(), absl::OkStatus());
  EXPECT_TRUE(session.AwaitReply(2).outputs(0).chunked());
  EXPECT_TRUE(Fails(session.AwaitStatus(3), Code::kInvalidArgument, "upload"));
  absl::Cord received;
  for (const v1::Event& event : session.events()) received.Append(event.chunk().data());
  EXPECT_TRUE(received == Bytes(8 * kMiB));
}

TEST_F(SessionTest, IdsMustStartAboveZeroAndIncrease) {
  for (const auto& ids : {std::vector{0}, {5, 5}, {5, 4}}) {
    RawSession session(server().address());
    for (const int id : ids) session.Send(InlineRelu(id));
    EXPECT_TRUE(Fails(session.Finish(), Code::kFailedPrecondition, "id"));
  }
}

TEST_F(SessionTest, PendingRequestsAreCapped) {
  RawSession session(server().address());
  const auto cap = static_cast<int>(session.welcome().max_pending_requests());
  session.Send(Upload(1, 4));
  for (int id = 2; id < cap; ++id) session.Send(ReluOf(id, 1));
  Ping(session, cap);
  session.Send(ReluOf(cap + 1, 1));
  session.Send(ReluOf(cap + 2, 1));
  EXPECT_TRUE(Fails(session.Finish(), Code::kFailedPrecondition, absl::StrCat(cap)));
}

TEST_F(SessionTest, InlineBytesAreCapped) {
  RawSession session(server().address());
  const auto count = static_cast<int64_t>(session.welcome().inline_bytes() / 4);
  session.Send(Upload(1, 4 * count));
  auto exact = Parse<v1::SessionRequest>(absl::Substitute(
      R"(commands {request {id: 2 run {op: "relu" inputs {resident {request: 1}} output_grads {tensor {dtype: F32 shape: $0}}}}})",
      count));
  exact.mutable_commands(0)
      ->mutable_request()
      ->mutable_run()
      ->mutable_output_grads(0)
      ->mutable_tensor()
      ->set_data(Bytes(4 * count));
  session.Send(exact);
  Ping(session, 3);
  session.Send(InlineRelu(4));
  EXPECT_TRUE(Fails(session.Finish(), Code::kFailedPrecondition, "inline"));
}

TEST_F(SessionTest, AChunkMustFollowItsProceed) {
  RawSession session(server().address());
  session.Send(Upload(1, 4));
  session.Send(ReluOf(2, 1));
  session.SendChunk(2, 0, Bytes(4));
  EXPECT_TRUE(Fails(session.Finish(), Code::kFailedPrecondition, "roceed"));
}

TEST_F(SessionTest, AClientThatVanishesMidUploadLeavesNothing) {
  RawSession session(server().address());
  Put(session, 1, kMiB);
  session.Send(Upload(2, 16 * kMiB));
  session.Send(ReluOf(3, 2));
  session.AwaitProceed(2);
  SendChunks(session, 2, 3 * kMiB);
  EXPECT_GE(Memory("working"), 16 * kMiB);
}

TEST_F(SessionTest, AStalledUploadLosesItsMemory) {
  UseOwnServer({"--progress-timeout", "0.3"});
  RawSession session(server().address());
  session.Send(Upload(1, 16 * kMiB));
  session.AwaitProceed(1);
  SendChunks(session, 1, kMiB);
  EXPECT_TRUE(Fails(session.AwaitStatus(1), Code::kDeadlineExceeded, "stalled"));
  EXPECT_TRUE(WaitUntil([&] { return Memory("working") == 0; }));
  Ping(session, 2);
}

TEST_F(SessionTest, AClientThatNeverReadsLosesItsSession) {
  UseOwnServer({"--progress-timeout", "1"});
  RawSession session(server().address());
  Put(session, 1, 16 * kMiB);
  for (int id = 2; id < 5; ++id) session.Send(ReluOf(id, 1));
  EXPECT_TRUE(WaitUntil([&] { return Memory("working") + Memory("resident") == 0; }));
  EXPECT_FALSE(session.Finish().ok());
}

TEST_F(SessionTest, AFullQueueDelaysASessionAndLeavesRoomForOthers) {
  UseOwnServer({"--max-queue", "8"});
  RawSession session(server().address());
  session.Send(Upload(1, 4 * kMiB));
  for (int id = 2; id <= 12; ++id) session.Send(ReluOf(id, 1, "keep: true"));
  EXPECT_TRUE(WaitUntil([&] { return server().Metric("opwire_pending_requests") == 6; }));
  EXPECT_TRUE(client().Run("relu", {Ramp(kMiB)}).ok());
  session.AwaitProceed(1);
  SendChunks(session, 1, 4 * kMiB);
  for (int id = 1; id <= 12; ++id) EXPECT_EQ(session.AwaitStatus(id), absl::OkStatus());
}

class MemoryTest : public Served {
 protected:
  MemoryTest() { UseOwnServer({"--memory-limit", "128MiB"}); }
};

TEST_F(MemoryTest, WhatCanNeverFitIsRefusedBeforeItsBytes) {
  RawSession session(server().address());
  session.Send(Upload(1, 129 * kMiB));
  EXPECT_TRUE(Fails(session.AwaitStatus(1), Code::kResourceExhausted, "memory"));
  EXPECT_TRUE(session.events().empty());
  EXPECT_TRUE(
      Fails(client().Run("relu", {Ramp(20 * kMiB)}), Code::kResourceExhausted, "never fit"));
}

TEST_F(MemoryTest, ARequestWaitsForMemoryThatWillComeBack) {
  RawSession holder(server().address()), waiter(server().address());
  holder.Send(Upload(1, 70 * kMiB));
  holder.AwaitProceed(1);
  waiter.Send(Upload(1, 70 * kMiB));
  Ping(waiter, 2);
  EXPECT_TRUE(waiter.events().empty());
  holder.Send("cancel: 1");
  waiter.AwaitProceed(1);
}

TEST_F(MemoryTest, AWaiterIsRefusedOnceThatMemoryBecomesResident) {
  RawSession holder(server().address()), waiter(server().address());
  holder.Send(Upload(1, 70 * kMiB));
  holder.AwaitProceed(1);
  waiter.Send(Upload(1, 70 * kMiB));
  Ping(waiter, 2);
  SendChunks(holder, 1, 70 * kMiB);
  EXPECT_TRUE(Fails(waiter.AwaitStatus(1), Code::kResourceExhausted, "resident"));
  holder.Send("free {request: 1}");
  Ping(holder, 2);
  Put(waiter, 3, 70 * kMiB);
}

TEST_F(MemoryTest, PipelinedCallsTakeTurnsWithinTheLimit) {
  const client::Tensor x = Ramp(6 * kMiB);
  std::vector<client::Future> futures;
  futures.reserve(8);
  for (int i = 0; i < 8; ++i) futures.push_back(client().Submit("relu", {x}));
  for (const client::Future& future : futures)
    EXPECT_TRUE(IsReluOfRamp(Must(future.Get()).outputs.at(0), 6 * kMiB));
}

}  // namespace
}  // namespace opwire::test
