"""What SIGTERM does."""

import concurrent.futures
import subprocess
import time

import grpc

import opwire
import raw
from opwire.v1 import opwire_pb2 as pb
from support import random, read_user_seconds, wait_until

UPLOAD = pb.Put(tensors=[{"dtype": pb.U8, "shape": [4]}])


def is_ready(server):
    command = [server.program, "--probe", "--metrics-listen", server.metrics_address]
    return subprocess.run(command, capture_output=True).returncode == 0


def test_admitted_work_finishes_and_idle_sessions_close(start_server):
    server = start_server()
    with raw.connect(server) as channel:
        idle, silent, busy = (raw.Session(channel) for _ in range(3))
        silent_resident = silent.put().outputs[0].resident
        upload = busy.send(put=UPLOAD, upload=True)
        assert next(busy.events).proceed == upload
        assert is_ready(server)

        server.process.terminate()
        assert next(busy.events).draining.grace_seconds == 25
        assert not is_ready(server)
        wait_until(lambda: raw.code_of(lambda: raw.execute(channel)) == "UNAVAILABLE")
        with raw.refused("UNAVAILABLE"):
            raw.Session(channel)
        with raw.refused("UNAVAILABLE"):
            list(idle.events)

        busy.chunk(upload, b"kept")
        held = next(busy.events).reply.outputs[0].resident
        assert busy.ask(fetch=pb.Fetch(tensors=[held])).outputs[0].tensor.data == b"kept"
        busy.close()
        assert next(silent.events).draining.idle_seconds == 25
        time.sleep(3.5)  # Silence must not end a session that holds a tensor.
        assert silent.ask(fetch=pb.Fetch(tensors=[silent_resident])).code == 0
        silent.close()
        assert server.process.wait(20) == 0


def test_the_grace_period_ends_what_is_left(start_server):
    server = start_server("--grace-period", "0.3")
    with raw.connect(server) as channel:
        stuck = raw.Session(channel)
        stuck.send(put=UPLOAD, upload=True)
        wait_until(lambda: server.metric("opwire_memory_bytes", use="working") > 0)
        server.process.terminate()
        with raw.refused("UNAVAILABLE", "grace period"):
            list(stuck.events)
        assert server.process.wait(20) == 0


def test_an_abandoned_kernel_does_not_outlast_the_grace_period(start_server):
    flags = "--grace-period", "0.5", "--threads", "1", "--max-job-time", "100000", "--no-gpu"
    server = start_server(*flags)
    # Minutes of arithmetic in one kernel.
    inputs = [random(1, 16, 1024, 1024), random(16, 16, 201, 201)]
    with opwire.Client(server.address) as client:
        residents = client.put_many(inputs)
        start = read_user_seconds(server)
        future = client.submit("conv2d", residents, {"paddings": "SAME"})
        wait_until(lambda: read_user_seconds(server) > start + 1)
        assert not future.done()
    wait_until(lambda: server.metric("opwire_sessions") == 0)
    server.process.terminate()
    assert server.process.wait(20) == 0


def test_generated_stubs_move_to_another_server_without_a_failed_call(start_server):
    first, second = start_server(), start_server()
    with (
        raw.connect(first) as other_channel,
        grpc.insecure_channel(f"ipv4:{first.address},{second.address}") as channel,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        holder = raw.Session(other_channel)
        holder.put()  # This keeps the drain going.
        raw.execute(channel)

        def call_until_moved():
            codes = set()
            while second.metric("opwire_requests_total") < 200:
                codes |= {raw.code_of(lambda: raw.execute(channel)) for _ in range(20)}
                assert codes == {"OK"}

        callers = [threads.submit(call_until_moved) for _ in range(4)]
        wait_until(lambda: first.metric("opwire_requests_total") > 100)
        first.process.terminate()
        for caller in callers:
            caller.result()
        assert first.process.poll() is None
        holder.close()
