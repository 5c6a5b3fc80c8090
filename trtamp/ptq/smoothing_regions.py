"""Finds where a per-channel factor can be folded into the weights on both sides of a tensor.

A region is the tensors that must be scaled together: those joined by operators that commute with a positive factor
per channel. It can be scaled if weights take the factor in at every source and take it out at every reader.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, producer
from trtamp.graph.op_table import Trait, has
from trtamp.graph.weighted_layer import WeightedLayer, as_layer
from trtamp.numerics import FP32

Constants = dict[tuple[Node, int], np.ndarray]

_POINTWISE = {"Relu", "LeakyRelu", "Identity", "Neg", "Abs"}
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}


@dataclass
class Region:
    tensors: dict[str, int] = field(default_factory=dict)
    """Each with its channel axis, counted from the end."""
    readers: list[WeightedLayer] = field(default_factory=list)
    """Their input channels are multiplied by the factors."""
    sources: list[tuple[Node, int, int]] = field(default_factory=list)
    """(node, input, axis from the end): constants that are divided by the factors along that axis."""
    window: slice = field(default_factory=lambda: slice(None))
    """The channels of its readers that it covers. That is not all where they read it through a Concat."""
    joined: list[tuple[WeightedLayer, slice]] = field(default_factory=list)
    """Further layers that read it through a Concat, and where its channels lie in theirs."""


def widened(factors: np.ndarray, layer: WeightedLayer, window: slice) -> np.ndarray:
    whole = np.ones(layer.channels)
    whole[window] = factors
    return whole


def find_region(layer: WeightedLayer, untouchable: Container[Node], exported: Container[str]) -> Region | None:
    """The region around a layer's input, or None if it cannot be scaled exactly."""
    joiner = producer(layer.input)
    if not (joiner and _joined_for(joiner, exported)):
        return _grown(layer.input, layer.channel_axis, layer.channels, untouchable, exported)
    for part in joiner.inputs:  # a bottleneck's own branch has no other reader
        region = _grown(part, layer.channel_axis, part.shape[1], untouchable, exported)
        if region and not region.readers and len(region.joined) == 1:
            return Region({layer.input.name: layer.channel_axis}, [layer], region.sources, region.joined[0][1])
    return None


def _joined_for(node: Node, exported: Container[str]) -> WeightedLayer | None:
    """The Conv for which alone a Concat joins two tensors' channels, as after two Convs were merged."""
    if node.kind != "Concat" or node.attrs["axis"] != 1 or len(node.inputs) != 2 or node.inputs[0] is node.inputs[1]:
        return None
    result, known = node.outputs[0], all(each.shape and isinstance(each.shape[1], int) for each in node.inputs)
    layer = as_layer(result.outputs[0]) if len(result.outputs) == 1 and result.name not in exported else None
    return layer if known and layer and layer.kernel and layer.groups == 1 and layer.input is result else None


def _grown(
    start: gs.Tensor,
    start_axis: int,
    channels: int,
    untouchable: Container[Node],
    exported: Container[str],
) -> Region | None:
    region = Region()
    pending = [(start, start_axis)]
    axes = region.tensors
    linked: set[Node] = set()
    while pending:
        tensor, axis = pending.pop()
        if tensor.name in axes:
            if axes[tensor.name] != axis:
                return None
            continue
        axes[tensor.name] = axis
        maker = producer(tensor)
        if maker is None or tensor.name in exported:
            return None
        for node, is_maker in [(maker, True), *((each, False) for each in dict.fromkeys(tensor.outputs))]:
            if node.reads_only_shape or node in linked:
                continue
            if node in untouchable:
                return None
            if not is_maker and (reader := as_layer(node)):
                if (
                    not reader.is_plain
                    or reader.input is not tensor
                    or reader.channel_axis != axis
                    or node.operand(2) is tensor
                ):
                    return None
                region.readers.append(reader)
            elif not is_maker and (reader := _joined_for(node, exported)):
                if reader.node in untouchable or reader.channel_axis != axis:
                    return None
                first = 0 if node.inputs[0] is tensor else reader.channels - channels
                region.joined.append((reader, slice(first, first + channels)))
            elif is_maker and (constants := _absorbing(node, axis, channels)) is not None:
                region.sources += [(node, *each) for each in constants]
            elif (others := _passing(node, axis)) is None:
                return None
            else:
                linked.add(node)
                pending += others
                region.sources += [
                    (node, slot, axis)
                    for slot in (0, 1)
                    if node.op in ("Add", "Sub") and node.constant(slot) is not None
                ]
    return region if all(each.channels == channels for each in region.readers) else None


