"""What is known about the user's samples besides their values: their places, names and classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trtamp.data.batch_layout import Table

LABEL_NAMES = ("label", "labels", "class", "class_id", "target", "y")


@dataclass(frozen=True)
class Catalog:
    """Everything is indexed by position in the whole data, whether or not that sample was drawn."""

    total: int | None
    """None for an iterable that was not read to its end."""
    name: Callable[[int], str] = "sample {}".format
    places: np.ndarray | None = None
    """The positions of the samples in the tables, where those hold only some."""
    files: Sequence[str] = ()
    """Where each sample is one file: its path in the folder."""
    classes: Mapping[str, Sequence[str] | np.ndarray] = field(default_factory=dict)
    """What may be each sample's class, by where that stands: "column", "folders" or "filenames"."""
    unordered: str | None = None
    """Why a plain list of labels cannot be matched with these samples, if it cannot."""
    decoded: bool = False
    """Whether they were images, audio or text."""


class Contents(NamedTuple):
    tables: Sequence[Table]
    catalog: Catalog


def evenly(total: int, wanted: int | None) -> np.ndarray:
    """Up to `wanted` indices, equally far apart."""
    wanted = total if wanted is None else min(total, wanted)
    return np.arange(wanted) * total // max(wanted, 1)


def stratified(total: int, wanted: int | None) -> np.ndarray:
    """Up to `wanted` indices, one from each equal stretch: data is often sorted by class, or takes classes in turn."""
    starts = evenly(total, wanted)
    return starts + np.random.RandomState(0).randint(np.diff(starts, append=total)) if len(starts) else starts
