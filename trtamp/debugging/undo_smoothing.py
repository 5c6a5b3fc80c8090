"""Follows a candidate that has moved per-channel factors between layers, as equalization and SmoothQuant do.

Its tensors then differ from FP32's with nothing wrong. So the same factors are folded into the reference, which any
factors leave exact. A faulty weight looks like factors too, so each region's factors are estimated three ways: from
the weights before it, from the weights after it, and from its biases.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from trtamp.debugging.effective_weights import stored_values
from trtamp.graph.model import Builder, Model, Node, producer
from trtamp.graph.weighted_layer import WeightedLayer, as_layer, weighted_layers
from trtamp.numerics import FP32
from trtamp.ptq.smoothing_regions import Region, find_region, folded

_SAME = 0.02  # a mean difference of logarithms that rounding explains
_CLEARLY_DIFFERENT = 0.2
_WIDEST_SPREAD = 9.0  # further from the usual factor, it is a dead channel whose scale was raised to fit its type


def with_same_smoothing(reference: Model, candidate: Model) -> Model:
    model = reference.copy()
    regions: dict[str, Region] = {}
    exported = model.exported()
    for layer in weighted_layers(model).values():
        if layer.input.name not in regions and (region := find_region(layer, (), exported)):
            regions |= dict.fromkeys(region.tensors, region)
    constants: dict[tuple[Node, int], np.ndarray] = {}
    for region, factors in _FactorEstimator(model, candidate, regions).factors():
        constants |= folded(region, factors, constants)
    builder = Builder(model)
    for (node, slot), values in constants.items():
        node.inputs[slot] = builder.constant(f"{node.inputs[slot].name}/balanced", values)
    return model


class _FactorEstimator:
    def __init__(self, model: Model, candidate: Model, regions: dict[str, Region]) -> None:
        self._regions, self._theirs = regions, {node.name: node for node in candidate.graph.nodes}
        self._names = {node.name for node in model.graph.nodes}
        self._parts: dict[str, list[tuple[Region, slice]]] = defaultdict(list)
        for name, region in regions.items():
            self._parts[name].append((region, region.window))
        for region in {id(each): each for each in regions.values()}.values():
            for layer, window in region.joined:
                self._parts[layer.input.name].append((region, window))
        self._place = {node: index for index, node in enumerate(model.graph.nodes)}

    def factors(self) -> list[tuple[Region, np.ndarray]]:
        """The regions whose factors are not all 1."""
        regions = list({id(each): each for each in self._regions.values() if each.sources}.values())
        backward: dict[int, np.ndarray] = {}
        for region in sorted(regions, key=lambda each: -self._place[self._last_reader(each).node]):
            backward[id(region)] = self._from_reader(self._last_reader(region), backward)[region.window]
        chosen: dict[int, np.ndarray] = {}
        for region in sorted(regions, key=lambda each: min(self._place[node] for node, _, _ in each.sources)):
            after = backward[id(region)]
            sources = sorted(
                ((node, slot) for node, slot, _ in region.sources), key=lambda each: (self._place[each[0]], each[1])
            )
            before = self._from_source(*sources[0], len(after), chosen)
            additive = [each for each in sources[1:] if each[1] == 2 or each[0].op in ("Add", "Sub")]
            bias = self._from_source(*additive[0], len(after), chosen) if additive else np.ones(len(after))
            factors = _combined(before, after, bias)
            if np.median(_gaps(factors, 1.0)) < _SAME:  # rounding makes a dead channel look rescaled in one estimate
                factors = np.where(_gaps(before, after) < _SAME, factors, 1.0)
            if _distance(factors, 1.0) > _SAME:
                chosen[id(region)] = factors
        return [(region, chosen[id(region)]) for region in regions if id(region) in chosen]

    def _last_reader(self, region: Region) -> WeightedLayer:
        return max(region.readers, key=lambda each: self._place[each.node])

    def _both(self, node: Node, slot: int) -> tuple[np.ndarray, np.ndarray] | None:
        twin, ours = self._theirs.get(node.name), node.constant(slot)
        theirs = stored_values(twin.operand(slot)) if twin and twin.op == node.op else None
        return None if ours is None or theirs is None or theirs.shape != ours.shape else (ours, theirs)

    def _around(self, tensor: str, known: dict[int, np.ndarray], channels: int) -> np.ndarray:
        factors = np.ones(channels)
        for region, window in self._parts[tensor]:
            if id(region) in known and len(known[id(region)]) == len(factors[window]):
                factors[window] = known[id(region)]
        return np.where(np.isnan(factors), 1, factors)

    def _from_reader(self, layer: WeightedLayer, known: dict[int, np.ndarray]) -> np.ndarray:
        if not (both := self._both(layer.node, 1)):
            return np.full(layer.channels, np.nan)
        ours, theirs = (_squares(layer, each) for each in both)
        rows = self._around(layer.node.outputs[0].name, known, layer.outputs).reshape(layer.groups, -1, 1) ** 2
        return _root_ratio((theirs * rows).sum(1), ours.sum(1))

    def _from_source(self, node: Node, slot: int, channels: int, known: dict[int, np.ndarray]) -> np.ndarray:
        both, layer = self._both(node, slot), as_layer(node) if slot == 1 else None
        if both and layer:
            ours, theirs = (_squares(layer, each) for each in both)
            columns = self._around(layer.input.name, known, layer.channels) / self._multiplier(layer)
            return _root_ratio((ours * columns.reshape(layer.groups, 1, -1) ** 2).sum(2), theirs.sum(2))
        if both and both[0].size == channels:
            return _root_ratio(*(np.square(each, dtype=np.float64) for each in both))
        return np.full(channels, np.nan)

    def _multiplier(self, layer: WeightedLayer) -> np.ndarray | float:
        """The factors of a Mul that the candidate has put before the layer's quantizer."""
        node = producer(self._theirs[layer.node.name].inputs[0])
        while node and node.op in ("DequantizeLinear", "QuantizeLinear", "Cast"):
            node = producer(node.inputs[0])
        factors = stored_values(node.inputs[1]) if node and node.op == "Mul" and node.name not in self._names else None
        return factors.ravel() if factors is not None and factors.size == layer.channels and factors.all() else 1.0


