"""Chooses which weights each pruned layer keeps, and refits those so that it gives the dense layer's results again.

Pruning by magnitude alone shifts and shrinks every channel, and over many layers the signal dies before gradients can
mend it. Each layer's least squares under the 2:4 constraint is solved by ADMM instead.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trtamp import numerics
from trtamp.data.samples import Samples
from trtamp.graph.model import Node
from trtamp.graph.sparsity import strongest_pairs
from trtamp.graph.weighted_layer import WeightedLayer, weighted_layers
from trtamp.qat.dataset import Piece, cut_into_pieces
from trtamp.qat.loss import float_network
from trtamp.qat.network import Network, run_node
from trtamp.qat.operators.arithmetic import as_tensor
from trtamp.qat.operators.layers import windows
from trtamp.qat.quantizers import Weight

_CALLS, _MOST_SAMPLES = 64, 256  # all in memory at once: 128 images of 224x224
_CALLS_IN_A_PIECE = 4
_MOST_ROWS = 2**14
_SHRINKAGE = 0.3  # towards the dense weights, for each input that one row must account for
_DAMPING = 0.01
_FLOOR = 0.1  # of the usual input's power, for those that were quiet in these few samples
_ITERATIONS, _CHOOSING = 20, 14
_PENALTY = 1.0

Call = tuple[list[Any], dict[str, Tensor]]
"""A node's inputs for one piece, and the tensors that its results join."""


@torch.no_grad()
def refit(network: Network, samples: Samples) -> None:
    """In one pass, so that each layer also makes up for the errors of those before it.

    A weight that several nodes share stays pruned by magnitude, and one that was sparse in the source stays as it is.
    """
    readers, given = Counter(network.weight_at.values()), network.blueprint.masks()
    layers = {
        node.name: layer
        for node, layer in weighted_layers(network.blueprint.student).items()
        if layer.is_plain and (node.name, 1) not in given and _has_a_plain_bias(layer)
        if (weight := network.weight_at[node.name, 1]).mask is not None and readers[weight] == 1
    }
    per_call = samples.tables[0].units_per_call
    pieces = cut_into_pieces(samples.spread(min(_CALLS * per_call, _MOST_SAMPLES)), per_call * _CALLS_IN_A_PIECE, 0)
    wanted = _dense_results(float_network(network.blueprint).to(network.phase.device), pieces, layers)
    for node, calls in _in_step(network, pieces):
        sizes, targets = next(wanted) if node.name in layers else (None, None)
        # Rounding may change how many values a selection keeps, and then there is nothing to match.
        if targets is not None and len(targets) and sizes == _sizes(calls):
            _refit_layer(network, layers[node.name], calls, targets)
        else:
            for call in calls:
                _result(node, *call)


def _dense_results(
    dense: Network, pieces: Sequence[Piece], layers: Mapping[str, WeightedLayer]
) -> Iterator[tuple[list[torch.Size], Tensor]]:
    """For each of `layers` in turn: the sizes of its inputs, and some rows of its results."""
    for node, calls in _in_step(dense, pieces):
        results = [_result(node, *call) for call in calls]
        if layer := layers.get(node.name):
            yield _sizes(calls), _sampled([each.movedim(layer.channel_axis, -1) for each in results])


def _has_a_plain_bias(layer: WeightedLayer) -> bool:
    """Or none. A Gemm may add a matrix, or something computed."""
    bias = layer.node.constant(2)
    return layer.node.operand(2) is None or (bias is not None and bias.shape[:-1] in ((), (1,)))


def _in_step(network: Network, pieces: Sequence[Piece]) -> Iterator[tuple[Node, list[Call]]]:
    """Each node, with its call for every piece."""
    operands = network.operands()
    values = [{name: network.placed(each) for name, each in piece.feed().items()} for piece in pieces]
    for steps in zip(*(network.walk(each, operands) for each in values), strict=True):
        yield steps[0][0], [(inputs, each) for (_, inputs), each in zip(steps, values, strict=True)]


def _result(node: Node, inputs: Sequence[Tensor | None], values: dict[str, Tensor]) -> Tensor:
    values |= run_node(node, inputs)
    return values[node.outputs[0].name]


def _sizes(calls: Sequence[Call]) -> list[torch.Size]:
    return [inputs[0].shape for inputs, _ in calls]


