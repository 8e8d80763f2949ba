"""One client cannot use up the server, or see what another left in its memory."""

import concurrent.futures
import contextlib
import itertools
import signal
import subprocess
import sys

import grpc
import numpy as np
import pytest

import opwire
import raw
from opwire.v1 import opwire_pb2 as pb
from support import fails, random, read_user_seconds, wait_until

MIB = 1 << 20
ONE, TWO, THREE = map(raw.make_token, ("one", "two", "three"))


def test_sessions_of_one_name_share_one_part_of_resident_memory(start_server, tmp_path):
    (tmp_path / "tokens").write_text(f"greedy {ONE}\ngreedy {TWO}\nmodest {THREE}\n")
    server = start_server("--token-file", tmp_path / "tokens", "--memory-limit", "16MiB")
    block = bytes(128 << 10)
    with raw.connect(server) as channel:
        first, second, modest = (
            raw.Session(channel, raw.bearer(token)) for token in (ONE, TWO, THREE)
        )
        replies = [first.put(block) for _ in range(128)]
        assert 80 <= sum(reply.code == 0 for reply in replies) <= 90
        assert "share" in replies[-1].message
        assert second.put(block).code == grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
        assert all(modest.put(block).code == 0 for _ in range(16))


def test_sessions_are_limited_and_shared_out(start_server, tmp_path):
    (tmp_path / "tokens").write_text(f"greedy {ONE}\nmodest {TWO}\n")
    server = start_server("--token-file", tmp_path / "tokens", "--max-sessions", "4")
    with raw.connect(server) as channel:
        sessions = [raw.Session(channel, raw.bearer(ONE)) for _ in range(3)]
        with raw.refused("RESOURCE_EXHAUSTED", "--max-sessions"):
            raw.Session(channel, raw.bearer(ONE))
        sessions.append(raw.Session(channel, raw.bearer(TWO)))
        with raw.refused("RESOURCE_EXHAUSTED"):
            raw.Session(channel, raw.bearer(TWO))
        sessions[0].close()
        wait_until(lambda: server.metric("opwire_sessions") == 3)
        assert raw.Session(channel, raw.bearer(ONE)).put().code == 0


def test_a_client_overtakes_anothers_backlog(start_server):
    server = start_server("--threads", "1")
    with opwire.Client(server.address) as greedy, opwire.Client(server.address) as modest:
        x, w = random(1, 64, 96, 96), random(64, 64, 5, 5)
        theirs, ours = [greedy.put(x), greedy.put(w)], [modest.put(x), modest.put(w)]
        backlog = [greedy.submit("conv2d", theirs, keep=True) for _ in range(200)]
        backlog[0].result()
        modest.run("conv2d", ours, keep=True)
        assert not backlog[-1].done()


def test_work_past_the_limit_is_refused_before_it_runs(client):
    x, w = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 1, 400, 400), np.float32)
    with fails("RESOURCE_EXHAUSTED", "limit on one request's work"):
        client.run("conv2d", [x, w], {"paddings": 200_000})


def test_stalled_execute_calls_hold_up_nobody_else_and_are_dropped(start_server):
    server = start_server("--memory-limit", "64MiB", "--progress-timeout", "1")
    with raw.connect(server) as stalling, raw.connect(server) as other:
        streams = [raw.held_open() for _ in range(40)]
        calls = [stalling.stream_unary(raw.EXECUTE).future(stream) for stream, _ in streams]
        wait_until(lambda: any(call.done() for call in calls))
        assert list(raw.execute(other).outputs[0].values) == [0, 2]
        assert {call.code().name for call in calls if call.done()} == {"DEADLINE_EXCEEDED"}
        assert not all(call.done() for call in calls)
        for _, feed in streams:
            feed.put(None)


