"""Folds BatchNormalization into the Conv, ConvTranspose, Gemm or MatMul before it."""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np

from trtamp.graph.edit import (
    WEIGHTED,
    drop_detached,
    hand_result_to_producer,
    is_private,
    is_training,
    output_channels,
    over_weight,
    set_constant,
)
from trtamp.graph.model import Builder, Model, Node, producer
from trtamp.numerics import FP32
from trtamp.passes.context import Context

Affine = tuple[np.ndarray, np.ndarray]
"""a and c, with norm(x) = a*x + c."""


def fold_batch_norms(model: Model, context: Context) -> int:
    """Returns how many were folded. Nodes named in `spare` stay.

    One also stays if it is training, if a parameter is not constant, or if the tensor before it has another reader
    or is an output. A weight that other nodes share is copied. The layer's bias may be an Add of its own.
    """
    builder, exported, folded = Builder(model), model.exported(), 0
    for norm, (a, c), members in constant_norms(model, context.spare):
        if not is_private(norm.inputs[0], members, exported):
            continue
        layer, adder = norm.inputs[0].inputs[0], None
        if layer.kind == "Add" and (found := _bias_add(layer, len(a), members, exported)):
            adder, (layer, slot) = layer, found
        if not (has_constant_parameters(layer) and _channels_are_outputs(layer) and output_channels(layer) == len(a)):
            continue
        if adder:
            bias = adder.inputs[slot].values
            set_constant(adder, slot, (a * bias.ravel() + c).astype(FP32).reshape(bias.shape), builder, "bias")
        weight = layer.inputs[1].values * over_weight(layer, a).astype(FP32)
        bias = None if adder and layer.operand(2) is None else a * bias_of(layer) + (0 if adder else c)
        set_parameters(layer, weight, bias, builder)
        hand_result_to_producer(norm)
        layer.inherit(norm)
        folded += 1
    drop_detached(model)
    return folded


def constant_norms(model: Model, spare: Container[str]) -> Iterator[tuple[Node, Affine, set[Node]]]:
    """Each BatchNormalization that is a fixed affine map, with the nodes of its graph."""
    for graph in model.graphs():
        members = set(graph.nodes)
        for norm in list(graph.nodes):
            if norm.kind == "BatchNormalization" and norm.name not in spare and (affine := _affine(norm)):
                yield norm, affine, members


def has_constant_parameters(layer: Node) -> bool:
    weight = layer.constant(1) if layer.kind in WEIGHTED else None
    return weight is not None and weight.dtype == FP32 and (layer.operand(2) is None or layer.constant(2) is not None)


def bias_of(layer: Node) -> np.ndarray | float:
    bias = layer.constant(2)
    return 0.0 if bias is None else bias * layer.attrs.get("beta", 1.0)


def set_parameters(layer: Node, weight: np.ndarray, bias: np.ndarray | None, builder: Builder) -> None:
    set_constant(layer, 1, weight, builder, "weight")
    if bias is not None:
        layer.op = "Gemm" if layer.op == "MatMul" else layer.op
        layer.attrs.pop("beta", None)
        set_constant(layer, 2, bias.astype(FP32), builder, "bias")


def _channels_are_outputs(layer: Node) -> bool:
    """Only with two axes is a MatMul's last axis the one that BatchNormalization scales."""
    return layer.op != "MatMul" or len(layer.inputs[1].shape) == len(layer.inputs[0].shape or ()) == 2


def _affine(norm: Node) -> Affine | None:
    parameters = [values for slot in range(1, 5) if (values := norm.constant(slot)) is not None and values.ndim == 1]
    if len(parameters) < 4 or is_training(norm):
        return None
    gain, offset, mean, variance = (values.astype(np.float64) for values in parameters)
    with np.errstate(all="ignore"):
        a = gain / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return (a, offset - a * mean) if np.isfinite(a).all() else None


def _bias_add(adder: Node, channels: int, members: set[Node], exported: set[str]) -> tuple[Node, int] | None:
    """The layer to which it adds one constant for each channel, and that constant's slot."""
    for slot in (0, 1):
        bias, layer = adder.constant(slot), producer(adder.inputs[1 - slot])
        if bias is None or layer is None or not is_private(adder.inputs[1 - slot], members, exported):
            continue
        shape = (channels, *[1] * (len(layer.inputs[1].shape) - 2)) if has_constant_parameters(layer) else None
        if shape and bias.shape in (shape, (1, *shape)):
            return layer, slot
    return None
