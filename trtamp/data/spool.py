"""A list of named arrays kept on disk, so that it can be read many times in constant memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from trtamp.data.arrays import Header, StoredArray
from trtamp.files import Scratch, writing


class Spool:
    def __init__(self) -> None:
        self._scratch = Scratch()
        self._path = self._scratch.path / "arrays"
        self._names: list[tuple[str, ...]] = []
        self.nbytes = 0

    def append(self, arrays: Mapping[str, np.ndarray]) -> dict[str, StoredArray]:
        """Returns the stored copies, which keep the file alive."""
        stored = {}
        with writing(self._path), open(self._path, "ab") as file:
            for name, value in arrays.items():
                array = np.asarray(value, order="C")
                np.save(file, array, allow_pickle=False)
                header = Header(array.shape, False, array.dtype, file.tell() - array.nbytes)
                stored[name] = StoredArray(self._path, header, owner=self._scratch)
            self.nbytes = file.tell()
        names = tuple(arrays)
        self._names.append(self._names[-1] if self._names[-1:] == [names] else names)
        return stored

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        if not self._names:
            return
        with open(self._path, "rb") as file:
            for names in self._names:
                yield {name: np.load(file, allow_pickle=False) for name in names}
