"""Makes the plans that a search asks about, and remembers what each evaluation found."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from trtamp.artifacts.plan import Cause, Decision, Plan, Quantizer, WeightEdit
from trtamp.artifacts.verification import Verification
from trtamp.planning.planner import Fallbacks, Planner

Names = frozenset[str]
NONE: Names = frozenset()
Refit = Callable[[Plan], dict[WeightEdit, np.ndarray]]
"""Rounds the weights again, for just that plan's formats. It takes as long as several trials."""

FOR_THE_TOLERANCE = Decision(type="fp16", cause=Cause.TOLERANCE, reason="fell back to meet the tolerance")
WITH_FP32_SUMS = FOR_THE_TOLERANCE.replace(fp32_sums=True, reason="accumulates in FP32 to meet the tolerance")

IN_EIGHT_BITS = Decision(type="w8a16", cause=Cause.TOLERANCE, reason="its weight takes 8 bits to meet the tolerance")
IN_FP8 = Decision(type="fp8", cause=Cause.TOLERANCE, reason="takes FP8 to meet the tolerance")
RUNGS = {each.type: each for each in (IN_EIGHT_BITS, IN_FP8)}
"""What a layer in 4 bits falls back to, by its format's `wider`."""
PER_TOKEN = Decision(
    type="int8",
    quantizers=(Quantizer(input=0, per_token=True),),
    cause=Cause.TOLERANCE,
    reason="has a scale for each token to meet the tolerance",
)


class Split(enum.Enum):
    """The samples that a plan is evaluated on."""

    VALIDATION = enum.auto()
    """Kept out of calibration. They accept a plan, or say that more must fall back."""
    ALL = enum.auto()
    """The validation set and then, if that passes, the ends of the profiles and the calibration set."""
    SEARCH = enum.auto()
    """Some of the calibration set. They steer."""
    SENSITIVITY = enum.auto()
    """A handful, enough to compare errors by."""


class Evaluating(Protocol):
    def evaluate(self, plan: Plan, split: Split) -> Verification: ...

    def suspects(self, plan: Plan, failed: Verification, split: Split) -> list[list[str]]:
        """Groups of nodes around which the error jumps in the worst sample. The likeliest come first."""


@dataclass(frozen=True)
class Choice:
    plan: Plan
    verification: Verification | None
    fallbacks: Fallbacks


@dataclass(frozen=True)
class Trial(Choice):
    verification: Verification


class Trials:
    def __init__(self, planner: Planner, evaluator: Evaluating, given: Fallbacks, refit: Refit | None = None) -> None:
        """`given` are the fallbacks that every plan has."""
        self.planner, self.evaluator, self._given, self.refit = planner, evaluator, given, refit
        self._known: list[tuple[Split, Plan, Verification]] = []
        self._fp32_sums, self._rung = NONE, FOR_THE_TOLERANCE
        self._instead: dict[str, Decision] = {}

    def summing_in_fp32(self, names: Names) -> Trials:
        """Trials in which these nodes accumulate in FP32, wherever they are in FP16. Both remember the same."""
        other = copy.copy(self)
        other._fp32_sums = names
        return other

    def with_instead(self, names: Iterable[str], decision: Decision) -> Trials:
        """Trials in which these nodes are quantized in another way, unless they fall back."""
        other = copy.copy(self)
        other._instead = self._instead | dict.fromkeys(names, decision)
        return other

    def falling_back_to(self, rung: Decision) -> Trials:
        other = copy.copy(self)
        other._rung = rung
        return other

    def refitted(self, fallbacks: Fallbacks) -> Trials:
        """Trials with weights that are best for these fallbacks, and that serve for others like them."""
        other = copy.copy(self)
        if self.refit:
            other.planner = self.planner.with_edits(self.refit(self.planner.plan({**self._given, **fallbacks})))
        return other

    def run(self, split: Split, to_float: Names = NONE, to_fp32: Names = NONE) -> Trial:
        return self.again(split, self.fallbacks(to_float, to_fp32))

    def fallbacks(self, to_float: Names, to_fp32: Names) -> Fallbacks:
        """With the nodes of `to_float` not quantized, and those of `to_fp32` not in 16 bits either."""
        fallbacks = self._instead | dict.fromkeys(to_float, self._rung) | dict(self._given)
        floats = self._fp32_sums & (
            (NONE if self._rung.is_quantized else to_float) | self._given.keys() | self._unquantized
        )
        fallbacks |= dict.fromkeys(floats, WITH_FP32_SUMS)
        return fallbacks | dict.fromkeys(to_fp32, FOR_THE_TOLERANCE.replace(type="fp32"))

    @cached_property
    def _unquantized(self) -> Names:
        return frozenset(name for name, each in self.planner.plan(self._given).nodes.items() if not each.is_quantized)

    def again(self, split: Split, fallbacks: Fallbacks) -> Trial:
        """With the fallbacks of an earlier trial."""
        fallbacks = {**self._given, **fallbacks} | {
            name: each for name, each in self._given.items() if each.type == "fp32"
        }
        return self.judge(split, Choice(self.planner.plan(fallbacks), None, fallbacks))

    def judge(self, split: Split, choice: Choice) -> Trial:
        plan = choice.plan
        known = (found for on, earlier, found in self._known if _answers(on, found, split) and are_alike(earlier, plan))
        if (verification := next(known, None)) is None:
            self._known.append((split, plan, verification := self.evaluator.evaluate(plan, split)))
        return Trial(plan, verification, choice.fallbacks)

    def passes(self, split: Split, to_float: Names, to_fp32: Names = NONE) -> bool:
        return bool(self.run(split, to_float, to_fp32).verification.passed)

    def error_ratio(self, split: Split, to_float: Names, to_fp32: Names) -> float:
        """About how many times more error there is than the tolerance allows."""
        return self.run(split, to_float, to_fp32).verification.excess

    def floor_ratio(self, split: Split, everything: Names, to_fp32: Names) -> float:
        """The error ratio that stays once everything has fallen back. FP16's own is negligible."""
        return self.error_ratio(split, everything, to_fp32) if self._rung.is_quantized else 0.0

    def error_alone(self, plan: Plan, names: Iterable[str]) -> float:
        """With only these layers quantized, and all else in the source's types."""
        alone = {name: plan.nodes[name].replace(float_type="fp32") for name in names}
        return self.evaluator.evaluate(plan.replace(nodes=alone, io_type=None), Split.SENSITIVITY).task_noise


def _answers(on: Split, found: Verification, wanted: Split) -> bool:
    """A plan that fails on the validation set goes no further, so that verdict is one on all the data too."""
    stopped_early = found.passed is False and not (found.calibration_samples or found.stretched)
    return on is wanted or (stopped_early and {on, wanted} == {Split.VALIDATION, Split.ALL})


def are_alike(one: Plan, other: Plan) -> bool:
    """Whether two plans of one search give the same answers."""
    return one.edits_digest == other.edits_digest and all(
        each.because(Cause.POLICY, "") == other.nodes[name].because(Cause.POLICY, "")
        for name, each in one.nodes.items()
    )
