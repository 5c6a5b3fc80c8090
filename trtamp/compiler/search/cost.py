"""What it costs to run a layer in a higher precision."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Protocol

from trtamp.artifacts.plan import Cause, Plan
from trtamp.compiler.search.sensitivity import Group
from trtamp.compiler.speed_stage import quantized_groups
from trtamp.graph.model import data_readers
from trtamp.planning.qdq.sites import Sites
from trtamp.speed.formats import planned_formats
from trtamp.speed.pricing import Pricing, unquantized

WORTHWHILE_SHARE = 0.2
"""With less of the MACs in 8 bits, the conversions around them cost what they save."""
_HOLE = 0.002  # what breaking a chain of 8-bit layers costs, as a share of all the MACs

_LEAST_COST = 1e-4
_LEAST_GAIN = 0.01


class Cost(Protocol):
    """All that the search knows about speed."""

    def of_fallback(self, group: Group) -> float:
        """What running these layers in float costs, as a share of the whole. Above zero."""

    def of_per_token(self, group: Group) -> float:
        """What a scale for each token costs these layers, as a share of the whole."""

    def at_a_loss(self, plan: Plan) -> frozenset[str]:
        """The plan's quantized nodes that gain nothing over FP16, now that others have fallen back."""


class MacCost:
    """For the fixed placements, which keep as many MACs in 8 bits as they can."""

    def __init__(self, macs: Mapping[str, float], gives_up: bool) -> None:
        self._macs, self._total, self._gives_up = macs, sum(macs.values()) or 1, gives_up

    def of_fallback(self, group: Group) -> float:
        return _HOLE + self._share(group)

    def of_per_token(self, group: Group) -> float:
        return math.inf

    def at_a_loss(self, plan: Plan) -> frozenset[str]:
        quantized = [name for name, each in plan.nodes.items() if each.is_quantized]
        return frozenset(quantized if self._gives_up and self._share(quantized) < WORTHWHILE_SHARE else ())

    def _share(self, names: Iterable[str]) -> float:
        return sum(self._macs.get(name, 0) for name in names) / self._total


class SizeCost:
    """For weights that are quantized alone, where the aim is a small engine."""

    def __init__(self, sites: Sites) -> None:
        self.weights = {node.name: layer.weight.size for node, layer in sites.layers.items() if node not in sites.tied}
        self.weights |= {node.name: table.size for node, table in sites.tables.items()}
        self._total = sum(self.weights.values()) or 1

    def of_fallback(self, group: Group) -> float:
        return max(sum(self.weights.get(name, 0) for name in group), 1) / self._total

    def of_per_token(self, group: Group) -> float:
        return math.inf

    def at_a_loss(self, plan: Plan) -> frozenset[str]:
        return frozenset()


class TimeCost:
    """The search's costs, from the estimate."""

    def __init__(self, pricing: Pricing, sites: Sites, first: Plan, gives_up: bool) -> None:
        self._pricing, self._sites, self._gives_up = pricing, sites, gives_up
        self._formats = planned_formats(first)
        self._total = pricing.total_ms(self._formats)
        # Attention is 8-bit only while the layer after it is.
        self._before = {
            data_readers(each.projection_input())[0].name: each.products for each in sites.attention.values()
        }

    def of_fallback(self, group: Group) -> float:
        names = [*group, *(node.name for name in group for node in self._before.get(name, ()))]
        return max(self._pricing.gain_ms(self._formats, names) / self._total, _LEAST_COST)

    def of_per_token(self, group: Group) -> float:
        changed = {name: self._formats[name]._replace(per_token=True) for name in group}
        changed |= unquantized(self._formats, (node.name for name in group for node in self._before.get(name, ())))
        return self._pricing.change_ms(self._formats, changed) / self._total

    def at_a_loss(self, plan: Plan) -> frozenset[str]:
        if not self._gives_up:
            return frozenset()
        formats = planned_formats(plan)
        groups = [
            each
            for each in quantized_groups(self._sites, formats)
            if all(plan.nodes[name].cause is not Cause.PIN for name in each)
        ]
        lost, everything = self._pricing.losing(formats, groups), [name for group in groups for name in group]
        gain = self._pricing.gain_ms(formats | unquantized(formats, lost), everything)
        hoped = self._pricing.gain_ms(self._formats, [name for name, each in self._formats.items() if each.reads])
        return frozenset(everything if gain < min(WORTHWHILE_SHARE * hoped, _LEAST_GAIN * self._total) else lost)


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