def _sampled(parts: Sequence[Tensor], row_axes: int = 1) -> Tensor:
    """Some rows of each, which are its last axes. Parts of the same sizes give those from the same places."""
    random, rows = np.random.default_rng(0), []
    for part in (each[None] for each in parts):
        count = math.prod(sizes := part.shape[:-row_axes])
        chosen = np.sort(random.choice(count, min(count, -(-_MOST_ROWS // len(parts))), replace=False))
        rows.append(part[tuple(map(as_tensor, np.unravel_index(chosen, sizes)))].flatten(1))
    return torch.cat(rows)


def _refit_layer(network: Network, layer: WeightedLayer, calls: Sequence[Call], targets: Tensor) -> None:
    """The pass goes on with the layer's new results."""
    node, weight, rank = layer.node, network.weight_at[layer.node.name, 1], len(layer.kernel)
    read = [inputs[0] for inputs, _ in calls]
    rows = _sampled([windows(node, x, layer.kernel).movedim(1, 1 + rank) if rank else x for x in read], 1 + rank)
    rows *= node.attrs.get("alpha", 1.0)
    if (own := network.weight_at.get((node.name, 2))) is not None:
        targets = targets - own().reshape(-1) * node.attrs.get("beta", 1.0)
    bias = _bias(network, layer)
    row_mean, target_mean = (each.mean(0) * (bias is not None) for each in (rows, targets))
    dense = as_tensor(layer.matrix((weight.values * weight.unit).numpy(force=True))[0]).to(rows)
    matrix, kept = _solved(rows.sub_(row_mean), targets - target_mean, dense)
    values = layer.from_matrix(matrix.numpy(force=True))
    weight.values.copy_(as_tensor(values).to(rows) / weight.unit)
    weight.mask = as_tensor(layer.from_matrix(kept)).to(rows.device)
    _rescale(network, node, values)
    shift = target_mean - matrix.flatten(1) @ row_mean
    if bias is not None:
        bias.values.add_(shift.reshape(bias.values.shape) / bias.unit)
    for inputs, tensors in calls:
        _result(node, [inputs[0], weight(), *inputs[2:]], tensors).add_(shift.reshape(-1, *[1] * rank))


def _solved(rows: Tensor, targets: Tensor, dense: Tensor) -> tuple[Tensor, np.ndarray]:
    """A 2:4 weight, [outputs, channels, taps] like `dense`, that takes `rows` to `targets`; and where it is kept."""
    power = rows.square().mean(0)
    norms = (power + _FLOOR * power.median() + 1e-6 * power.mean() + 1e-30).sqrt()
    rows /= norms  # a weight's size then shows what it adds to the result
    start, pull = dense.flatten(1) * norms, _DAMPING + _SHRINKAGE * rows.shape[1] / len(rows)
    moments = rows.T @ rows / len(rows)
    moments.diagonal().add_(pull + _PENALTY)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments))
    goal = targets.T @ rows / len(rows) + pull * start
    free, drift = start, torch.zeros_like(start)
    for step in range(_ITERATIONS):
        if step < _CHOOSING:
            kept = strongest_pairs((free + drift).reshape(dense.shape).numpy(force=True), 1)
            mask = as_tensor(kept).to(rows).reshape(start.shape)
        sparse = (free + drift) * mask
        drift += free - sparse
        free = (goal + _PENALTY * (sparse - drift)) @ inverse
    return ((free + drift) * mask / norms).reshape(dense.shape), kept


def _rescale(network: Network, node: Node, values: np.ndarray) -> None:
    """The weights that are left have grown, and must not be clipped."""
    if (quantizer := network.quantizer_at.get((node.name, 1))) is None:
        return
    decision = network.blueprint.plan.nodes[node.name]
    planned = next(each for each in decision.quantizers if each.input == 1)
    scales = numerics.weight_scales(values, numerics.QUANTIZED[decision.type], planned.axis, planned.block)
    scales = as_tensor(numerics.along(np.asarray(scales), planned.axis, values.ndim, planned.block)).to(quantizer.base)
    quantizer.base.copy_(torch.where(scales > 0, scales, quantizer.base))


def _bias(network: Network, layer: WeightedLayer) -> Weight | None:
    """Its own, or that of the Add that alone reads its result."""
    node, readers = layer.node, layer.node.outputs[0].outputs
    added = [network.weight_at.get((each.name, slot)) for each in readers if each.op == "Add" for slot in (0, 1)]
    bias = network.weight_at.get((node.name, 2)) or next(filter(None, added if len(readers) == 1 else ()), None)
    if bias is None or bias.values.numel() != layer.outputs or node.attrs.get("beta", 1.0) != 1:
        return None
    return bias if list(network.weight_at.values()).count(bias) == 1 else None
