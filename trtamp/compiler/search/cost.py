"""What it costs to run a layer in a higher precision."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from trtamp.artifacts.plan import Plan
from trtamp.compiler.search.sensitivity import Group

WORTHWHILE_SHARE = 0.2
"""With less of the MACs in 8 bits, the conversions around them cost what they save."""
_HOLE = 0.002  # what breaking a chain of 8-bit layers costs, as a share of all the MACs


class Cost(Protocol):
    """All that the search knows about speed."""

    def of_fallback(self, group: Group) -> float:
        """What running these layers in float costs, as a share of the whole. Above zero."""

    def is_worthwhile(self, plan: Plan) -> bool:
        """Whether the plan's quantized layers gain anything over FP16."""


class MacCost:
    """Takes time to follow the MACs."""

    def __init__(self, macs: Mapping[str, float], gives_up: bool) -> None:
        self._macs, self._total, self._gives_up = macs, sum(macs.values()) or 1, gives_up

    def of_fallback(self, group: Group) -> float:
        return _HOLE + self._share(group)

    def is_worthwhile(self, plan: Plan) -> bool:
        quantized = (name for name, each in plan.nodes.items() if each.is_quantized)
        return not self._gives_up or self._share(quantized) >= WORTHWHILE_SHARE

    def _share(self, names: Iterable[str]) -> float:
        return sum(self._macs.get(name, 0) for name in names) / self._total


def cheapest(sensitivity: Mapping[Group, float], cost: Mapping[Group, float], allowed: float) -> list[Group]:
    """Groups to leave in float so that at most the share `allowed` of the error stays, at little cost."""
    excess = sum(sensitivity.values()) * (1 - allowed)
    chosen: list[Group] = []
    for group in sorted(sensitivity, key=lambda group: -sensitivity[group] / cost[group]):
        if excess <= 0 and allowed > 0:
            break
        chosen.append(group)
        excess -= sensitivity[group]
    for group in sorted(chosen, key=lambda group: -cost[group]):  # the last one taken may have made others needless
        if allowed > 0 and excess + sensitivity[group] <= 0:
            chosen.remove(group)
            excess += sensitivity[group]
    return chosen
