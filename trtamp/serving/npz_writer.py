"""Gathers the outputs of many calls on disk, and writes them as a .npz file with one row for each sample."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from trtamp.errors import InputError
from trtamp.graph.external_data import raw_bytes
from trtamp.numerics import FP32

Shape = tuple[int, ...]


class _Call(NamedTuple):
    shape: Shape
    sent: int
    real: int
    """The samples after these only filled the batch."""


class Rows:
    """One output. Whether its first axis is the batch is known only once every call is in."""

    def __init__(self, name: str, dtype: np.dtype, spool: Path) -> None:
        self.name, self._spool = name, spool
        self._dtype = dtype if dtype.isbuiltin == 1 else FP32  # .npy has no BF16 or FP8
        self._calls: list[_Call] = []
        self._repeats: list[int] = []
        self._pending: list[np.ndarray] = []
        self._pending_bytes = 0

    def append(self, array: np.ndarray, sent: int, real: int) -> None:
        if self._calls[-1:] != [call := _Call(array.shape, sent, real)]:
            self._calls.append(call)
            self._repeats.append(0)
        self._repeats[-1] += 1
        self._pending.append(raw_bytes(array.astype(self._dtype, copy=False)))
        self._pending_bytes += array.nbytes + 256
        if self._pending_bytes > 2**20:
            self._flush()

    def write(self, archive: zipfile.ZipFile, sizes_name: str) -> list[str]:
        """Rows of different sizes are padded with zeros, and the sizes go under `sizes_name`. Returns notes."""
        self._flush()
        notes, split = [], all(each.shape[:1] == (each.sent,) for each in self._calls)
        if not split and any(each.real < each.sent for each in self._calls):
            raise InputError(
                f"The output {self.name!r} has no row for each sample, so the repeats that fill the last batch would "
                f"change it. Give a multiple of {self._calls[-1].sent} samples."
            )
        if not split and any(each.sent > 1 for each in self._calls):
            notes.append(f"{self.name!r} has no batch axis, so it has one row for each batch.")
        shapes = [each.shape[split:] for each in self._calls]
        counts = [(each.real if split else 1) * n for each, n in zip(self._calls, self._repeats, strict=True)]
        if len(set(map(len, shapes))) > 1:
            raise InputError(f"The number of axes of {self.name!r} changes with the sample. Run such samples apart.")
        largest = tuple(map(max, zip(*shapes, strict=True)))
        with _member(archive, self.name, self._dtype, (sum(counts), *largest)) as member:
            for block in self._blocks(split):
                if block.shape[1:] != largest:
                    block = np.pad(
                        block, [(0, 0), *((0, a - b) for a, b in zip(largest, block.shape[1:], strict=True))]
                    )
                member.write(raw_bytes(block).data)
        self._spool.unlink()
        if len(set(shapes)) > 1:
            write_array(archive, sizes_name, np.array(shapes, np.int64).repeat(counts, 0))
            notes.append(f"The rows of {self.name!r} differ in size and are padded with zeros; see {sizes_name!r}.")
        return notes

    def _blocks(self, split: bool) -> Iterator[np.ndarray]:
        with open(self._spool, "rb") as file:
            for call, repeats in zip(self._calls, self._repeats, strict=True):
                size = math.prod(call.shape) * self._dtype.itemsize
                step = max(1, 2**20 // max(size, 1))
                for count in (min(step, repeats - start) for start in range(0, repeats, step)):
                    block = np.frombuffer(file.read(count * size), self._dtype).reshape(count, *call.shape)
                    yield block[:, : call.real].reshape(count * call.real, *call.shape[1:]) if split else block

    def _flush(self) -> None:
        with open(self._spool, "ab") as file:
            file.writelines(each.data for each in self._pending)
        self._pending, self._pending_bytes = [], 0


def write_array(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    with _member(archive, name, array.dtype, array.shape) as member:
        member.write(array.tobytes())


def unused(name: str, taken: Mapping[str, object]) -> str:
    return unused(f"{name}_", taken) if name in taken else name


def _member(archive: zipfile.ZipFile, name: str, dtype: np.dtype, shape: Shape) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    npy.write_array_header_1_0(member, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    return member