def _squares(layer: WeightedLayer, weight: np.ndarray) -> np.ndarray:
    """[groups, outputs in a group, channels in a group]"""
    matrix = layer.matrix(weight.astype(FP32, copy=False))
    return np.einsum("goct,goct->goc", matrix, matrix).astype(np.float64)


def _root_ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN for a channel whose weights show no factor."""
    with np.errstate(all="ignore"):
        ratio = np.sqrt(above / below).ravel()
    ratio = np.where(np.isfinite(ratio) & (ratio > 0), ratio, np.nan)
    if np.isnan(ratio).all():
        return ratio
    return np.where(_gaps(ratio, float(np.nanmedian(ratio))) < _WIDEST_SPREAD, ratio, np.nan)


def _gaps(one: np.ndarray, other: np.ndarray | float) -> np.ndarray:
    return np.nan_to_num(np.abs(np.log(one / other)), nan=np.inf)


def _distance(one: np.ndarray, other: np.ndarray | float) -> float:
    return float(np.minimum(_gaps(one, other), 1).mean())


def _combined(before: np.ndarray, after: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """The weights before a region give the best estimate, unless the other two agree against them."""
    from_bias = np.where(np.isnan(bias), 1, bias)
    lead = _distance(after, from_bias) - _distance(before, from_bias)
    if lead < -_SAME:
        before = np.where((_gaps(before, after) > _SAME) & ~np.isnan(after), after, before)
    elif lead < _SAME:
        doubtful = (_gaps(before, after) > _CLEARLY_DIFFERENT) & (_gaps(after, from_bias) < _gaps(before, from_bias))
        before = np.where(doubtful, after, before)
    elif (common := before / after)[~np.isnan(common)].size:  # a fault further on has spoilt `after`
        after = after * np.nanmedian(common)
        before = np.where(
            (_gaps(after, bias) < _CLEARLY_DIFFERENT) & (_gaps(after, bias) < _gaps(before, bias) - _SAME), bias, before
        )
        after = np.where(np.isnan(bias), after, bias)
    return np.where(np.isnan(before), np.where(np.isnan(after), from_bias, after), before)