def _absorbing(node: Node, axis: int, channels: int) -> list[tuple[int, int]] | None:
    """The constant inputs through which a node's output channels can be scaled."""
    constants = [slot for slot, each in enumerate(node.inputs) if isinstance(each, gs.Constant)]
    given = [slot for slot, each in enumerate(node.inputs) if each.name]
    if (layer := as_layer(node)) and layer.is_plain and (layer.channel_axis, layer.outputs) == (axis, channels):
        return (
            [(1, layer.output_axis - layer.weight.ndim), *[(2, -1)] * (2 in given)] if constants == given[1:] else None
        )
    if node.kind in ("LayerNormalization", "RMSNormalization") and axis == -1 and constants == given[1:]:
        return [(slot, -1) for slot in constants]
    if node.kind in ("BatchNormalization", "InstanceNormalization") and {1, 2} <= set(constants):
        return [(1, -1), (2, -1)] if len(node.inputs[0].shape or ()) + axis == 1 else None
    if node.kind == "Mul" and constants and node.inputs[constants[0]].values.size > 1:
        return [(constants[0], axis)]
    return None


def _passing(node: Node, axis: int) -> list[tuple[gs.Tensor, int]] | None:
    """The tensors, with their channel axes, that a node scales together."""
    first, result = node.inputs[0] if node.inputs else None, node.outputs[0]
    if first is None:
        return None
    rank = len(first.shape or ())
    if node.kind in _POINTWISE or (node.kind in _POOLS and rank + axis == 1):
        return [(first, axis), (result, axis)]
    if node.kind == "Slice" and (cut := node.constant(3)) is not None and rank and rank + axis not in cut % rank:
        return [(first, axis), (result, axis)]
    if node.kind == "Flatten" and node.attrs.get("axis", 1) == 1 and rank > 1 and set(first.shape[2:]) <= {1}:
        return [(first, 1 - rank), (result, -1)]
    if node.kind in ("Add", "Sub"):
        variables = [each for each in node.inputs if isinstance(each, gs.Variable)]
        return [(each, axis) for each in (*variables, result)]
    return None


def fuses_a_factor(tensor: gs.Tensor) -> bool:
    """Whether the tensor leaves a pointwise kernel, which does one more Mul for free.

    A Conv with its Add and Relu is one kernel that writes INT8, and a Mul after it might split that.
    """
    node = producer(tensor)
    while node is not None and (has(node, Trait.MOVES) or node.op in ("Relu", "Add", "MaxPool")):
        makers = [producer(each) for each in node.inputs if isinstance(each, gs.Variable)]
        node = next((each for each in makers if each and each.op == "Conv"), makers[0] if makers else None)
    # An input of the model is converted from FP32 by such a kernel too.
    return node is None or node.op != "Conv"


def folded(region: Region, factors: np.ndarray, earlier: Constants) -> Constants:
    """The constants that divide the region's channels by `factors`. `earlier` has those that are already changed."""
    changed: Constants = {}

    def current(node: Node, slot: int) -> np.ndarray:
        return changed.get((node, slot), earlier.get((node, slot), node.inputs[slot].values))

    for node, slot, axis in region.sources:
        changed[node, slot] = current(node, slot) / factors.astype(FP32).reshape(-1, *[1] * (-1 - axis))
    for layer, window in (*((each, region.window) for each in region.readers), *region.joined):
        matrix = with_columns_scaled(layer.matrix(current(layer.node, 1)), widened(factors, layer, window))
        changed[layer.node, 1] = layer.from_matrix(matrix)
    return changed


def with_columns_scaled(matrix: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return matrix * factors.astype(FP32).reshape(len(matrix), 1, -1, 1)
