"""Encodes attribute values. What they mean is the server's business."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opwire._errors import invalid
from opwire.v1 import opwire_pb2 as pb

Attributes: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Parameter:
    """In place of an attribute's value: that element of each call's `parameters`."""

    index: int


def encode_attributes(attrs: Attributes, target: pb.Run | pb.Node) -> None:
    for name, value in attrs.items():
        encode_attribute(value, target.attrs[name], f"attribute {name!r}")


def encode_attribute(value: Any, attribute: pb.Attribute, label: str) -> None:
    try:
        _encode(_plain(value), attribute)
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid(
            f"{label} is {value!r}; it must be a boolean, a 64-bit number, a "
            "string, a list of numbers or a list of lists of whole numbers"
        ) from error


def _plain(value: Any) -> Any:
    """The same value in Python's own scalars and lists."""
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if isinstance(value, (int, float, str, bytes)) or not isinstance(value, Sequence):
        return value
    return [_plain(item) for item in value]


def _encode(value: Any, attribute: pb.Attribute) -> None:
    if isinstance(value, bool):
        attribute.bool_value = value
    elif isinstance(value, int):
        attribute.int_value = value
    elif isinstance(value, float):
        attribute.float_value = value
    elif isinstance(value, str):
        attribute.string_value = value
    elif isinstance(value, Parameter):
        attribute.parameter = value.index
    elif _is_list_of(value, int):
        attribute.ints.SetInParent()
        attribute.ints.values.extend(value)
    elif _is_list_of(value, int, float):
        attribute.floats.values.extend(value)
    elif _is_list_of(value, list) and all(_is_list_of(row, int) for row in value):
        for row in value:
            attribute.nested_ints.lists.add(values=row)
    else:
        raise TypeError(type(value))


def _is_list_of(value: Any, *types: type) -> bool:
    return isinstance(value, list) and all(type(item) in types for item in value)
