"""The device's random generator: a seed, and a count of the ops that have drawn from it."""

import contextvars

import torch

from opwire.torch._lazy.values import CPU, Value

uses_cpu_generator = contextvars.ContextVar("uses_cpu_generator", default=False)
"""Set within a remote module, whose random numbers are those that the CPU would draw."""


class Generator:
    """Guarded by the recorder's lock."""

    def __init__(self) -> None:
        self.reseed(torch.initial_seed())

    def reseed(self, seed: int) -> None:
        self.seed = (int(seed) + (1 << 63)) % (1 << 64) - (1 << 63)
        self.offset = 0

    def get_state(self) -> torch.Tensor:
        return torch.tensor([self.seed, self.offset], device=CPU).view(torch.uint8)

    def set_state(self, state: torch.Tensor) -> None:
        self.seed, self.offset = state.cpu().contiguous().view(torch.int64).tolist()

    def take_state(self, source: torch.Generator | None = None) -> Value:
        """The state for one op. A CPU generator, if given, supplies it instead."""
        if source is None:
            state = torch.tensor([self.seed, self.offset], device=CPU)
            self.offset += 1
        else:
            state = torch.empty(2, dtype=torch.int64, device=CPU).random_(generator=source)
        value = Value.from_host(state)
        value.is_random_state = source is None
        return value


generator = Generator()
