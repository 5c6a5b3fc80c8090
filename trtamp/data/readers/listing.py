"""The files of a folder, in one fixed order."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtamp.data.catalog import Catalog
from trtamp.files import reading

_DIGITS = re.compile(r"(\d+)")


@dataclass(frozen=True)
class Listing:
    root: Path
    names: Sequence[str]
    """Paths from the root, with forward slashes."""
    ordered: bool = False
    """Whether the order is the user's own."""

    @classmethod
    def of_folder(cls, root: Path) -> Listing:
        """Links are followed. Hidden files, and the copies that macOS adds to archives, are left out."""
        names, waiting = [], [("", frozenset[str]())]
        while waiting:
            prefix, above = waiting.pop()
            if (real := os.path.realpath(root / prefix)) in above:
                continue
            with reading(root / prefix, "folder"), os.scandir(root / prefix) as entries:
                for entry in (each for each in entries if not each.name.startswith((".", "__MACOSX"))):
                    if entry.is_dir():
                        waiting.append((f"{prefix}{entry.name}/", above | {real}))
                    elif entry.is_file() or not os.path.exists(entry):  # a broken link must not pass unnoticed
                        names.append(prefix + entry.name)
        return cls(root, sorted(names, key=_natural))

    def only(self, suffixes: Collection[str]) -> Listing:
        return Listing(self.root, [name for name in self.names if suffix_of(name) in suffixes], self.ordered)

    def catalog(self, places: np.ndarray) -> Catalog:
        """Where each file is one sample, and those at `places` have been decoded."""
        names = self.names
        classes = {"folders": list(map(folder_of, names)), "filenames": list(map(stem_of, names))}
        return Catalog(len(names), names.__getitem__, places, names, classes, self.unordered, decoded=True)

    @property
    def unordered(self) -> str | None:
        if self.ordered or _rising(self.names) or _rising(name.split("/") for name in self.names):
            return None
        return "the files' order depends on the program that lists them"


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def stem_of(name: str) -> str:
    return os.path.splitext(name.rpartition("/")[2])[0]


def _natural(name: str) -> list[str | int]:
    """2.npy comes before 10.npy."""
    parts = _DIGITS.split(name.replace("/", "\0"))
    return [*(int(part) if index % 2 else part for index, part in enumerate(parts)), -1, name]


def _rising(keys: Iterable[str] | Iterable[list[str]]) -> bool:
    given: list = list(keys)
    return given == sorted(given)
