"""The one signature of a pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field

from trtamp.graph.model import Model
from trtamp.numerics import Precision


@dataclass(frozen=True)
class Context:
    """What a pass may know about the compile."""

    types: Collection[Precision] = ()
    """The formats that the plan may use."""
    spare: Container[str] = ()
    """Names of nodes that must stay what they are."""
    newest_opset: int | None = None
    keep_plugins: bool = False
    notes: list[str] = field(default_factory=list)
    """Where a pass says what the user should know."""


Rewrite = Callable[[Model, Context], int]
"""Edits a model in place, keeps its values, and returns how many changes it made."""
