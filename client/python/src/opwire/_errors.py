"""The exception that every failed call raises."""

import grpc

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Error(Exception):
    """A call failed. `code` is the kind of failure, and `message` names its cause.

    `request_id` is as in the server's logs and traces, or empty if no request was sent.
    """

    def __init__(self, code: grpc.StatusCode, message: str, request_id: str = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.request_id = request_id

    def __str__(self) -> str:
        request = f" (request {self.request_id})" if self.request_id else ""
        return f"{self.code.name}: {self.message}{request}"


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)


def lost(noun: str, cause: Error) -> Error:
    return Error(
        grpc.StatusCode.NOT_FOUND, f"this {noun} was lost when its session ended ({cause})"
    )


def from_status(code: int, message: str) -> Error:
    return Error(_CODES.get(code, grpc.StatusCode.UNKNOWN), message)
