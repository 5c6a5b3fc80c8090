"""Repairs a model's own Q/DQ nodes for TensorRT, which takes only signed, symmetric ones with positive scales.

Activations keep their scales, and so do weights that fit INT8.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from trtamp import numerics
from trtamp.graph.model import Builder, Model, Node, Variable, producer, redirect
from trtamp.graph.shape_inference import infer_types
from trtamp.numerics import FP32, INT8_MAX
from trtamp.passes.context import Context

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_OPERATORS = ("QuantizeLinear", "DequantizeLinear")


def standardise_quantizers(model: Model, context: Context) -> int:
    """ONNX Runtime's own Q/DQ operators mean the same as the standard ones."""
    nodes = [node for node in model.nodes() if node.domain == "com.microsoft" and node.op in _OPERATORS]
    for node in nodes:
        node.domain = None
    return len(nodes)


def repair_quantizers(model: Model, context: Context) -> int:
    builder, exported, moved = Builder(model), model.exported(), 0
    usable = [
        node
        for node in model.nodes()
        if node.kind in _OPERATORS and not node.attrs.get("block_size") and _has_constant_scale(node)
    ]
    usable = [node for node in usable if node.op == "DequantizeLinear" or node.outputs[0].name not in exported]
    for node in usable:
        if node.op == "DequantizeLinear" and node.constant(0) is not None and node.outputs[0].name not in exported:
            _repair_weight(node, builder)
    edits = _Insertions(builder)
    for node in (node for node in usable if node.op == "QuantizeLinear"):
        moved += _repair_pair(node, edits)
    for graph in model.graphs():
        graph.nodes = [
            each for node in graph.nodes for each in (*edits.before.get(node, ()), node, *edits.after.get(node, ()))
        ]
    model.graph.cleanup()
    infer_types(model)
    if moved:
        context.notes.append(
            f"TensorRT takes no zero points, so {moved} of the model's quantizers now have additions around them. "
            "Compiling the FP32 model gives an engine with fewer layers."
        )
    return len(usable)


class _Insertions:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.before: dict[Node, list[Node]] = {}
        self.after: dict[Node, list[Node]] = {}

    def shifted(self, tensor: gs.Tensor, shift: np.ndarray) -> Variable:
        result = self.builder.variable(f"{tensor.name}/shifted", tensor.dtype)
        return self.builder.add("Add", [tensor, self.builder.constant(f"{tensor.name}/shift", shift)], result)

    def feed(self, node: Node, tensor: gs.Tensor) -> None:
        """Make the new nodes' result the node's first input."""
        node.inputs[0] = tensor
        self.before[node] = self.builder.take()

    def subtract_after(self, node: Node, amount: np.ndarray) -> Variable:
        """Returns the node's result before the subtraction."""
        result = node.outputs[0]
        node.outputs[0] = raw = self.builder.variable(f"{result.name}/shifted", result.dtype)
        self.builder.add("Sub", [raw, self.builder.constant(f"{result.name}/shift", amount)], result)
        self.after[node] = self.builder.take()
        return raw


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


def _repair_pair(node: Node, edits: _Insertions) -> bool:
    """A zero point becomes a shift before the quantizer, which its readers take out again. The steps stay the same."""
    builder, readers = edits.builder, list(node.outputs[0].outputs)
    named = node.attrs.get("output_dtype")
    scale, zero = _parameters(node, helper.tensor_dtype_to_np_dtype(named) if named else _UINT8)
    paired = all(
        each.kind == "DequantizeLinear"
        and _has_constant_scale(each)
        and all(map(np.array_equal, _parameters(each, zero.dtype), (scale, zero)))
        for each in readers
    )
    if zero.dtype not in (_INT8, _UINT8) or not paired:
        return False
    offset = zero.astype(np.int64) - (128 if zero.dtype == _UINT8 else 0)
    if offset.any() and scale.ndim:
        return False
    scale = numerics.stored_scale(np.abs(scale), scale.dtype)
    for each in (node, *readers):
        _set_parameters(each, scale, builder)
    node.outputs[0].dtype = _INT8
    if not offset.any():
        return False
    source, shift = node.inputs[0], np.asarray(offset * scale.astype(np.float64), scale.dtype)
    edits.feed(node, edits.shifted(source, shift))
    for dequantize in readers:
        floats = dequantize.outputs[0]
        layers = {
            each: sums
            for each in floats.outputs
            if each.inputs[0] is floats and (sums := _weight_sums(each)) is not None
        }
        shifted = edits.subtract_after(dequantize, shift)
        for layer, sums in layers.items():
            if any(pads := layer.attrs.pop("pads", ())):  # padding means zero, which must be shifted too
                padded = builder.pad_as_conv(source, pads)
                integers = builder.add(
                    "QuantizeLinear", [edits.shifted(padded, shift), *node.inputs[1:]], f"{padded.name}/q"
                )
                edits.feed(layer, builder.add("DequantizeLinear", [integers, *node.inputs[1:]], f"{padded.name}/dq"))
            else:
                layer.inputs[0] = shifted
            edits.subtract_after(layer, (sums * shift.astype(np.float64)).astype(shift.dtype))
    return True


def _weight_sums(layer: Node) -> np.ndarray | None:
    """What a layer with a quantized weight makes of an input of ones, bias aside, if that is the same everywhere."""
    maker = producer(layer.inputs[1]) if layer.kind in ("Conv", "Gemm", "MatMul") else None
    if maker is None or maker.kind != "DequantizeLinear" or str(layer.attrs.get("auto_pad")).startswith("SAME"):
        return None
    quantizer = producer(maker.inputs[0])
    stored, scale, zero = (quantizer or maker).constant(0), maker.constant(1), maker.constant(2)
    if (
        stored is None
        or scale is None
        or zero is None
        or zero.dtype != _INT8
        or zero.any()
        or maker.attrs.get("block_size")
    ):
        return None
    scale = numerics.along(scale, maker.attrs.get("axis", 1), stored.ndim)
    weight = numerics.dequantize(numerics.quantize(stored, scale) if quantizer else stored, scale).astype(np.float64)
    if layer.op == "Conv":
        return weight.sum(tuple(range(1, weight.ndim)), keepdims=True)[:, 0]
    return weight.sum(layer.attrs.get("transB", 0)) * layer.attrs.get("alpha", 1.0) if weight.ndim == 2 else None
