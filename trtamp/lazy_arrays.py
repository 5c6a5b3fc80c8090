"""Arrays that are read a few rows at a time: from .npy and .npz files, or made from other such arrays."""

from __future__ import annotations

import bisect
import itertools
import math
import tokenize
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from trtamp.errors import InputError, TrtampError, one_line
from trtamp.files import reading

MAX_READ_BYTES = 2**33
MAX_EXPANSION = 100
"""How many times its own size an archive may hold, once that is over MAX_READ_BYTES."""

Read = Callable[[int, int], np.ndarray]
"""Gives the rows from one index up to another. Calls must move forward."""


class LazyArray(ABC):
    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def reader(self) -> AbstractContextManager[Read]: ...

    def whole(self) -> np.ndarray:
        with self.reader() as read:
            return read(0, len(self))


Array = np.ndarray | LazyArray


def reader_of(array: Array) -> AbstractContextManager[Read]:
    return nullcontext(lambda start, stop: array[start:stop]) if isinstance(array, np.ndarray) else array.reader()


def whole(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.whole()


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    start: int
    """Where the values begin in their file."""

    @classmethod
    def read(cls, stream: IO[bytes], size: int, origin: object) -> Header:
        """Raises ValueError unless a stream of `size` bytes can hold what it declares."""
        parse = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        try:
            header = cls(*parse(stream), stream.tell())
        except (SyntaxError, TypeError, tokenize.TokenError) as error:
            raise ValueError("its header is damaged") from error
        if header.dtype.hasobject:
            raise InputError(
                f"'{origin}' holds pickled Python objects, which trtamp never loads. Save one numeric array per input "
                "with numpy.savez."
            )
        possible = all(0 <= each < 2**62 for each in header.shape)
        if not possible or header.start + math.prod(header.shape) * header.dtype.itemsize > size:
            raise ValueError(f"it declares {header.dtype} {list(header.shape)} and has {size:,} bytes")
        return header

    def values(self, stream: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        data = stream.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape, order="F" if self.fortran else "C")


class StoredArray(LazyArray):
    """One array of a file. `member` is its name in an archive. `owner` is kept alive, and so is its file."""

    def __init__(self, path: Path, header: Header, member: str | None = None, owner: object = None) -> None:
        self._path, self._header, self._member, self._owner = path, header, member, owner
        self.shape, self.dtype = header.shape, header.dtype
        self._offset = 0

    def whole(self) -> np.ndarray:
        with self._opened() as (stream, offset):
            return self._read(stream, offset, 0, self.shape)

    @contextmanager
    def reader(self) -> Iterator[Read]:
        with reader_of(self.whole()) if self._header.fortran else self._row_reader() as read:
            yield read

    @contextmanager
    def _row_reader(self) -> Iterator[Read]:
        with self._opened() as (stream, offset):
            yield lambda start, stop: self._read(stream, offset, start, (min(stop, len(self)) - start, *self.shape[1:]))

    def _read(self, stream: IO[bytes], offset: int, row: int, shape: tuple[int, ...]) -> np.ndarray:
        require_readable(math.prod(shape) * self.dtype.itemsize, f"'{self._path}'")
        with _decoding(self._path):
            stream.seek(offset + self._header.start + row * math.prod(self.shape[1:]) * self.dtype.itemsize)
            return self._header.values(stream, shape)

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], int]]:
        """A stream, and where the array's header starts in it.

        Seeking in an archive reads all that it passes. So once a pass has checked the CRC, the file is read directly.
        """
        with ExitStack() as stack:
            with _decoding(self._path):
                file = stack.enter_context(open(self._path, "rb"))
                if self._member is not None and not self._offset:
                    archive = stack.enter_context(zipfile.ZipFile(file))
                    member, stream = archive.getinfo(self._member), stack.enter_context(archive.open(self._member))
                    start = file.tell()
                else:
                    member = None
            if member is None:
                yield file, self._offset
                return
            yield stream, 0
            if member.compress_type == zipfile.ZIP_STORED and stream.tell() == member.file_size:
                self._offset = start


class OneRow(LazyArray):
    """An array with a new first axis."""

    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, (1, *array.shape), array.dtype

    def reader(self) -> AbstractContextManager[Read]:
        return reader_of(whole(self._array)[None])


class Converted(LazyArray):
    """An array whose rows pass through a function that keeps their shape."""

    def __init__(self, array: Array, dtype: np.dtype, convert: Callable[[np.ndarray], np.ndarray]) -> None:
        self._array, self._convert, self.shape, self.dtype = array, convert, array.shape, dtype

    @contextmanager
    def reader(self) -> Iterator[Read]:
        with reader_of(self._array) as read:
            yield lambda start, stop: self._convert(read(start, stop))


class Chain(LazyArray):
    """Arrays of one type and row shape, end to end. Only those whose rows are asked for are opened."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]
        self.shape, self.dtype = (self._starts[-1], *parts[0].shape[1:]), parts[0].dtype

    @contextmanager
    def reader(self) -> Iterator[Read]:
        current: dict[int, Read] = {}

        def read(start: int, stop: int) -> np.ndarray:
            pieces = []
            while start < min(stop, len(self)):
                index = bisect.bisect_right(self._starts, start) - 1
                if index not in current:
                    stack.close()
                    current.clear()
                    current[index] = stack.enter_context(reader_of(self._parts[index]))
                pieces.append(current[index](start - self._starts[index], stop - self._starts[index]))
                start = self._starts[index + 1]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        with ExitStack() as stack:
            yield read


def require_readable(size: int, what: str) -> None:
    if size > MAX_READ_BYTES:
        raise InputError(f"{what} needs {size:,} bytes at once, past the limit of 8 GiB. Use smaller samples.")


def open_arrays(path: Path) -> dict[str, StoredArray] | StoredArray:
    """The arrays of a .npz file by name, or the one array of a .npy file."""
    with _decoding(path), open(path, "rb") as file:
        size, is_single = path.stat().st_size, file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
        file.seek(0)
        if is_single:
            return StoredArray(path, Header.read(file, size, path))
        archive, arrays = zipfile.ZipFile(file), {}
        members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
        if (expanded := sum(each.file_size for each in members)) > max(MAX_READ_BYTES, MAX_EXPANSION * size):
            raise InputError(
                f"'{path}' expands from {size:,} to {expanded:,} bytes, past the limit of 8 GiB and {MAX_EXPANSION} "
                "times its size. If it is sound, save it uncompressed with numpy.savez."
            )
        for member in members:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the rest expand in one piece
                raise ValueError("it is compressed in a way that NumPy does not use")
            with archive.open(member) as stream:
                header = Header.read(stream, member.file_size, path)
            arrays[member.filename.removesuffix(".npy")] = StoredArray(path, header, member.filename)
    return arrays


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
