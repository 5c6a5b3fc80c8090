"""A list of named arrays kept on disk, so that it can be read many times in constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from trtamp.files import Scratch, writing
from trtamp.graph.external_data import raw_bytes
from trtamp.lazy_arrays import Header, StoredArray


class Spool:
    """The file has bare values. NumPy's headers are slow to parse, and some releases of Python cannot in threads."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._path = self._scratch.path / "arrays"
        self._layouts: list[tuple[tuple[str, tuple[int, ...], np.dtype], ...]] = []
        self.nbytes = 0

    def append(self, arrays: Mapping[str, np.ndarray]) -> dict[str, StoredArray]:
        """Returns the stored copies, which keep the file alive."""
        stored = {}
        with writing(self._path), open(self._path, "ab") as file:
            for name, array in arrays.items():
                header = Header(array.shape, False, array.dtype, file.tell())
                stored[name] = StoredArray(self._path, header, owner=self._scratch)
                file.write(raw_bytes(array).data)
            self.nbytes = file.tell()
        layout = tuple((name, each.shape, each.dtype) for name, each in stored.items())
        self._layouts.append(self._layouts[-1] if self._layouts[-1:] == [layout] else layout)
        return stored

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        if not self._layouts:
            return
        with open(self._path, "rb") as file:
            for layout in self._layouts:
                yield {name: np.fromfile(file, dtype, math.prod(shape)).reshape(shape) for name, shape, dtype in layout}
