"""The client's verbs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from opwire._arrays import Array
from opwire._attributes import Attributes
from opwire._connection import (
    Access,
    AccessOptions,
    Connection,
    Resolver,
    Settings,
    parse_addresses,
    resolve_with_dns,
)
from opwire._graph import Graph
from opwire._options import Operands, RunOptions, Target
from opwire._request import Request
from opwire._resident import DefinedGraph, Tensor
from opwire._result import Result
from opwire.v1 import opwire_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """Runs ops and graphs on opwire servers. Any thread may use it.

    It connects on first use and after a loss, and repeats interrupted calls that use no Tensor.
    A failed call raises `opwire.Error`.

    Args:
        address: "HOST:PORT", or several replicas, in a list or with commas between them. A name
            stands for all of its addresses.
        connect_timeout: Seconds that a call waits for a server to answer or to come back.
        resolve_interval: Seconds between look-ups of a name.
        resolver: Takes the place of DNS.
        token: A bearer token. Default: $OPWIRE_TOKEN. The options below default to variables such
            as $OPWIRE_CLIENT_TOKEN_FILE, and their files are read for each new connection.
        token_file: A file that holds the token.
        tls: Encrypts, trusting the system's authorities. Each tls_ option implies it.
        tls_ca: A PEM file of the authorities to trust instead.
        tls_cert: A PEM file of this client's certificate.
        tls_key: A PEM file of that certificate's key.
        tls_server_name: The name on the server's certificate, if it is not the address's.
        insecure: Lets a token travel unencrypted beyond loopback.
    """

    def __init__(
        self,
        address: str | Iterable[str] = DEFAULT_ADDRESS,
        *,
        connect_timeout: float = 10.0,
        resolve_interval: float = 10.0,
        resolver: Resolver = resolve_with_dns,
        **access: Unpack[AccessOptions],
    ) -> None:
        addresses, credentials = parse_addresses(address), Access.with_environment(access)
        self._connection = Connection(
            Settings(addresses, credentials, connect_timeout, resolver, resolve_interval)
        )

    def run(
        self,
        target: Target,
        inputs: Operands = (),
        attrs: Attributes | None = None,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Runs an op, a Graph or a DefinedGraph on arrays and Tensors.

        Inputs and outputs go by position and, in a graph, by name as well.

        Args:
            output_grads: Asks for gradients: a list or a mapping, with one for each output to
                differentiate.
            wrt: The inputs whose gradients are wanted. Default: all that have one.
            save: Runs the forward half only, for `Result.backward` to finish. True differentiates
                the first output; a list names others.
            keep: Leaves the results on the server, and returns Tensors.
            send: With `keep`, the outputs to return as arrays all the same.
            send_grads: Likewise, the inputs of a graph whose gradients to return as arrays.
            parameters: The values of the attributes that are a `Parameter`.
            donate: Inputs that are Tensors, to free if the call succeeds. The results may then
                take their memory.
            device: "auto" (the default), "cpu", "gpu" or "gpu:N".
            allow_tf32: Lets a GPU run f32 convolutions and products with 10-bit mantissas.
            timeout: Seconds until the call fails with DEADLINE_EXCEEDED.
            traceparent: The W3C trace context that the server's spans continue.
        """
        request = self._request()
        request.run(target, inputs, attrs, **options)
        return self._call(request)

    def submit(
        self,
        target: Target,
        inputs: Operands = (),
        attrs: Attributes | None = None,
        **options: Unpack[RunOptions],
    ) -> Future[Result]:
        """As `run`, but returns a Future, whose `cancel()` also stops the work on the server.

        It copies the arrays, and blocks while the session has as many requests as the server
        allows. Arguments that cannot be sent raise here; other failures come through the Future.
        """
        request = self._request(snapshot=True)
        request.run(target, inputs, attrs, **options)
        return self._connection.submit(request)

    async def run_async(
        self,
        target: Target,
        inputs: Operands = (),
        attrs: Attributes | None = None,
        **options: Unpack[RunOptions],
    ) -> Result:
        """As `run`, for asyncio: it never waits for a server on the event loop's thread.

        Cancelling the awaiting task also stops the work on the server. The arrays must not change
        until it returns.
        """
        request = self._request()
        request.run(target, inputs, attrs, **options)
        result: Result = await self._connection.call_async(request)
        return result

    def validate(
        self,
        target: Target,
        inputs: Operands = (),
        attrs: Attributes | None = None,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Checks a run without sending any elements. Its results are TensorSpecs; inputs may be."""
        request = self._request()
        request.validate_only()
        request.run(target, inputs, attrs, **options)
        return self._call(request)

    def put(self, array: Any, *, device: str = "auto", timeout: float | None = None) -> Tensor:
        """Makes an array resident on the server. "auto" means the host's memory."""
        return self.put_many([array], device=device, timeout=timeout)[0]

    def put_many(
        self, arrays: Iterable[Any], *, device: str = "auto", timeout: float | None = None
    ) -> list[Tensor]:
        """Makes several arrays resident, in one request."""
        request = self._request()
        request.timeout = timeout
        request.put(arrays, device)
        return list(self._call(request).outputs)

    def fetch(self, tensors: Iterable[Tensor], *, timeout: float | None = None) -> list[Array]:
        """Reads several Tensors into new arrays, in one request."""
        request = self._request()
        request.timeout = timeout
        request.fetch(tensors)
        return list(self._call(request).outputs)

    def define(self, graph: Graph, *, timeout: float | None = None) -> DefinedGraph:
        """Sends a graph once, to be run many times."""
        self._connection.check_usable()
        defined = DefinedGraph(self, graph.message)
        definition = defined.definition()
        definition.timeout = timeout
        defined.adopt(self._connection.call(definition))
        return defined

    def on_draining(self, callback: Callable[[], object]) -> None:
        """Has `callback()` called before the client lets go of its Tensors, so it can fetch them.

        That is on a background thread when their server begins to shut down, and in `close`. Until
        the callbacks return, the Tensors work and new ones join them. Then they are lost, and new
        ones go to another server.
        """
        self._connection.on_draining(callback)

    @property
    def is_closed(self) -> bool:
        """True from the start of `close`, so also in the callbacks that it runs."""
        return self._connection.is_closing

    def describe(self) -> pb.DescribeResponse:
        """The server's version, ops, devices and limits."""
        return self._connection.describe()

    def close(self) -> None:
        """Ends the session, which frees its Tensors. Unfinished calls fail with CANCELLED."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, *, snapshot: bool = False) -> Request:
        self._connection.check_usable()
        return Request(self, snapshot=snapshot)

    def _call(self, request: Request) -> Result:
        result: Result = self._connection.call(request)
        return result
