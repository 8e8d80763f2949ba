"""The protocol with no client library in the way."""

import contextlib
import queue

import grpc
import pytest

from opwire.v1 import opwire_pb2 as pb

EXECUTE = "/opwire.v1.Opwire/Execute"


def connect(server, credentials=None):
    """A connection of its own, and so a handshake of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    if credentials is None:
        return grpc.insecure_channel(server.address, options)
    return grpc.secure_channel(server.address, credentials, options)


def make_token(label):
    """Pads `label` to the shortest length that a server accepts."""
    return label.ljust(32, "0")


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def relu(*values):
    tensor = pb.Tensor(dtype=pb.F32, shape=[len(values)], values=values)
    return pb.ExecuteRequest(op="relu", inputs=[tensor])


def execute(channel, request=None, metadata=None):
    call = channel.unary_unary(EXECUTE, response_deserializer=pb.ExecuteResponse.FromString)
    request = relu(-1, 2) if request is None else request
    message = request if isinstance(request, bytes) else request.SerializeToString()
    return call(message, metadata=metadata, timeout=20)


def code_of(action):
    try:
        action()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value
    assert words in caught.value.details()


def held_open(first=()):
    """A request stream that stays open, and the queue that feeds it. None ends it."""
    messages = queue.Queue()
    for message in first:
        messages.put(message)
    return iter(messages.get, None), messages


class Session:
    def __init__(self, channel, metadata=None):
        requests, self._outgoing = held_open()
        call = channel.stream_stream(
            "/opwire.v1.Opwire/Session",
            pb.SessionRequest.SerializeToString,
            pb.SessionResponse.FromString,
        )
        self._stream = call(requests, metadata=metadata, timeout=60)
        self._stream.add_callback(lambda: self._outgoing.put(None))
        self.events = (event for message in self._stream for event in message.events)
        self.welcome = next(self.events).welcome
        self._last_id = 0

    def send(self, **fields):
        self._last_id += 1
        command = pb.Command(request=pb.Request(id=self._last_id, **fields))
        self._outgoing.put(pb.SessionRequest(commands=[command]))
        return self._last_id

    def chunk(self, request, data):
        command = pb.Command(chunk=pb.Chunk(request=request, data=data))
        self._outgoing.put(pb.SessionRequest(commands=[command]))

    def ask(self, **fields):
        self.send(**fields)
        return next(event.reply for event in self.events if event.HasField("reply"))

    def put(self, data=b"\1\2\3\4", **fields):
        tensor = pb.Tensor(dtype=pb.U8, shape=[len(data)], data=data)
        return self.ask(put=pb.Put(tensors=[tensor]), **fields)

    def close(self):
        self._stream.cancel()
