"""One learning rate for every model: each parameter moves in units that suit it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trtamp.data.batch_layout import Feed
from trtamp.graph.model import Node
from trtamp.qat.network import Network

RATES = {
    "levels": 8e-3,  # of a quantized weight's step
    "matrices": 1e-4,  # of a float weight's root mean square
    "offsets": 4e-4,  # of the root mean square of the channel that it shifts
    "gains": 4e-4,  # of itself: norms' gains, smoothing scales and weights' scales
    "scales": 1e-2,  # of itself, for an activation
}
_USUAL_FP8_STEP = 8  # between 64 and 128, of at most 448
_CHANNELS_FIRST = {"Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization", "GroupNormalization"}
_FLOOR = 0.01  # of the mean square, for channels that were quiet in these few samples


@torch.no_grad()
def parameter_groups(network: Network, feeds: Iterable[Feed], factor: float) -> list[dict[str, Any]]:
    """For an optimizer whose steps have a set length, such as Adam. It changes the units of the network's weights."""
    nodes = {node.name: node for node in network.blueprint.student.graph.nodes}
    offsets = [place for place in network.weight_at if place[1] == 2 or nodes[place[0]].op == "Add"]
    powers: dict[Any, list[Tensor]] = defaultdict(list)
    operands = network.operands()
    for feed in feeds:
        results = network.run(feed, operands, [nodes[name].outputs[0].name for name, _ in offsets])
        for place, result in zip(offsets, results, strict=True):
            powers[place].append(_power(nodes[place[0]], result, network.weight_at[place].values.shape))
    kinds: dict[Tensor, str] = {}
    for place, weight in network.weight_at.items():
        values = weight()
        if place in network.quantizer_at:
            quantizer = network.quantizer_at[place]
            kind, unit = "levels", quantizer.base * (_USUAL_FP8_STEP if quantizer.grid.floating else 1)
        elif place in powers:
            kind, unit = "offsets", _root(torch.stack(powers[place]).mean(0))
        elif values.squeeze().ndim > 1:
            kind, unit = "matrices", values.square().mean().sqrt()
        else:
            kind, unit = "gains", _root(values.square())
        weight.measure_in(unit)
        kinds[weight.values] = kind
    for factors in network.factors_at.values():
        factors.measure_in(factors())
        kinds[factors.values] = "gains"
    for place, quantizer in network.quantizer_at.items():
        kinds[quantizer.growth] = "gains" if place in network.weight_at else "scales"
    groups = {kind: [each for each in kinds if kinds[each] == kind and each.requires_grad] for kind in RATES}
    return [{"params": members, "peak_lr": RATES[kind] * factor} for kind, members in groups.items() if members]


def _power(node: Node, result: Tensor, shape: torch.Size) -> Tensor:
    """The mean square of the values that each entry of an offset is added to."""
    squares = result.nan_to_num(0, 0, 0).square()
    squares = squares.movedim(1, -1) if node.op in _CHANNELS_FIRST else squares
    if node.op == "GroupNormalization":  # before opset 21 it has one offset for each group
        return squares.mean().expand(shape)
    return squares.sum_to_size(shape) * (shape.numel() / max(squares.numel(), 1))


def _root(squares: Tensor) -> Tensor:
    return (squares + _FLOOR * squares.mean()).sqrt()
