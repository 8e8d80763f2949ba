"""A TCP proxy on loopback that delays each direction, as a long link does."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def run_delay_proxy(target: str, one_way_seconds: float) -> Iterator[str]:
    """Yields the proxy's address. Its bandwidth and buffers have no limit."""
    host, _, port = target.rpartition(":")

    def accept_connections() -> None:
        while True:
            near = listener.accept()[0]
            far = socket.create_connection((host, int(port)))
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _forward_with_delay(source, sink, one_way_seconds)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _start_thread(accept_connections)
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def _forward_with_delay(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def receive() -> None:
        try:
            while data := source.recv(1 << 20):
                in_flight.put((time.monotonic() + seconds, data))
        finally:
            in_flight.put((0, b""))

    def send() -> None:
        while (item := in_flight.get())[1]:
            time.sleep(max(0, item[0] - time.monotonic()))
            sink.sendall(item[1])
        sink.shutdown(socket.SHUT_WR)

    _start_thread(receive)
    _start_thread(send)


def _start_thread(function: Callable[[], None]) -> None:
    """The thread ends when one of its sockets does."""

    def run() -> None:
        with contextlib.suppress(OSError):
            function()

    threading.Thread(target=run, daemon=True).start()
