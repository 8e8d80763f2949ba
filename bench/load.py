"""Bounded load on a server of its own, on loopback: memory, overload, many clients and a soak."""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import numpy as np

import opwire
import soak
from delay_proxy import run_delay_proxy
from graphs import make_residual_blocks
from interfaces import time_interfaces
from local_server import LocalServer
from opwire.v1 import opwire_pb2 as pb

MIB = 1 << 20


def memory_mib(server: LocalServer, field: str) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def quiet_server(cleanup: contextlib.ExitStack, *flags: str) -> LocalServer:
    """Its log would hold thousands of expected failures."""
    log = cleanup.enter_context(Path(os.devnull).open("w"))  # noqa: SIM115
    return cleanup.enter_context(LocalServer("--no-gpu", *flags, log=log))


def check_memory() -> bool:
    """48 clients send 32 MiB tensors to a server with 512 MiB."""
    x = np.random.default_rng(0).standard_normal(8 * MIB, np.float32)
    expected = np.maximum(x, 0)
    tensor = pb.Tensor(dtype=pb.F32, shape=x.shape, data=x.tobytes())
    message = pb.ExecuteRequest(op="relu", inputs=[tensor]).SerializeToString()

    def by_session(address: str) -> bool:
        with opwire.Client(address, connect_timeout=120) as client:
            return np.array_equal(client.run("relu", [x]).outputs[0], expected)

    def by_execute(address: str) -> bool:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(address, options) as channel:
            execute: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            execute = channel.unary_unary("/opwire.v1.Opwire/Execute")
            reply = execute(message, timeout=120)
        data = pb.ExecuteResponse.FromString(reply).outputs[0].data
        return np.array_equal(np.frombuffer(data, np.float32), expected)

    def attempt(call: Callable[[str], bool], address: str) -> str:
        try:
            return "right" if call(address) else "WRONG"
        except opwire.Error as error:
            return error.code.name
        except grpc.RpcError as error:
            return error.code().name

    passed = True
    for name, calls in (
        ("Session", [by_session]),
        ("Execute", [by_execute]),
        ("both", [by_session, by_execute]),
    ):
        with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(48) as clients:
            server = quiet_server(cleanup, "--memory-limit", "512MiB")
            plan = [calls[i % len(calls)] for i in range(48 * 4)]
            outcomes = Counter(clients.map(attempt, plan, [server.address] * len(plan)))
            peak = memory_mib(server, "VmHWM")
        print(f"  {name}: {dict(outcomes)}; peak {peak:.0f} MiB of 768 allowed")
        passed &= peak <= 768 and outcomes.keys() <= {"right", "RESOURCE_EXHAUSTED"}
    return passed


def check_overload() -> bool:
    """Eight C++ clients offer convolutions with deadlines, at up to ten times the capacity."""
    loads = [0.8, 1, 2, 10] * 3
    with contextlib.ExitStack() as cleanup:
        server = quiet_server(cleanup)
        command = [server.program.with_name("opwire-overload"), "--address", server.address]
        report = json.loads(subprocess.check_output([*map(str, command + loads)]))
    rates = {load: statistics.median(report["rates"][i::4]) for i, load in enumerate(loads[:4])}
    for load, rate in rates.items():
        print(f"  {load:>4}× capacity: {rate:.1f} useful answers a second")
    share = rates[10] / max(rates.values())
    print(f"  at 10×: {share:.0%} of the peak; jobs take {report['job_seconds'] * 1e3:.1f} ms")
    return bool(share > 0.9)


def check_planning() -> bool:
    """Eight sessions send 30,000 nodes with gradients to a server with 256 MiB."""
    graph = make_residual_blocks(30_000)
    x = np.ones((1, 8, 4, 4), np.float32)
    inputs = [x, np.ones((8, 8, 3, 3), np.float32), *np.ones((4, 8), np.float32)]
    with contextlib.ExitStack() as cleanup:
        server = quiet_server(cleanup, "--memory-limit", "256MiB")
        bystander, *clients = (
            cleanup.enter_context(opwire.Client(server.address)) for _ in range(9)
        )
        bystander.run("relu", [x])
        futures = [client.submit(graph, inputs, output_grads=[x]) for client in clients]
        max_latency = 0.0
        while wait(futures, timeout=0.01).not_done:
            start = time.monotonic()
            bystander.run("relu", [x])
            max_latency = max(max_latency, time.monotonic() - start)
        codes = Counter(str(future.exception() or "OK").split(":")[0] for future in futures)
        peak = memory_mib(server, "VmHWM")
    print(f"  {dict(codes)}; peak {peak:.0f} MiB of 768 allowed")
    print(f"  another client's slowest call meanwhile: {max_latency * 1e3:.0f} ms")
    return peak <= 768 and max_latency < 0.25


