"""`--max-size`: spends a budget for the weights on the most sensitive layers. It is greedy."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from trtamp.artifacts.plan import Cause, Decision, Plan
from trtamp.compiler.search.cost import SizeCost
from trtamp.compiler.search.sensitivity import Group, measure_sensitivity
from trtamp.compiler.search.trials import NONE, Split, Trial, Trials
from trtamp.errors import InputError
from trtamp.graph.model import Model
from trtamp.numerics import INT4
from trtamp.reporting.text import size_text
from trtamp.speed.formats import BITS

_FOR_THE_BUDGET = {
    "w8a16": Decision(type="w8a16", cause=Cause.SIZE, reason="--max-size leaves room for 8 bits here"),
    "fp16": Decision(type="fp16", cause=Cause.SIZE, reason="--max-size leaves room for 16 bits here"),
}


def stored_bytes(typed: Model) -> int:
    """NumPy holds each INT4 in a byte, and an engine packs two."""
    return sum(each.values.nbytes // (1 + (each.dtype == INT4.dtype)) for each in typed.constants())


def within_size(trials: Trials, cost: SizeCost, budget: int, size_of: Callable[[Plan], int]) -> Trial:
    """Widen the layers with the most error for their size, first to 8 bits and then to 16, while the budget holds."""
    planner = trials.planner
    fallbacks = dict(trials.fallbacks(NONE, NONE))
    if (least := size_of(planner.plan(fallbacks))) > budget:
        raise InputError(
            f"--max-size is {size_text(budget)}, and the weights take at least {size_text(least)}. Give more."
        )
    for rung, decision in _FOR_THE_BUDGET.items():
        plan = planner.plan(fallbacks)
        room, bits = budget - size_of(plan), BITS[rung]
        narrower = {
            name
            for name, each in plan.nodes.items()
            if each.is_quantized and each.cause is not Cause.PIN and BITS[each.type] < bits
        }
        groups = planner.assigner.sites.groups_among(narrower)
        growth = {
            group: max(sum(cost.weights.get(name, 0) * (bits - _bits_of(plan.nodes[name])) / 8 for name in group), 1)
            for group in groups
        }
        if sum(growth.values()) > room > 0:
            prior = {name: cost.weights.get(name, 1) for name in narrower}
            sensitivity = measure_sensitivity(groups, prior, partial(trials.error_alone, plan))
            groups.sort(key=lambda group: -sensitivity[group] / growth[group])
        taken: list[Group] = []
        for group in groups:
            if growth[group] <= room:
                taken.append(group)
                room -= math.ceil(growth[group])
        # Scales and zero points differ a little between formats, so the real size has the last word.
        while (
            size_of(planner.plan(wider := fallbacks | {name: decision for group in taken for name in group})) > budget
        ):
            taken.pop()
        fallbacks = wider
        if len(taken) < len(groups):
            break
    return trials.refitted(fallbacks).again(Split.ALL, fallbacks)


def _bits_of(decision: Decision) -> float:
    """For each weight, with its share of a block's scale."""
    return BITS[decision.type] + max((16 / each.block for each in decision.quantizers if each.block), default=0)
