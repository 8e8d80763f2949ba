"""What a call returns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from opwire._errors import invalid
from opwire._options import BackwardOptions, Operands, RunOptions
from opwire._resident import SavedPass, Tensor, TensorClient

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ResultClient(TensorClient, Protocol):
    """The methods of `Client` that a Result and its Tensors call."""

    def run(self, target: SavedPass, **options: Unpack[RunOptions]) -> Result: ...

    def submit(self, target: SavedPass, **options: Unpack[RunOptions]) -> Future[Result]: ...


class Timing(NamedTuple):
    """Where a request's time went on the server, in seconds."""

    receive: float
    plan: float
    queue: float
    compute: float


class Values(list[Any]):
    """A list of results. A graph's names index it too."""

    def __init__(self, values: Iterable[Any] = (), names: Sequence[str] = ()) -> None:
        super().__init__(values)
        self.names = names

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self.names:
                raise KeyError(f"no result is named {key!r}; the names are {list(self.names)}")
            key = self.names.index(key)
        return super().__getitem__(key)


@dataclass(eq=False)
class Result:
    """The results of a run: NumPy arrays, or Tensors for those that were kept."""

    outputs: Values
    grads: Values
    """Empty unless gradients were asked for; then one for each input, None if not computed."""
    device: str
    kernels: list[str]
    timing: Timing
    request_id: str
    """As in the server's logs and traces."""
    _saved: SavedPass | None = field(default=None, repr=False)
    _client: ResultClient | None = field(default=None, repr=False)
    """Set with `_saved` only, so that plain arrays do not keep a Client alive."""

    def backward(self, output_grads: Operands, **options: Unpack[BackwardOptions]) -> Result:
        """Runs the backward half of a run made with `save`. Its result has only `grads`."""
        client, saved = self._get_saved_pass()
        return client.run(saved, output_grads=output_grads, **options)

    def submit_backward(
        self, output_grads: Operands, **options: Unpack[BackwardOptions]
    ) -> Future[Result]:
        """As `backward`, but returns a Future."""
        client, saved = self._get_saved_pass()
        return client.submit(saved, output_grads=output_grads, **options)

    def free(self) -> None:
        """Frees the kept results and the saved forward pass now, rather than when collected."""
        for value in (*self.outputs, *self.grads, self._saved):
            if isinstance(value, (Tensor, SavedPass)):
                value.free()

    def _get_saved_pass(self) -> tuple[ResultClient, SavedPass]:
        if self._client is None or self._saved is None:
            raise invalid("backward() needs the result of a run made with save=True")
        return self._client, self._saved
