"""Folds constant scales and shifts, such as layer scale or a norm's gain, into the weights beside them."""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import onnx_graphsurgeon as gs

from trtamp import numerics
from trtamp.graph.edit import bypass, drop_detached, hand_result_to_producer, over_weight, set_constant
from trtamp.graph.model import Builder, Model, Node, data_readers, producer
from trtamp.graph.weighted_layer import as_layer
from trtamp.numerics import FP16_MAX, FP32
from trtamp.passes.batch_norm import bias_of, has_constant_parameters, set_parameters
from trtamp.passes.context import Context

_PEAKS = (2.0**-7, 2.0**10)  # weights that leave these would lose bits, or room, in FP16
_MILD_SPREAD = 8.0


def fold_scales(model: Model, context: Context) -> int:
    builder, exported, folded = Builder(model), model.exported(), 0
    for node in list(model.graph.nodes):
        constants = [slot for slot, each in enumerate(node.inputs) if isinstance(each, gs.Constant)]
        if node.kind not in ("Mul", "Div", "Add") or len(constants) != 1 or node.name in context.spare:
            continue
        slot, values = 1 - constants[0], node.inputs[constants[0]].values
        if (
            values.dtype != FP32
            or (node.kind == "Div" and slot)
            or not (shape := node.inputs[slot].shape)
            or values.ndim > len(shape)
        ):
            continue
        with np.errstate(all="ignore"):
            values = 1 / values if node.kind == "Div" else values
        if values.size and np.abs(values).max() <= FP16_MAX:  # not a mask's fill
            folded += _into_the_layer_before(node, slot, values, builder, exported) or _into_the_layers_after(
                node, slot, values, builder, exported
            )
    drop_detached(model)
    return folded


def _into_the_layer_before(
    node: Node, slot: int, values: np.ndarray, builder: Builder, exported: Container[str]
) -> bool:
    """Through Transposes, and through the Add that has the layer's bias."""
    tensor, between, bias = node.inputs[slot], [], None
    values = values.reshape((1,) * (len(tensor.shape) - values.ndim) + values.shape)
    while (maker := producer(tensor)) and len(tensor.outputs) == 1 and tensor.name not in exported:
        between.append(tensor)
        if maker.kind == "Transpose" and bias is None:
            values, tensor = (
                values.transpose(np.argsort(maker.attrs.get("perm", range(values.ndim)[::-1]))),
                maker.inputs[0],
            )
        elif (
            maker.kind == "Add"
            and bias is None
            and (at := [each for each in (0, 1) if maker.constant(each) is not None])
        ):
            bias, tensor = (maker, at[0]), maker.inputs[1 - at[0]]
        else:
            break
    else:
        return False
    layer = as_layer(maker)
    if not (layer and layer.is_plain and has_constant_parameters(maker)) or len(tensor.shape or ()) != values.ndim:
        return False
    if (channels := _by_channel(values, layer.channel_axis, layer.outputs)) is None:
        return False
    if node.kind == "Add" and bias:
        set_constant(*bias, bias[0].inputs[bias[1]].values + values, builder, "bias")
    elif node.kind == "Add" and maker.kind != "MatMul":
        set_parameters(maker, layer.weight, np.asarray(bias_of(maker) + channels), builder)
    elif node.kind == "Add" or not _keeps_its_bits(layer.weight, weight := layer.weight * over_weight(maker, channels)):
        return False
    else:
        set_parameters(maker, weight, None if maker.operand(2) is None else bias_of(maker) * channels, builder)
        if bias:
            spread = channels.reshape(-1, *[1] * len(layer.kernel))
            set_constant(*bias, bias[0].inputs[bias[1]].values * spread, builder, "bias")
    for each in between:  # a name that stays must keep its values
        each.name, each.declared = builder.tensor_names.fresh(f"{each.name}/scaled"), None
    node.inputs = [node.inputs[slot]]
    hand_result_to_producer(node)
    maker.inherit(node)
    return True


def _into_the_layers_after(
    node: Node, slot: int, values: np.ndarray, builder: Builder, exported: Container[str]
) -> bool:
    """A scale that evens out its channels stays, since the layers would round their input more coarsely without it."""
    result, sizes = node.outputs[0], np.abs(values)
    if node.kind == "Add" or result.name in exported or not 0 < sizes.max() / _MILD_SPREAD <= sizes.min():
        return False
    weights = {}
    for reader in data_readers(result):
        layer = as_layer(reader)
        if not (layer and layer.is_plain and has_constant_parameters(reader)):
            return False
        channels = _by_channel(values, layer.channel_axis, layer.channels)
        if channels is None or (values.size > 1 and node.inputs[slot].shape[layer.channel_axis] != layer.channels):
            return False
        weights[reader] = layer.from_matrix(layer.matrix(layer.weight) * channels.reshape(layer.groups, 1, -1, 1))
        if not _keeps_its_bits(layer.weight, weights[reader]):
            return False
    for reader, weight in weights.items():
        set_constant(reader, 1, weight, builder, "weight")
        reader.inherit(node)
    if weights:
        bypass(node, slot, exported)
    return bool(weights)


def _by_channel(values: np.ndarray, axis: int, count: int) -> np.ndarray | None:
    """None if they vary along another axis."""
    fits = values.size == 1 or (values.ndim >= -axis and values.shape[axis] == values.size == count)
    return np.broadcast_to(values.ravel(), count) if fits else None


def _keeps_its_bits(old: np.ndarray, new: np.ndarray) -> bool:
    before, after = (float(numerics.peaks(each, None)) for each in (old, new))
    return min(before, _PEAKS[0]) <= after <= max(before, _PEAKS[1])
