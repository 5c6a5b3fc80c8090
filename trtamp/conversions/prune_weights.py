"""Zeroes weights: whole weak channels, or two of every four."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from trtamp.graph.edit import WEIGHTED, over_weight, set_constant
from trtamp.graph.model import Builder, Model, Node
from trtamp.graph.op_table import output_axis
from trtamp.graph.sparsity import gains_from_sparsity, is_sparse, strongest_pairs, summed_axis
from trtamp.graph.weighted_layer import as_layer
from trtamp.numerics import is_float


def prune_channels(model: Model, threshold: float, operators: Collection[str] = WEIGHTED) -> int:
    """An output channel whose squared weights sum to at most `threshold` gets zero weights and bias. Shapes stay.

    Returns how many channels that is.
    """
    builder, pruned = Builder(model), 0
    for layer in (node for node in model.nodes() if node.kind in operators):
        weight = layer.constant(1)
        if weight is None or weight.ndim < 2 or not weight.size or not is_float(weight.dtype):
            continue
        weak = _energies(layer, weight) <= threshold
        if not weak.any():
            continue
        set_constant(layer, 1, _zeroed(weight, over_weight(layer, weak)), builder, "weight")
        for node, slot, where in _biases(layer, weak):
            set_constant(node, slot, _zeroed(node.inputs[slot].values, where), builder, "bias")
        pruned += int(weak.sum())
    return pruned


def prune_two_of_four(model: Model, operators: Collection[str] = WEIGHTED) -> int:
    """Keeps the two largest of every four input channels' weights. Returns how many layers that changes."""
    builder, pruned = Builder(model), 0
    for layer in filter(None, (as_layer(node) for node in model.nodes() if node.kind in operators)):
        axis = summed_axis(layer.node, layer.weight_slot)
        if gains_from_sparsity(layer) and not is_sparse(layer.weight, axis):
            values = _zeroed(layer.weight, ~strongest_pairs(layer.weight, axis))
            set_constant(layer.node, layer.weight_slot, values, builder, "weight")
            pruned += 1
    return pruned


def _zeroed(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    return np.where(where, np.zeros((), values.dtype), values)


def _energies(layer: Node, weight: np.ndarray) -> np.ndarray:
    squares = np.square(weight, dtype=np.float64, casting="unsafe")
    if layer.op == "ConvTranspose":
        groups = layer.attrs.get("group", 1)
        return squares.reshape(groups, len(weight) // groups, weight.shape[1], -1).sum((1, 3)).ravel()
    return squares.sum(tuple(axis for axis in range(weight.ndim) if axis != output_axis(layer)))


def _biases(layer: Node, weak: np.ndarray) -> Iterator[tuple[Node, int, np.ndarray]]:
    """The layer's own bias, or else that of an Add which alone reads it; each with `weak` shaped to fit."""
    readers = layer.outputs[0].outputs
    if layer.constant(2) is not None:
        yield layer, 2, weak
    elif len(readers) == 1 and readers[0].kind == "Add":
        where = weak.reshape(-1, *[1] * (len(layer.inputs[1].shape) - 2) * (layer.op != "MatMul"))
        for slot in (0, 1):
            bias = readers[0].constant(slot)
            if bias is not None and bias.size == weak.size and bias.shape[-where.ndim :] == where.shape:
                yield readers[0], slot, where
