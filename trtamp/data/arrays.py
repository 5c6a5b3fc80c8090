"""Arrays in .npy and .npz files, read a few rows at a time."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from trtamp.errors import InputError, TrtampError, one_line
from trtamp.files import reading

MAX_READ_BYTES = 2**33


class StoredArray:
    """One array of a file. `member` is its name in an archive, or None in a .npy file."""

    def __init__(self, path: Path, member: str | None) -> None:
        self._path, self._member = path, member
        with self._opened():
            pass

    def __len__(self) -> int:
        return self.shape[0]

    def whole(self) -> np.ndarray:
        with self._opened() as stream:
            return self._read(stream, self.shape)

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        if self._fortran:  # its rows are not contiguous
            whole = self.whole()
            yield from (whole[start : start + rows] for start in range(0, len(self), rows))
            return
        with self._opened() as stream:
            for start in range(0, len(self), rows):
                yield self._read(stream, (min(rows, len(self) - start), *self.shape[1:]))

    def _read(self, stream: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if size > MAX_READ_BYTES:
            raise InputError(
                f"'{self._path}' needs {size:,} bytes at once, past the limit of 8 GiB. Use smaller samples."
            )
        return np.frombuffer(stream.read(size), self.dtype).reshape(shape, order="F" if self._fortran else "C")

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _decoding(self._path), ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(open(self._path, "rb"))
            if self._member is not None:
                stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(self._member))
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = read_header(stream)
            if self.dtype.hasobject:
                raise InputError(
                    f"'{self._path}' holds pickled Python objects, which trtamp never loads. Save one numeric array "
                    "per input with numpy.savez."
                )
            yield stream


def open_arrays(path: Path) -> dict[str, StoredArray] | StoredArray:
    """The arrays of a .npz file by name, or the one array of a .npy file."""
    with _decoding(path):
        with open(path, "rb") as file:
            if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                return StoredArray(path, None)
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
    return {member.removesuffix(".npy"): StoredArray(path, member) for member in members}


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    with reading(path, "data"):
        try:
            yield
        except TrtampError:
            raise
        except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"'{path}' is not a whole .npz or .npy file: {one_line(error, 200)}. Save the data again with "
                "numpy.savez, one array per model input."
            ) from error
