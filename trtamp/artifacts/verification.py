"""What a verification found, as the manifest stores it."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from trtamp.artifacts.document import Report

EXACT_DB = 200.0
"""Reported for an output with no error at all."""


def decibels(signal: float, noise: float) -> float:
    if not noise or not signal or not math.isfinite(noise):
        return -EXACT_DB if noise else EXACT_DB
    return float(np.clip(10 * (math.log10(signal) - math.log10(noise)), -EXACT_DB, EXACT_DB))


class Measure(Report):
    """One of the default tolerance's checks."""

    task: str
    name: str
    value: float
    floor: float
    excess: float
    """About how many times more error there is than the floor allows. Above 1 is a failure."""

    def __str__(self) -> str:
        return f"{self.name} is {self.value:.4g}, below {self.floor:.4g}"


class OutputErrors(Report):
    kind: Literal["scores", "dense scores", "values", "integers", "detections"]
    tasks: tuple[str, ...] = ()
    """What it was measured as, besides plain values."""
    broken: str | None = None
    """Why the output is wrong under any tolerance: it is missing, misshapen or not finite."""
    sqnr_db: float | None = None
    centred_db: float | None = None
    """SQNR with only what varies between samples as the signal."""
    weakest_group_db: float | None = None
    """The lowest SQNR among groups of channels that differ widely in size, if there are such."""
    cosine: float | None = None
    max_abs_error: float | None = None
    agreement: float | None = None
    """The share of unchanged answers: argmax over the class axis, integer values, or matched boxes."""
    agreement_at_least: float | None = None
    close_calls: float = 0.0
    """The share of changed answers that chance may explain, for an output that does not show its margins."""
    expected_agreement: float | None = None
    score_kept: float | None = None
    top1: tuple[float, float] | None = None
    """With labels: FP32's accuracy and the candidate's."""
    perplexity_rise: float | None = None
    saturates: bool = False
    """It is a mask whose scores mostly lie far from the threshold, where their error changes no answer."""
    task_noise: float | None = None
    """The error as its task weighs it, where that differs from the plain one."""
    measures: tuple[Measure, ...] = ()
    failures: tuple[str, ...] = ()

    @property
    def excess(self) -> float:
        return math.inf if self.broken else max((each.excess for each in self.measures), default=0.0)

    @property
    def noise(self) -> float:
        """The error as a share of the signal: a measure that adds up over independent causes."""
        if self.broken:
            return 1e6
        levels = [each for each in (self.centred_db, self.weakest_group_db) if each is not None]
        if levels and self.kind != "integers":
            return float(10 ** (-min(levels) / 10))
        return 0.0 if self.agreement is None else max(1 - self.agreement - self.close_calls, 0) ** 2


Origin = Literal["held-out", "calibration", "given", "generated"]


Method = Literal["simulated", "engine", "saved"]


class WorstSample(Report):
    position: int
    sqnr_db: float
    """-200 where an output is not finite or has another shape."""


class Verification(Report):
    method: Method = "simulated"
    samples: int
    calibration_samples: int = 0
    """How many more were run, which calibration had seen."""
    stretched: tuple[str, ...] = ()
    """The ends of the profiles that were run, on samples stretched to fit."""
    data: Origin
    """Whether the samples were kept out of calibration, were used for it, may have been, or were made up."""
    tolerance: str
    passed: bool | None
    """None where the tolerance is "none"."""
    failures: tuple[str, ...]
    default_failures: tuple[str, ...] = ()
    """What the default tolerance would fail, where another was asked for."""
    excess: float
    """About how many times more error there is than the tolerance allows."""
    outputs: dict[str, OutputErrors]
    worst_samples: tuple[WorstSample, ...] = ()

    @property
    def noise(self) -> float:
        return sum(each.noise for each in self.outputs.values()) if self.outputs else math.inf

    @property
    def task_noise(self) -> float:
        """As `noise`, with each error weighed by what it does to its task."""
        own = (
            each.noise if each.broken or each.task_noise is None else each.task_noise for each in self.outputs.values()
        )
        return sum(own) if self.outputs else math.inf

    @property
    def is_broken(self) -> bool:
        """Whether it is wrong under any tolerance."""
        return not self.outputs or any(each.broken for each in self.outputs.values())

    @property
    def db(self) -> float:
        return decibels(1.0, math.inf if self.is_broken else self.noise)