@pytest.mark.parametrize(("limit_mib", "message_mib", "call_count"), [(16, 1, 48), (256, 4, 100)])
def test_many_execute_calls_at_once_are_all_answered(
    start_server, limit_mib, message_mib, call_count
):
    limits = "--memory-limit", f"{limit_mib}MiB", "--max-message-size", f"{message_mib + 1}MiB"
    server = start_server(*limits)
    x = random(message_mib * MIB // 4)
    request = pb.ExecuteRequest(op="relu", inputs=[{"dtype": pb.F32, "shape": x.shape}])
    request.inputs[0].data = x.tobytes()
    with raw.connect(server) as channel:
        call = channel.unary_unary(raw.EXECUTE, None, pb.ExecuteResponse.FromString)
        message = request.SerializeToString()
        for future in [call.future(message) for _ in range(call_count)]:
            assert future.result(60).outputs[0].data == np.maximum(x, 0).tobytes()
    wait_until(lambda: server.metric("opwire_memory_bytes", use="working") == 0)


def test_messages_that_would_swell_or_do_not_parse_are_refused(server):
    empty_input = pb.ExecuteRequest(inputs=[{}]).SerializeToString()
    with raw.connect(server) as channel:
        with raw.refused("INVALID_ARGUMENT", "more fields than the limit"):
            raw.execute(channel, empty_input * (8 * MIB))
        with raw.refused("INVALID_ARGUMENT", "not a valid opwire.v1.ExecuteRequest"):
            raw.execute(channel, b"\xff" * 9)
        with raw.refused("UNIMPLEMENTED"):
            channel.unary_unary(raw.EXECUTE)(bytes(MIB), compression=grpc.Compression.Gzip)
        assert list(raw.execute(channel).outputs[0].values) == [0, 2]


def test_pooled_memory_never_shows_earlier_bytes(start_server):
    server = start_server()
    with opwire.Client(server.address) as earlier:
        earlier.put_many([np.full(MIB, 0xAB, np.uint8)] * 4)
    wait_until(lambda: server.metric("opwire_memory_bytes", use="idle") >= 4 * MIB)

    with opwire.Client(server.address) as later:
        x, dy = np.ones(MIB // 4, np.float32), np.ones(1, np.float32)
        (dx,) = later.run("slice", [x], {"starts": 0, "ends": 1}, output_grads=[dy]).grads
        assert not dx[1:].any()
    with raw.connect(server) as channel:
        session = raw.Session(channel)
        put = pb.Put(tensors=[{"dtype": pb.U8, "shape": [MIB]}])
        upload = session.send(put=put, upload=True, timeout_seconds=0.5)
        assert next(session.events).proceed == upload
        session.chunk(upload, b"\0")
        session.send(fetch=pb.Fetch(tensors=[{"request": upload}]))
        replies = [next(session.events).reply for _ in range(2)]
        assert all(reply.code != 0 and not reply.outputs for reply in replies)


def chain_of_products(length):
    names = [f"v{i}" for i in range(length + 1)]
    nodes = [pb.Node(op="matmul", inputs=[x, x], outputs=[y]) for x, y in itertools.pairwise(names)]
    return pb.Graph(inputs=names[:1], nodes=nodes, outputs=names[-1:])


def test_plans_of_waiting_requests_are_limited_and_shared_out(start_server):
    server = start_server("--memory-limit", "64MiB")
    graph = chain_of_products(14_000)

    def send_upload(session, batch):
        tensor = {"dtype": pb.F64, "shape": [batch, 1, 1]}
        return session.send(run=pb.Run(graph=graph, inputs=[{"tensor": tensor}]), upload=True)

    with raw.connect(server) as channel:
        greedy, modest = raw.Session(channel), raw.Session(channel)
        # Uploads that have not come keep these pending. Requests that share a plan count once.
        batches = {send_upload(greedy, batch): batch for batch in [1] * 10 + [*range(2, 10)]}
        granted = [next(greedy.events).proceed for _ in range(15)]
        upload = send_upload(modest, 10)
        assert next(modest.events).proceed == upload
        assert server.metric("opwire_pending_requests") == 16

        for request in granted:
            greedy.chunk(request, bytes(8 * batches[request]))
        codes = []
        while len(codes) < len(batches):
            if (event := next(greedy.events)).HasField("reply"):
                codes.append(event.reply.code)
            else:
                greedy.chunk(event.proceed, bytes(8 * batches[event.proceed]))
        assert codes == [0] * len(batches)


def test_lists_that_a_request_would_hold_are_limited(server):
    x = {"tensor": {"dtype": pb.F32, "shape": [1], "data": bytes(4)}}
    with raw.connect(server) as channel:
        reply = raw.Session(channel).ask(run=pb.Run(op="relu", inputs=[x], send=[0] * 100_000))
    assert reply.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]


def test_saved_state_is_charged_for_its_backward_plan(start_server):
    server = start_server()
    x = {"tensor": {"dtype": pb.F32, "shape": [1, 1], "data": bytes(4)}}
    graph = chain_of_products(200)
    with raw.connect(server) as channel:
        session = raw.Session(channel)
        assert session.ask(run=pb.Run(graph=graph, inputs=[x], save=True)).code == 0
        assert server.metric("opwire_memory_bytes", use="resident") > MIB


def test_a_trickling_upload_gives_way_to_requests_that_wait_for_memory(start_server):
    server = start_server("--memory-limit", "64MiB", "--progress-timeout", "0.2")
    put = pb.Put(tensors=[{"dtype": pb.U8, "shape": [40 * MIB]}])
    with raw.connect(server) as channel, concurrent.futures.ThreadPoolExecutor() as threads:
        slow, waiting = raw.Session(channel), raw.Session(channel)
        upload = slow.send(put=put, upload=True)
        assert next(slow.events).proceed == upload
        turn = waiting.send(put=put, upload=True)
        proceed = threads.submit(next, waiting.events)
        while not concurrent.futures.wait([proceed], timeout=0.02).done:
            slow.chunk(upload, bytes(64 << 10))
        assert proceed.result().proceed == turn
        assert next(slow.events).reply.code == grpc.StatusCode.DEADLINE_EXCEEDED.value[0]


@pytest.mark.parametrize(
    "method",
    ["opwire.v1.Opwire/Describe", "grpc.reflection.v1.ServerReflection/ServerReflectionInfo"],
)
def test_inquiries_parse_only_small_messages_of_known_callers(start_server, tmp_path, method):
    (tmp_path / "tokens").write_text(f"known {ONE}\n")
    with raw.connect(start_server("--token-file", tmp_path / "tokens")) as channel:
        call = channel.unary_unary(f"/{method}")
        with raw.refused("UNAUTHENTICATED"):
            call(b"")
        with raw.refused("INVALID_ARGUMENT", "the limit is 4096"):
            call(b"\x78\x00" * MIB, metadata=raw.bearer(ONE))
        assert call(b"", metadata=raw.bearer(ONE))


def test_requests_that_wait_to_be_planned_are_limited(start_server):
    tensors = [{"dtype": pb.U8, "shape": [1]}] + [{"dtype": pb.U8, "shape": [0]}] * 30_000
    put = pb.Put(tensors=tensors)
    with raw.connect(start_server("--memory-limit", "64MiB")) as channel:
        session = raw.Session(channel)
        for _ in range(120):
            session.send(put=put, upload=True)
        refusal = next(event.reply for event in session.events if event.HasField("reply"))
        assert "wait to be planned" in refusal.message


def test_a_full_queue_slows_clients_down_and_fails_nothing(start_server):
    server = start_server("--max-queue", "8")
    x = random(200, 200)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(opwire.Client(server.address)) for _ in range(6)]
        residents = [client.put(x) for client in clients]
        futures = [
            client.submit("matmul", [resident, resident], keep=True)
            for _ in range(100)
            for client, resident in zip(clients, residents, strict=True)
        ]
        assert [future.exception(60) for future in futures] == [None] * len(futures)


