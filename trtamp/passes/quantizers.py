"""Repairs a model's own Q/DQ nodes for TensorRT, which takes only signed, symmetric ones with positive scales.

Scales that TensorRT accepts stay as they are.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from trtamp import numerics
from trtamp.graph.inference import infer_types
from trtamp.graph.model import Builder, Model, Node, producer, redirect
from trtamp.numerics import FP32, INT8_MAX

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_OPERATORS = ("QuantizeLinear", "DequantizeLinear")


def standardise_quantizers(model: Model) -> None:
    """ONNX Runtime's own Q/DQ operators mean the same as the standard ones."""
    for node in model.nodes():
        if node.domain == "com.microsoft" and node.op in _OPERATORS:
            node.domain = None


def repair_quantizers(model: Model) -> int:
    """Returns how many activations had to change their scale, because their range was not symmetric."""
    builder, exported, rescaled = Builder(model), model.exported(), 0
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            if node.kind in _OPERATORS and not node.attrs.get("block_size") and _has_constant_scale(node):
                if node.op == "QuantizeLinear":
                    rescaled += _repair_pair(node, builder, exported)
                elif node.constant(0) is not None and node.outputs[0].name not in exported:
                    _repair_weight(node, builder)
            nodes += [*builder.take(), node]
        graph.nodes = nodes
    model.graph.cleanup()
    infer_types(model)
    return rescaled


def _has_constant_scale(node: Node) -> bool:
    return all(isinstance(each, gs.Constant) for each in node.inputs[1:] if each.name)


def _parameters(node: Node, default: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    scale, zero = node.inputs[1].values, node.constant(2)
    scale = scale.reshape(()) if scale.size == 1 else scale
    return scale, np.zeros(scale.shape, default) if zero is None else zero.reshape(scale.shape)


def _set_parameters(node: Node, scale: np.ndarray, builder: Builder) -> None:
    if not np.array_equal(scale.ravel(), node.inputs[1].values.ravel()) or scale.shape != node.inputs[1].values.shape:
        node.inputs[1] = builder.constant(f"{node.name}/scale", scale)
    zero = node.constant(2)
    if zero is None or zero.dtype != _INT8 or zero.any() or zero.shape != scale.shape:
        node.set_operand(2, builder.constant(f"{node.name}/zero_point", np.zeros(scale.shape, _INT8)))
    if node.op == "QuantizeLinear":
        node.attrs.pop("output_dtype", None)


def _repair_weight(node: Node, builder: Builder) -> None:
    integers = node.inputs[0].values
    if integers.dtype not in (_INT8, _UINT8, np.dtype(np.int32)):
        return
    scale, zero = _parameters(node, integers.dtype)
    axis, rank = node.attrs.get("axis", 1) if scale.ndim else None, integers.ndim
    if integers.dtype == _INT8 and not zero.any() and np.all(scale > 0):
        return _set_parameters(node, scale, builder)
    steps = (integers.astype(np.int64) - numerics.along(zero, axis, rank)) * numerics.along(
        np.sign(scale), axis, rank
    ).astype(np.int8)
    values = np.asarray(steps * numerics.along(np.abs(scale).astype(np.float64), axis, rank))
    if integers.dtype == np.int32:  # a bias, which TensorRT wants in float
        return redirect(node.outputs[0], builder.constant(f"{node.name}/float", values.astype(scale.dtype)))
    wanted = np.abs(scale)
    if steps.min(initial=0) < -128 or steps.max(initial=0) > INT8_MAX:
        wanted = np.maximum(wanted, numerics.peaks(values.astype(FP32), axis) / INT8_MAX)
    repaired = numerics.stored_scale(wanted, scale.dtype)
    requantized = numerics.quantize(values.astype(FP32), numerics.along(repaired, axis, rank))
    node.inputs[0] = builder.constant(f"{node.name}/int8", requantized)
    return _set_parameters(node, repaired, builder)


def _repair_pair(node: Node, builder: Builder, exported: set[str]) -> bool:
    readers = list(node.outputs[0].outputs)
    named = node.attrs.get("output_dtype")
    scale, zero = _parameters(node, helper.tensor_dtype_to_np_dtype(named) if named else _UINT8)
    paired = all(
        each.kind == "DequantizeLinear"
        and _has_constant_scale(each)
        and all(map(np.array_equal, _parameters(each, zero.dtype), (scale, zero)))
        for each in readers
    )
    if zero.dtype not in (_INT8, _UINT8) or not paired or node.outputs[0].name in exported:
        return False
    offset = zero.astype(np.int64) - (128 if zero.dtype == _UINT8 else 0)
    wanted = np.abs(scale.astype(np.float64)) * np.where(
        offset, np.maximum(128 + offset, INT8_MAX - offset) / INT8_MAX, 1
    )
    source = producer(node.inputs[0])
    # Quantizers drop a Relu where an unsigned range does its job.
    if np.all(offset == -128) and not (source and source.kind == "Relu"):
        node.inputs[0] = builder.add(
            "Relu", [node.inputs[0]], builder.variable(f"{node.name}/positive", node.inputs[0].dtype)
        )
    for each in (node, *readers):
        _set_parameters(each, numerics.stored_scale(wanted, scale.dtype), builder)
    node.outputs[0].dtype = _INT8
    return bool(offset.any())
