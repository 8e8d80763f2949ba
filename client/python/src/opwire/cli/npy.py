"""Reads .npy and .npz files and writes .npy files, whose format has no name for bfloat16."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from opwire._arrays import Array, bfloat16, wire_type
from opwire._errors import invalid


class NpyFiles:
    """With `bf16`, reads two-byte integers and raw pairs of bytes as bfloat16."""

    def __init__(self, *, bf16: bool) -> None:
        self._bf16 = bf16
        self._bf16_stored_as: np.dtype[Any] | None = None

    def load(self, paths: Sequence[Path]) -> list[Array]:
        """An .npz file gives all of its arrays, in the order in which they were saved."""
        return [self._convert(array, path) for path in paths for array in _read_arrays(path)]

    def check_bf16_was_read(self) -> None:
        if self._bf16 and self._bf16_stored_as is None:
            raise invalid(
                "--dtype bf16 is for files that hold bf16 as uint16 or two raw bytes, and none of "
                "these does; it converts nothing, but the cast op does"
            )

    def save(self, path: Path, array: Array) -> None:
        """Stores bfloat16 the way that the inputs did."""
        if array.dtype == bfloat16:
            array = array.view(np.uint16 if self._bf16_stored_as is None else self._bf16_stored_as)
        np.save(path, array)

    def _convert(self, array: Array, path: Path) -> Array:
        bf16_kinds = "uiV" if self._bf16 else "uV"
        if array.itemsize == 2 and array.dtype.kind in bf16_kinds and array.dtype.names is None:
            if not self._bf16:
                raise invalid(f"{path} holds {array.dtype}; if that is bf16, add --dtype bf16")
            stored_as = array.dtype.newbyteorder("=")
            if self._bf16_stored_as is None:
                self._bf16_stored_as = stored_as
            return array.astype(stored_as, copy=False).view(bfloat16)
        wire_type(array.dtype, str(path))  # Refuses other types here, where the file has a name.
        return array


def _read_arrays(path: Path) -> list[Array]:
    with path.open("rb") as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        try:
            if not is_archive:
                return [_read_array(file)]
            with zipfile.ZipFile(file) as archive:
                return [_read_array(archive.open(member)) for member in archive.infolist()]
        # NumPy's header parser and the decompressors raise many unrelated types.
        except Exception as error:
            raise invalid(
                f"{path} is not arrays of numbers as numpy.save or numpy.savez writes them: {error}"
            ) from error


def _read_array(file: IO[bytes]) -> Array:
    array: Array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):
        raise ValueError("more data follows its first array; save several with numpy.savez")
    return array