@pytest.mark.parametrize("ending", ["deadline", "cancel", "close"])
def test_a_long_kernel_stops_with_its_request(start_server, ending):
    server = start_server("--threads", "1", "--max-job-time", "100000")
    # Minutes of arithmetic in one kernel.
    inputs = [random(1, 16, 1024, 1024), random(16, 16, 201, 201)]
    with opwire.Client(server.address) as first, opwire.Client(server.address) as second:
        residents = first.put_many(inputs)
        start = read_user_seconds(server)
        timeout = 5 if ending == "deadline" else None
        future = first.submit("conv2d", residents, {"paddings": "SAME"}, timeout=timeout)
        wait_until(lambda: read_user_seconds(server) > start + 0.5 or future.done())
        {"deadline": future.exception, "cancel": future.cancel, "close": first.close}[ending]()
        second.run("matmul", [random(300, 300)] * 2, timeout=20)


def test_the_limit_on_run_time_holds_whatever_the_estimate(start_server):
    server = start_server("--max-job-time", "0.05", "--threads", "1")
    # In 16 bits, this takes many times its estimate.
    x = random(1, 1, 300, 300, dtype=np.float16)
    with opwire.Client(server.address) as client, fails("RESOURCE_EXHAUSTED", "--max-job-time"):
        client.run("pool2d", [x], {"kernel_size": 150, "pooling_type": "avg"})


def test_a_suspended_client_loses_its_reply_at_the_progress_timeout(start_server):
    server = start_server("--progress-timeout", "1")
    program = f"""
import time, numpy, opwire
client = opwire.Client("{server.address}")
client.submit("expand", [numpy.ones(1, "f4")], {{"shape": 1 << 26}})
while True:
    time.sleep(1)
"""
    process = subprocess.Popen([sys.executable, "-c", program])
    try:
        while server.metric("opwire_memory_bytes", use="working") < 256 * MIB:
            assert process.poll() is None
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: server.metric("opwire_memory_bytes", use="working") == 0)
    finally:
        process.kill()
        process.wait()


def test_a_plan_too_large_for_the_memory_limit_is_refused(start_server):
    server = start_server("--memory-limit", "512MiB")
    graph = opwire.Graph()
    x, *parameters = map(graph.input, "xsbmv")
    for _ in range(20_000):
        x = graph.op("batch_norm", [x, *parameters], {"is_test": False})
    graph.output(x)
    inputs = [random(2, 3), *np.ones((4, 3), np.float32)]
    with opwire.Client(server.address) as client:
        with fails("RESOURCE_EXHAUSTED", "plan needs about .* can never fit"):
            client.run(graph, inputs, output_grads=inputs[:1])
        assert server.metric("opwire_plan_cache_bytes") == 0
        client.run("batch_norm", inputs)
