"""Lowers ATen ops to server ops. Importing a family's module fills the table."""

from opwire.torch._aten import (  # noqa: F401
    activation,
    arithmetic,
    fused,
    indexing,
    movement,
    normalization,
    optimizers,
    product,
    reduction,
    sampling,
    window,
)
