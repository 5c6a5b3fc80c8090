"""Gives each pruned layer's channels their old mean and spread again.

Pruning shifts and shrinks them, and over many layers the signal dies before gradients can mend it. This does for a
folded network what estimating BatchNormalization's statistics anew does for an unfolded one.
"""

from __future__ import annotations

import torch
from torch import Tensor

from trtamp.data.layout import Feed
from trtamp.graph.layers import Layer, weighted_layers
from trtamp.graph.model import Node
from trtamp.qat.network import Network
from trtamp.qat.quantizers import Weight

_MOST_GAIN = 4.0


@torch.no_grad()
def recentre(network: Network, dense: Network, feed: Feed) -> None:
    """In one pass, so that each layer is corrected on the corrected results of those before it."""
    layers = {
        node.name: layer
        for node, layer in weighted_layers(network.blueprint.student).items()
        if layer.is_plain and network.weight_at[node.name, 1].mask is not None
    }
    wanted: dict[str, tuple[Tensor, Tensor]] = {}

    def measure(node: Node, result: Tensor) -> Tensor:
        if node.name in layers:
            wanted[node.name] = _moments(layers[node.name], result)
        return result

    def correct(node: Node, result: Tensor) -> Tensor:
        if (layer := layers.get(node.name)) is None:
            return result
        (spread, mean), (old_spread, old_mean) = (
            _moments(layer, result),
            (each.to(result) for each in wanted[node.name]),
        )
        gain = (old_spread / spread).nan_to_num(1, 1).clamp(1 / _MOST_GAIN, _MOST_GAIN)
        shift = _adjust(network, layer, gain, old_mean - gain * mean)
        return result * gain.reshape(shape := (-1, *[1] * len(layer.kernel))) + shift.reshape(shape)

    dense.run(feed, dense.operands(), [], measure)
    network.run(feed, network.operands(), [], correct)


def _moments(layer: Layer, result: Tensor) -> tuple[Tensor, Tensor]:
    return torch.std_mean(result.movedim(layer.channel_axis, -1).reshape(-1, layer.outputs), 0, correction=0)


def _adjust(network: Network, layer: Layer, gain: Tensor, shift: Tensor) -> Tensor:
    """Returns the part of `shift` that the layer has a bias for."""
    node, weight = layer.node, network.weight_at[layer.node.name, 1]
    along = gain.reshape([-1 if axis == layer.output_axis else 1 for axis in range(layer.weight.ndim)])
    quantizer = network.quantizer_at.get((node.name, 1))
    if quantizer is not None and quantizer.growth.ndim:
        quantizer.growth.add_(along.log())
    else:
        weight.values.mul_(along)
    own, readers = network.weight_at.get((node.name, 2)), node.outputs[0].outputs
    added = [network.weight_at.get((each.name, slot)) for each in readers if each.op == "Add" for slot in (0, 1)]
    bias: Weight | None = own or next(filter(None, added if len(readers) == 1 else ()), None)
    if bias is None or bias.values.numel() != layer.outputs or node.attrs.get("beta", 1.0) != 1:
        return torch.zeros_like(shift)
    if own:
        bias.values.mul_(gain.reshape(bias.values.shape))
    bias.values.add_(shift.reshape(bias.values.shape) / bias.unit)
    return shift
