"""The one interface of a metric."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trtamp.artifacts.verification import Measure, decibels
from trtamp.verification.chunks import Chunk
from trtamp.verification.survey import Survey

Part = dict[str, np.ndarray]
"""What a metric keeps of one chunk."""


class Check(NamedTuple):
    """A loss, and how much of it is allowed."""

    name: str
    loss: float
    budgets: float
    """The loss may be this many times the share of the score that may be lost, which is 1% by default."""
    power: int = 2
    """Of the loss, that grows as the error's energy does. 0 if it is that energy over the signal's, shown in dB."""

    def measure(self, task: str, budget: float) -> Measure:
        allowed = self.budgets * budget
        value, floor = (1 - each if self.power else decibels(1, each) for each in (self.loss, allowed))
        ratio = round(min(max(self.loss, 0) / allowed, 1e15), 9) ** (self.power or 1)
        return Measure(task=task, name=self.name, value=value, floor=floor, excess=ratio)


@dataclass(frozen=True)
class Finding:
    checks: Sequence[Check] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Of `OutputErrors`."""
    by_sample: np.ndarray | None = None
    """Each sample's error, as a share of its signal."""


class Metric(ABC):
    """Measures some outputs for one task. It keeps nothing between calls, so one serves every plan and every split."""

    task: ClassVar[str]
    outputs: Sequence[str]
    certain = False
    """The outputs surely are for this task, so the floors on their plain values are only a backstop."""
    unordered: Collection[str] = ()
    """Outputs whose rows may come in another order or number."""
    has_sparse_evidence = False
    """A few samples hold most of it, and `interest` finds them."""
    has_one_unit = False
    """All of an output's values are the same kind of quantity, so a small channel needs no floor of its own."""
    is_relative = False
    """Only differences between samples matter, so one whose values lie near zero is not a quiet one."""
    lack: str | None = None
    """What the data would need to have for this metric to show anything."""

    @classmethod
    @abstractmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterable[Metric]:
        """For those of these outputs that it fits. If the user has `told` it so, for all that it can read."""

    @abstractmethod
    def observe(self, chunk: Chunk) -> Part:
        """The candidate's outputs are finite where FP32's are, and of the same shape unless they are `unordered`."""

    @abstractmethod
    def conclude(self, parts: Sequence[Part]) -> Mapping[str, Finding]: ...

    def interest(self, chunk: Chunk) -> np.ndarray:
        """How much evidence each sample holds."""
        return np.ones(len(chunk.positions))


def total(parts: Sequence[Part], key: str) -> Any:
    return sum(part[key] for part in parts if key in part)


def joined(parts: Sequence[Part], key: str) -> np.ndarray:
    return np.concatenate([part[key] for part in parts if key in part] or [np.zeros(0)])