def check_long_link() -> bool:
    """128 MiB go each way over a 100 ms round trip, to a server with 512 MiB."""
    x = np.ones(32 * MIB, np.float32)
    with contextlib.ExitStack() as cleanup:
        server = quiet_server(cleanup, "--memory-limit", "512MiB")
        address = cleanup.enter_context(run_delay_proxy(server.address, one_way_seconds=0.05))
        client = cleanup.enter_context(opwire.Client(address))
        upload_rates, download_rates = [], []
        for _ in range(3):
            start = time.monotonic()
            resident = client.put(x)
            middle = time.monotonic()
            resident.numpy()
            upload_rates.append(128 / (middle - start))
            download_rates.append(128 / (time.monotonic() - middle))
            resident.free()
    upload, download = map(statistics.median, (upload_rates, download_rates))
    print(f"  uploads {upload:.0f} MiB/s, downloads {download:.0f} MiB/s")
    return 2 * upload >= download


def check_clients() -> bool:
    """1 to 64 clients each keep one small convolution in flight, and then 1,000 connect."""
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(s, np.float32) for s in ((1, 32, 28, 28), (32, 32, 3, 3))]
    rates = []
    _, max_file_count = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_file_count, max_file_count))
    with contextlib.ExitStack() as cleanup:
        server = quiet_server(cleanup, "--max-sessions", "2048")
        clients = [cleanup.enter_context(opwire.Client(server.address)) for _ in range(64)]
        held = [client.put_many(arrays) for client in clients]
        for count in (1, 4, 16, 64):
            start, done = time.monotonic(), 0
            while time.monotonic() < start + 2:
                calls = [clients[i].submit("conv2d", held[i], keep=True) for i in range(count)]
                done += sum(call.exception() is None for call in wait(calls).done)
            rates.append(done / (time.monotonic() - start))
            print(f"  {count:>2} clients: {rates[-1]:.0f} calls a second")
        start = time.monotonic()
        for _ in range(1000):
            clients.append(cleanup.enter_context(opwire.Client(server.address)))
            clients[-1].run("relu", [[1.0]])
        open_seconds = time.monotonic() - start
        thread_count = len(os.listdir("/proc/self/task"))
        print(
            f"  1,000 more connect in {open_seconds:.1f} s; the process has {thread_count} threads"
        )
        for client in clients:
            client.close()
        # Or grpcio logs each connection that the stopping server closes first.
        deadline = time.monotonic() + 10
        while server.metric("opwire_sessions") > 0 and time.monotonic() < deadline:
            time.sleep(0.1)
    return rates[-1] >= rates[0] and open_seconds < 5


def check_interfaces() -> bool:
    """One call at a time, through the Python client, unary Execute and the command."""
    with contextlib.ExitStack() as cleanup:
        time_interfaces(quiet_server(cleanup))
    return True  # There is no target.


def check_soak(requests: int = 1_000_000, most_seconds: float = 1200) -> bool:
    """A million mixed requests from three client processes, one of which is killed every second."""
    spawner = multiprocessing.get_context("spawn")
    wrong = spawner.Value("q", 0, lock=False)
    samples: list[float] = []
    with contextlib.ExitStack() as cleanup:
        server = quiet_server(cleanup, "--memory-limit", "512MiB")
        clients: list[multiprocessing.process.BaseProcess] = []
        deadline, done, started, crashed = time.monotonic() + most_seconds, 0.0, 0, 0
        try:
            while done < requests and time.monotonic() < deadline:
                while len(clients) < 3:
                    started += 1
                    arguments = (server.address, started, wrong, most_seconds)
                    clients.append(spawner.Process(target=soak.call_at_random, args=arguments))
                    clients[-1].start()
                time.sleep(1)
                victim = clients.pop()  # The first two last for the whole run.
                crashed += not victim.is_alive()
                victim.kill()
                victim.join()
                done = server.metric("opwire_requests_total")
                samples.append(memory_mib(server, "VmRSS"))
        finally:
            for client in clients:
                crashed += not client.is_alive()
                client.kill()
        time.sleep(1)
        left = server.metric("opwire_memory_bytes") - server.metric(
            "opwire_memory_bytes", use="idle"
        )
    fifths = [round(float(np.median(part))) for part in np.array_split(samples, 5)]
    print(f"  {done:.0f} requests, {started} clients killed, {wrong.value} wrong answers")
    print(f"  resident MiB in each fifth of the run: {fifths}; {left:.0f} bytes held at the end")
    flat = fifths[-1] <= 1.05 * max(fifths[1:3])
    return done >= requests and flat and not (wrong.value or crashed or left)


CHECKS: dict[str, Callable[[], bool]] = {
    "memory": check_memory,
    "overload": check_overload,
    "planning": check_planning,
    "long_link": check_long_link,
    "clients": check_clients,
    "interfaces": check_interfaces,
    "soak": check_soak,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev load", description=__doc__)
    parser.add_argument("checks", nargs="*", choices=[*CHECKS], help="default: all")
    missed = []
    for name in parser.parse_args().checks or CHECKS:
        print(f"{name}: {CHECKS[name].__doc__}", flush=True)
        if not CHECKS[name]():
            missed.append(name)
    print(f"MISSED: {', '.join(missed)}" if missed else "All targets met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
