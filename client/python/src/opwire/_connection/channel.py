"""Opens gRPC channels."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import grpc

from opwire._connection.access import Access
from opwire._connection.address import Address, Resolver
from opwire._errors import Error
from opwire.v1 import opwire_pb2 as pb

_OPTIONS = (
    # A shared subchannel would make a new session wait out an old one's reconnection backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # Pings find a server that has vanished without closing its socket.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Left to its probes, gRPC starts with a small window and small frames, and keeps resizing them.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.http2.max_frame_size", 2 << 20),
    # The retry layer would buffer what a stream sends.
    ("grpc.enable_retries", 0),
    # An http_proxy meant for the web would otherwise capture even loopback addresses.
    ("grpc.enable_http_proxy", 0),
)
# grpc.aio reports this in place of the stream's status if a write is the first to fail.
_AIO_WRITE_FAILURE = "Internal error from Core"
# gRPC has no status code of its own for an HTTP/2 stream reset.
_STREAM_RESET = re.compile("RST_STREAM|Stream removed")
_RESET_HINT = "perhaps by a proxy's size limit or timeout"


@dataclass(frozen=True)
class ChannelConfig:
    """The arguments of one channel, and the metadata of its calls."""

    target: str
    options: list[tuple[str, int | str]]
    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str], ...] = field(repr=False)

    def open_channel(self) -> grpc.Channel:
        if self.credentials is None:
            return grpc.insecure_channel(self.target, self.options)
        return grpc.secure_channel(self.target, self.credentials, self.options)

    def open_async_channel(self) -> grpc.aio.Channel:
        """The channel belongs to the running event loop."""
        if self.credentials is None:
            return grpc.aio.insecure_channel(self.target, self.options)
        return grpc.aio.secure_channel(self.target, self.credentials, self.options)


@dataclass(frozen=True)
class Settings:
    addresses: list[Address]
    access: Access
    connect_timeout: float
    resolver: Resolver
    resolve_interval: float

    def endpoints(self, address: Address) -> list[Endpoint]:
        """At least one. It blocks while it resolves a name."""
        try:
            targets = list(self.resolver(address.text)) if address.name else [address.text]
            if not targets:
                raise LookupError("it has no address")
        except Exception as error:
            message = f"cannot resolve {address.text}: {error}"
            raise Error(grpc.StatusCode.UNAVAILABLE, message) from None
        return [Endpoint(address, target, self) for target in targets]


@dataclass(frozen=True)
class Endpoint:
    """A server, and how to reach it."""

    address: Address
    target: str
    settings: Settings = field(compare=False)

    def load_channel_config(self) -> ChannelConfig:
        """Reads the token and TLS files, as they are now."""
        access = self.settings.access
        metadata = access.metadata(self.address.text, self.address.is_local)
        options: list[tuple[str, int | str]] = list(_OPTIONS)
        # A certificate, and a proxy's routes, are for the name rather than what it resolves to.
        if self.address.name and not access.tls_server_name:
            options.append(("grpc.default_authority", self.address.text))
        if not access.encrypted:
            return ChannelConfig(self.target, options, None, metadata)
        if name := access.tls_server_name or self.address.name:
            options.append(("grpc.ssl_target_name_override", name))
        return ChannelConfig(self.target, options, access.credentials(), metadata)

    def describe(self) -> pb.DescribeResponse:
        config, timeout = self.load_channel_config(), self.settings.connect_timeout
        with config.open_channel() as channel:
            describe: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            describe = channel.unary_unary("/opwire.v1.Opwire/Describe")
            try:
                reply = describe(b"", timeout=timeout, metadata=config.metadata)
            except grpc.RpcError as error:
                raise self.explain(error) from None
        return pb.DescribeResponse.FromString(reply)

    def unavailable(self, cause: str) -> Error:
        server = f"{self.address.text} ({self.target})" if self.address.name else self.target
        return Error(grpc.StatusCode.UNAVAILABLE, f"no opwire server answers at {server}: {cause}")

    def explain(self, error: grpc.RpcError) -> Error:
        """The Error for a failure of a whole call or stream."""
        code, details = error.code(), error.details() or "no details"
        if code.name == "INTERNAL" and details == _AIO_WRITE_FAILURE:
            return self.unavailable(
                "a write failed; the server stopped, or a proxy reset the stream"
            )
        if code.name in ("INTERNAL", "UNKNOWN") and _STREAM_RESET.search(details):
            return self.unavailable(f"the stream was reset, {_RESET_HINT} ({details})")
        if code.name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
            return Error(code, details)
        hint = self.settings.access.hint(details)
        return self.unavailable(f"{hint} ({details})" if hint else details)
