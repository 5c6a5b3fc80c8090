"""The search: first what 16 bits cannot do, then which layers 8 bits cannot."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trtamp.comparison.verifier import Verification
from trtamp.graph.operators import is_heavy
from trtamp.plan import Decision, Plan
from trtamp.planning.planner import Planner, Widened
from trtamp.search.subsets import pruned, shortest_prefix

_TRIALS_FOR_16_BITS = 40
_TRIALS_FOR_8_BITS = 6
_REASON = "widened to meet the tolerance"

Judge = Callable[[Plan], Verification]


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    verification: Verification | None
    widened: Widened
    trials: int = 0


def widen_to_tolerance(
    planner: Planner, given: Widened, judge: Judge, harm: Callable[[], Mapping[str, float]]
) -> Outcome:
    """If nothing passes, the outcome is the widest plan that the pins allow. `harm` ranks the 8-bit layers."""
    tried: dict[tuple[frozenset[str], frozenset[str]], Outcome] = {}
    nothing: frozenset[str] = frozenset()

    def attempt(to_float: frozenset[str], to_fp32: frozenset[str]) -> Outcome:
        if (to_float, to_fp32) not in tried:
            widened = {name: Decision(type="fp16", reason=_REASON) for name in to_float}
            widened |= {**given, **{name: Decision(type="fp32", reason=_REASON) for name in to_fp32}}
            plan = planner.plan(widened)
            known = next((each.verification for each in tried.values() if each.plan.nodes == plan.nodes), None)
            tried[to_float, to_fp32] = Outcome(plan, known or judge(plan), widened, len(tried) + 1)
        return tried[to_float, to_fp32]

    def passes(to_float: frozenset[str], to_fp32: frozenset[str]) -> bool:
        verification = attempt(to_float, to_fp32).verification
        return verification is None or verification.passed is not False

    first = attempt(nothing, nothing)
    if passes(nothing, nothing):
        return first
    free = [node for node in planner.facts.signatures if node not in planner.pinned]
    layers = frozenset(node.name for node in free if is_heavy(node) and first.plan.nodes[node.name].type == "int8")
    to_fp32 = nothing
    if not passes(layers, nothing):
        everything = frozenset(node.name for node in free)
        if not passes(layers, everything):
            return attempt(layers, everything)
        # A node that is FP32 now may be so only because of its neighbours, so it is held there with them.
        groups = [[node.name for node in free if is_heavy(node) == heavy] for heavy in (True, False)]
        to_fp32 = pruned(groups, lambda names: passes(layers, names), _TRIALS_FOR_16_BITS)
    scores = harm() if layers else {}
    ranked = sorted(layers - to_fp32, key=lambda name: (-scores[name], name))
    needed = shortest_prefix(ranked, lambda names: passes(names | (layers & to_fp32), to_fp32))
    halves = [needed[len(needed) // 2 :], needed[: len(needed) // 2]]
    to_float = pruned(halves, lambda names: passes(names | (layers & to_fp32), to_fp32), _TRIALS_FOR_8_BITS)
    best = attempt(to_float | (layers & to_fp32), to_fp32)
    return Outcome(best.plan, best.verification, best.widened, len(tried))
