"""The search: first what 16 bits cannot do, then which layers 8 bits cannot.

It is steered by calibration samples. Held-out samples only accept a plan, or say that more must be widened.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from trtamp.artifacts.plan import Decision, Plan
from trtamp.artifacts.verification import Verification
from trtamp.compiler.search.cost import cheapest
from trtamp.compiler.search.sensitivity import Group, measure_sensitivity
from trtamp.graph.op_table import is_heavy
from trtamp.planning.planner import Planner, Widened
from trtamp.verification.layerwise.minimize import pruned

WORTHWHILE_SHARE = 0.2
"""With less of the work in 8 bits, the conversions around it cost what it saves."""

_TRIALS_FOR_16_BITS = 24
_SUSPECTS_TRIED = (1, 4)
_STEERING_TRIALS = 4
_MARGIN = 0.85  # aims below the tolerance, so that other samples pass too
_FAR_OFF = 2.0  # a first plan with this excess would fail on other samples too, so it is not run on them
_HOLE = 0.002  # what breaking a chain of 8-bit layers costs, as a share of all the work
FOR_THE_TOLERANCE = "widened to meet the tolerance"
_TOO_LITTLE = "so little could stay in 8 bits within the tolerance that FP16 is as fast"

Judge = Callable[[Plan], Verification]
Names = frozenset[str]


@dataclass(frozen=True)
class Judges:
    held_out: Judge
    steering: Judge
    probing: Judge
    """On a handful of samples, enough to compare errors by."""
    suspects: Callable[[Plan, Verification, bool], list[list[str]]]
    """Groups of nodes around which the error jumps in the worst sample, held out or not. The likeliest come first."""


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    verification: Verification | None
    widened: Widened


@dataclass(frozen=True)
class _Judged(Outcome):
    verification: Verification


class Search:
    def __init__(
        self, planner: Planner, judges: Judges, own_noise: Callable[[], Mapping[str, float]], give_up: bool
    ) -> None:
        """With `give_up`, a result with too little in 8 bits becomes FP16."""
        self._planner, self._judges, self._own_noise, self._give_up = planner, judges, own_noise, give_up
        self._judged: list[tuple[Judge, Plan, Verification]] = []
        self._given: Widened = {}
        self._macs = planner.quantization.sites.macs

    def settle(self, given: Widened, guess: Widened) -> Outcome:
        """`guess` is an earlier search's result. If nothing passes, the outcome is the widest that the pins allow."""
        self._given, held_out = given, self._judges.held_out
        if guess:
            to_fp32 = frozenset(name for name, each in guess.items() if each.type == "fp32")
            if self._passes(held_out, frozenset(guess), to_fp32):
                return self._attempt(held_out, frozenset(guess), to_fp32)
        first = self._attempt(held_out)
        if first.verification.passed is not False:
            return first
        layers = self._planner.quantization.sites.layers
        free = [node for node in self._planner.analysis.signatures if node not in self._planner.pinned]
        quantized = frozenset(node.name for node in free if first.plan.nodes[node.name].quantizers)
        to_fp32 = frozenset()
        if not self._passes(held_out, quantized):
            names = [node.name for node in free]
            # Some faults show on one sample in many, and then only the samples that showed it can steer.
            steering = held_out if self._passes(self._judges.steering, quantized) else self._judges.steering
            to_fp32 = self._around_a_jump(steering, quantized, frozenset(names))
            if not to_fp32 and not self._passes(held_out, quantized, frozenset(names)):
                return self._attempt(held_out, quantized, frozenset(names))
            halves = [[node.name for node in free if is_heavy(node) == heavy] for heavy in (True, False)]
            for judge in (steering, held_out):
                if not self._passes(held_out, quantized, to_fp32):
                    to_fp32 = pruned(halves, partial(self._passes, judge, quantized), _TRIALS_FOR_16_BITS)
        # Layers that read one tensor share its quantizer, and TensorRT merges them.
        groups: dict[str, Group] = {}
        remaining = quantized - to_fp32
        for node in (each for each in free if each.name in remaining and first.plan.nodes[each.name].is_quantized):
            key = layers[node].input.name if node in layers else node.name
            if node in layers or self._planner.quantization.sites.placement != "fused":
                groups[key] = (*groups.get(key, ()), node.name)
        return self._widen_layers(list(groups.values()), first.plan, to_fp32)

    def _around_a_jump(self, judge: Judge, quantized: Names, free: Names) -> Names:
        """Most 16-bit faults lie in one place, which a trace finds sooner than halving. Empty if this one does not."""
        failed = self._attempt(judge, quantized)
        suspects = self._judges.suspects(failed.plan, failed.verification, judge is self._judges.held_out)
        for count in _SUSPECTS_TRIED:
            names = dict.fromkeys(name for group in suspects[:count] for name in group if name in free)
            narrow = [name for name in names if failed.plan.nodes[name].type != "fp32"]
            if self._passes(judge, quantized, frozenset(narrow)):
                needed = pruned([narrow], partial(self._passes, judge, quantized), _TRIALS_FOR_16_BITS // 2)
                return needed if self._passes(self._judges.held_out, quantized, needed) else frozenset()
        return frozenset()

    def _widen_layers(self, groups: list[Group], first: Plan, to_fp32: Names) -> Outcome:
        judges, total = self._judges, sum(self._macs.values()) or 1
        own = self._own_noise() if groups else {}
        sensitivity = measure_sensitivity(
            groups,
            {name: own.get(name, 1e-4) for group in groups for name in group},
            lambda names: self._probe(first, names),
        )
        cost = {group: _HOLE + sum(self._macs.get(name, 0) for name in group) / total for group in groups}

        def widening(allowed: float) -> Names:
            return frozenset(name for group in cheapest(sensitivity, cost, allowed) for name in group)

        # Errors add up, so a plan's excess says what share of the harm may stay. Each trial corrects that.
        allowed, good, bad = 1.0, 0.0, 1.0
        far_off = not to_fp32 and _FAR_OFF < self._excess(judges.held_out, frozenset(), to_fp32) < math.inf
        for trial in range(_STEERING_TRIALS + 1 if groups else 0):
            judge = judges.held_out if far_off and not trial else judges.steering
            excess = self._excess(judge, widening(allowed), to_fp32)
            good, bad = (allowed, bad) if excess <= _MARGIN else (good, allowed)
            if good == 1.0 or (good == allowed and excess > _MARGIN * 0.7) or trial == _STEERING_TRIALS:
                break
            guess = allowed * _MARGIN * 0.95 / excess if 0 < excess < math.inf else 0.0
            allowed = guess if good < guess < bad else math.sqrt(max(good, bad / 64) * bad)
        allowed = good or allowed
        while not self._passes(judges.held_out, chosen := widening(allowed), to_fp32):
            step = min(max(_MARGIN / self._excess(judges.held_out, chosen, to_fp32), 0.25), 0.8)
            while widening(allowed) == chosen and allowed:
                allowed = allowed * step if allowed > 1e-9 else 0.0
            if not allowed and widening(0) == chosen:
                break
        outcome = self._attempt(judges.held_out, chosen, to_fp32)
        left = sum(self._macs.get(name, 0) for name, each in outcome.plan.nodes.items() if each.is_quantized) / total
        if self._give_up and chosen and left < WORTHWHILE_SHARE:
            return self._attempt(judges.held_out, widening(0), to_fp32, _TOO_LITTLE)
        return outcome

    def _probe(self, plan: Plan, names: Iterable[str]) -> float:
        """The error with only these layers quantized, and all else in the source's types."""
        alone = {name: plan.nodes[name].replace(float_type="fp32") for name in names}
        return self._judges.probing(plan.replace(nodes=alone, io_type=None)).noise

    def _excess(self, judge: Judge, to_float: Names, to_fp32: Names) -> float:
        return self._attempt(judge, to_float, to_fp32).verification.excess

    def _passes(self, judge: Judge, to_float: Names, to_fp32: Names = frozenset()) -> bool:
        return bool(self._attempt(judge, to_float, to_fp32).verification.passed)

    def _attempt(
        self, judge: Judge, to_float: Names = frozenset(), to_fp32: Names = frozenset(), reason: str = FOR_THE_TOLERANCE
    ) -> _Judged:
        widened = dict.fromkeys(to_float, Decision(type="fp16", reason=reason))
        widened |= {**self._given, **dict.fromkeys(to_fp32, Decision(type="fp32", reason=FOR_THE_TOLERANCE))}
        plan = self._planner.plan(widened)
        known = (found for by, earlier, found in self._judged if by is judge and _same_types(earlier, plan))
        if (verification := next(known, None)) is None:
            self._judged.append((judge, plan, verification := judge(plan)))
        return _Judged(plan, verification, widened)


def _same_types(one: Plan, other: Plan) -> bool:
    return all(each.replace(reason="") == other.nodes[name].replace(reason="") for name, each in one.nodes.items())
