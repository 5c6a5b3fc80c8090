"""Folds BatchNormalization into the Conv, ConvTranspose, Gemm or MatMul before it."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from trtamp.graph.model import Builder, Model, Node, producer
from trtamp.graph.operators import output_axis
from trtamp.numerics import FP32, along


def fold_batch_norms(model: Model, spare: Container[str] = ()) -> int:
    """Returns how many were folded. Nodes named in `spare` stay.

    One also stays if it is training, if a parameter is not constant, or if the tensor before it has another reader
    or is an output. A weight that other nodes share is copied.
    """
    builder, exported = Builder(model), model.exported()
    folded = set()
    for graph in model.graphs():
        members = set(graph.nodes)
        for norm in graph.nodes:
            if norm.kind != "BatchNormalization" or norm.name in spare:
                continue
            between = norm.inputs[0]
            layer, affine = producer(between), _affine(norm)
            alone = len(between.outputs) == 1 and between.name not in exported
            if layer and layer in members and alone and affine and _fold(layer, *affine, builder):
                result = norm.outputs[0]
                norm.inputs.clear()
                norm.outputs.clear()
                layer.outputs = [result]
                layer.inherit(norm)
                folded.add(norm)
        graph.nodes = [node for node in graph.nodes if node not in folded]
    return len(folded)


def _affine(norm: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """a and c with norm(x) = a*x + c."""
    parameters = [values for slot in range(1, 5) if (values := norm.constant(slot)) is not None and values.ndim == 1]
    if len(parameters) < 4 or norm.attrs.get("training_mode") or any(each.name for each in norm.outputs[1:]):
        return None
    gain, offset, mean, variance = (values.astype(np.float64) for values in parameters)
    with np.errstate(all="ignore"):
        a = gain / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return (a, offset - a * mean) if np.isfinite(a).all() else None


def _fold(layer: Node, a: np.ndarray, c: np.ndarray, builder: Builder) -> bool:
    if layer.kind not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return False
    weight, bias = layer.constant(1), layer.constant(2)
    if weight is None or weight.dtype != FP32 or (layer.operand(2) is not None and bias is None):
        return False
    # Only with two axes is a MatMul's last axis the one that BatchNormalization scales.
    if layer.op == "MatMul" and (weight.ndim != 2 or len(layer.inputs[0].shape or ()) != 2):
        return False
    axis = output_axis(layer)
    groups = layer.attrs.get("group", 1) if layer.op == "ConvTranspose" else 1
    if weight.shape[axis] * groups != len(a):
        return False
    if layer.op == "ConvTranspose":  # rows are input channels, and each group has its own columns
        factors = a.reshape(groups, -1).repeat(len(weight) // groups, axis=0)
        factors = factors.reshape(factors.shape + (1,) * (weight.ndim - 2))
    else:
        factors = along(a, axis, weight.ndim)
    if bias is not None:
        c = c + a * bias * layer.attrs.get("beta", 1.0)
    layer.op = "Gemm" if layer.op == "MatMul" else layer.op
    layer.attrs.pop("beta", None)
    for slot, values in ((1, weight * factors.astype(FP32)), (2, c.astype(FP32))):
        old = layer.operand(slot)
        if old is not None and len(old.outputs) == 1:
            old.values = values
        else:
            layer.set_operand(slot, builder.constant(f"{layer.name}/{('weight', 'bias')[slot - 1]}", values))
    return True
