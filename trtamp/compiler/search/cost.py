"""What it costs to run a layer in a higher precision."""

from __future__ import annotations

from collections.abc import Mapping

from trtamp.compiler.search.sensitivity import Group


def cheapest(sensitivity: Mapping[Group, float], cost: Mapping[Group, float], allowed: float) -> list[Group]:
    """Groups to widen so that at most the share `allowed` of the harm is left, at little cost."""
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
