"""Ops that are written in terms of others. Importing a family's module fills the table."""

from opwire.torch._decompositions import fused, ordering, others, selection  # noqa: F401
