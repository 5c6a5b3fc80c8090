"""Rewrites a typed model to FP32 with explicit rounding.

ONNX Runtime's CPU kernels silently widen FP16, which hides overflow, and have almost no BF16. So every operator runs
in FP32, as TensorRT's accumulators do, and each narrow result is cast to its type and back.
"""

from __future__ import annotations

import zlib

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from trtamp import numerics
from trtamp.graph.model import Builder, Model, Node, producer, redirect
from trtamp.graph.operators import Trait, has
from trtamp.graph.session import LARGE_MODEL
from trtamp.numerics import FP32, NARROW

_NARROW_CODES = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in NARROW}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "softmax_precision")


def widen(source: Model, rounding: bool = True) -> Model:
    """An all-FP32 copy. Without `rounding`, it is the model as its author meant it: the reference."""
    model = source.copy()
    builder, exported = Builder(model), model.exported()
    # A large model's weights are widened one at a time while it runs, so that they are never all in memory twice.
    lazily = sum(each.values.size for each in model.constants()) * FP32.itemsize > LARGE_MODEL
    rounded = {
        tensor.name: tensor.dtype
        for node in model.nodes()
        for tensor in node.outputs
        if rounding and tensor.dtype in NARROW and _rounds(node)
    }
    for tensor in model.tensors().values():
        if tensor.dtype in NARROW:
            if isinstance(tensor, gs.Variable):
                tensor.dtype = FP32
            elif not lazily or tensor.values.ndim < 2:
                tensor.values = numerics.amp_cast(tensor.values, FP32)
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            if not lazily and _dequantize_weight(node, exported):
                continue
            _widen_attributes(node)
            if has(node, Trait.RANDOM):  # the reference and the candidate must draw the same numbers
                node.attrs.setdefault("seed", float(zlib.crc32(node.name.encode()) % 2**20))
            for slot, tensor in enumerate(node.inputs):
                if tensor.dtype in NARROW:
                    node.inputs[slot] = builder.cast(tensor, builder.variable(f"{tensor.name}/wide", FP32))
            nodes += [*builder.take(), node]
            for slot, tensor in enumerate(node.outputs):
                if tensor.name in rounded:
                    node.outputs[slot] = builder.variable(f"{tensor.name}/exact", FP32)
                    narrow = builder.variable(f"{tensor.name}/narrow", rounded[tensor.name])
                    builder.cast(builder.cast(node.outputs[slot], narrow), tensor)
            nodes += builder.take()
        graph.nodes = nodes
    return model


def _rounds(node: Node) -> bool:
    """TensorRT folds a DequantizeLinear into its reader, so that result is never rounded."""
    if node.kind == "DequantizeLinear" or node.bodies:
        return False
    if has(node, Trait.SELECTS):
        makers = filter(None, map(producer, node.inputs))
        return not has(node, Trait.MOVES) and any(maker.kind == "DequantizeLinear" for maker in makers)
    return True


def _widen_attributes(node: Node) -> None:
    for key, value in node.attrs.items():
        if key in _TYPE_ATTRIBUTES and isinstance(value, int) and value in _NARROW_CODES:
            node.attrs[key] = onnx.TensorProto.FLOAT
        elif isinstance(value, onnx.TensorProto) and value.data_type in _NARROW_CODES:
            node.attrs[key] = numpy_helper.from_array(numpy_helper.to_array(value).astype(FP32))


def _dequantize_weight(node: Node, exported: set[str]) -> bool:
    """Replace a plain INT8 weight by its values, which the runtime can then pack for speed."""
    if node.kind != "DequantizeLinear" or node.attrs.get("block_size") or not node.outputs[0].outputs:
        return False
    integers, scale, zero = node.constant(0), node.constant(1), node.constant(2)
    if integers is None or scale is None or zero is None or integers.dtype != np.int8 or zero.any():
        return False
    if node.outputs[0].name in exported:
        return False
    values = numerics.dequantize(integers, numerics.along(scale, node.attrs.get("axis", 1), max(integers.ndim, 1)))
    redirect(node.outputs[0], gs.Constant(node.outputs[0].name, np.asarray(values)))
    return True
