"""One step of a conversion, and what running it did."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trtamp.artifacts.document import Record
from trtamp.graph.model import Model


class Case(NamedTuple):
    """Inputs, and the outputs that they should give. An output that is left out is not compared."""

    feed: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Conversion:
    name: str
    edit: Callable[..., Any]
    """Changes the `Model` that it is given, and may return how many changes it made."""
    keeps_values: bool = True
    """If so, it is checked on data, and undone if it changes the outputs."""
    operator: str | None = None
    """If set, `edit` also takes the names of such nodes to leave alone, and only those at fault are undone."""
    adapt: Callable[[Model, Model, Sequence[Case]], list[Case]] | None = None
    """For a change of interface: turns cases for the model before it into cases for the model after it."""
    miniature: Conversion | None = None
    """Checked in its place where `adapt` gives no cases, because they would be too large."""


class Step(Record):
    name: str
    changes: int | None
    """None if the edit does not count them."""
    largest_error: float | None = None
    """In any output. None if the step changes values on purpose, or nothing could be run."""
    declined: tuple[str, ...] = ()
    """What was undone, and why."""
