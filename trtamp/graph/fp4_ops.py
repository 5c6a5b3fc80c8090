"""TensorRT's operator that quantizes an activation to NVFP4: its types, and a form that ONNX Runtime can run."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.errors import InputError
from trtamp.graph.model import Builder, Model, Node, Variable, producer
from trtamp.graph.shape_inference import infer_types
from trtamp.numerics import FP4_BLOCK, FP8, FP32, NVFP4, amp_cast, dequantize

_DOMAIN, _OPERATOR = "trt", "TRT_FP4DynamicQuantize"
FP4_QUANTIZE = f"{_DOMAIN}.{_OPERATOR}"
_SCALE_TYPE = onnx.TensorProto.FLOAT8E4M3FN
_HALVES = (np.arange(16, dtype=np.uint8).view(NVFP4.dtype).astype(FP32) * 2).astype(np.int8)
"""By bit pattern: twice the value, which is whole."""


def quantized_to_fp4(x: gs.Tensor, top: float, builder: Builder) -> list[Variable]:
    """The FP4 values of `x`, and an FP8 scale for each block of its last axis, in units of `top`."""
    operands = [x, builder.constant(f"{x.name}/tensor_scale", np.float32(top))]
    values = builder.variable(f"{x.name}/q", NVFP4.dtype, x.shape and list(x.shape))
    node = builder.add(_OPERATOR, operands, values, axis=-1, block_size=FP4_BLOCK, scale_type=_SCALE_TYPE).inputs[0]
    node.domain = _DOMAIN
    node.outputs.append(builder.variable(f"{x.name}/block_scales", FP8.dtype, scales_shape(node, x.shape)))
    for each in node.outputs:
        each.declared = onnx.ValueInfoProto()
    return list(node.outputs)


def scales_shape(node: Node, shape: Any) -> list[Any] | None:
    """That of the node's second result, for an input of this shape."""
    if not shape:
        return None
    sizes, axis = list(shape), _axis(node)
    sizes[axis] = sizes[axis] // FP4_BLOCK if isinstance(sizes[axis], int) else None
    return sizes


def import_fp4_domain(model: Model) -> None:
    if _quantizers(model) and all(entry.domain != _DOMAIN for entry in model.header.opset_import):
        model.header.opset_import.add(domain=_DOMAIN, version=1)


def type_fp4_nodes(model: Model) -> None:
    """ONNX infers up to each such node, and on from it once its results are declared."""
    nodes = _quantizers(model)
    for node in nodes:
        settings = len(node.inputs), len(node.outputs), node.attrs.get("block_size"), node.attrs.get("scale_type")
        if settings != (2, 2, FP4_BLOCK, _SCALE_TYPE) or (top := node.constant(1)) is None or top.size != 1:
            raise InputError(
                f"{node.name!r} is no NVFP4 quantizer: that has one constant scale, blocks of {FP4_BLOCK} and FP8 "
                "scales for them. Export the model again."
            )
        for output, to in zip(node.outputs, (NVFP4, FP8), strict=True):
            output.dtype, output.declared = to.dtype, output.declared or onnx.ValueInfoProto()
    while pending := [node for node in nodes if any(each.shape is None for each in node.outputs)]:
        infer_types(model)
        if not (ready := [node for node in pending if node.inputs[0].shape]):
            break
        for node in ready:
            shape = node.inputs[0].shape
            node.outputs[0].shape, node.outputs[1].shape = list(shape), scales_shape(node, shape)


def spell_out_fp4(model: Model) -> None:
    """The same values with no FP4 tensor, for which ONNX Runtime has no kernels. The arithmetic is FP32."""
    readers = set(filter(_reads_fp4, model.nodes()))
    if not (readers or _quantizers(model)):
        return
    builder = Builder(model)
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            if node.kind == FP4_QUANTIZE:
                _quantize(node, builder)
            elif node in readers and node.constant(0) is None:
                _dequantize(node, builder)
            elif node in readers:
                _as_int8(node, builder)
            nodes += builder.take() or [node]
        graph.nodes = nodes
    model.graph.cleanup()


def _quantizers(model: Model) -> list[Node]:
    return [node for node in model.nodes() if node.kind == FP4_QUANTIZE]


def _reads_fp4(node: Node) -> bool:
    return node.kind == "DequantizeLinear" and node.inputs[0].dtype == NVFP4.dtype


def _axis(node: Node) -> int:
    return node.attrs.get("axis", 1)


class _Blocks:
    """Makes nodes on a tensor whose blocks have an axis of their own, right after `axis`."""

    def __init__(self, node: Node, builder: Builder) -> None:
        self._builder, self._stem, self._axis = builder, node.outputs[0].name, _axis(node)
        self.within = self._numbers(self._axis + (self._axis >= 0))

    def op(self, name: str, *inputs: gs.Tensor | float, **attrs: Any) -> Variable:
        return self._builder.compute(name, inputs, self._stem, **attrs)

    def wide(self, tensor: gs.Tensor) -> gs.Tensor:
        return tensor if tensor.dtype == FP32 else self.op("Cast", tensor, to=onnx.TensorProto.FLOAT)

    def apart(self, tensor: gs.Tensor) -> Variable:
        def sizes(**part: int) -> Variable:
            return self._builder.add("Shape", [tensor], self._stem, **part)

        after = {"start": self._axis + 1} if self._axis != -1 else {"end": 0}
        own = sizes(start=self._axis, **({"end": self._axis + 1} if self._axis != -1 else {}))
        block = self._numbers(FP4_BLOCK)
        parts = [sizes(end=self._axis), self._builder.add("Div", [own, block], self._stem), block, sizes(**after)]
        return self.op("Reshape", tensor, self._builder.add("Concat", parts, self._stem, axis=0), allowzero=1)

    def joined(self, blocks: gs.Tensor, like: gs.Tensor, result: Variable) -> Variable:
        shape = self._builder.add("Shape", [like], self._stem)
        return self._builder.add("Reshape", [blocks, shape], result, allowzero=1)

    def _numbers(self, *values: int) -> gs.Constant:
        return self._builder.constant(f"{self._stem}/number", np.array(values, np.int64))


def _quantize(node: Node, builder: Builder) -> None:
    """The values come out in FP32."""
    make, (values, scales) = _Blocks(node, builder), node.outputs
    op, x, top = make.op, make.wide(node.inputs[0]), amp_cast(node.inputs[1].values, FP32).reshape(())
    node.inputs, node.outputs = [], []
    values.dtype, values.declared = FP32, None
    unit = [builder.constant(f"{scales.name}/unit", each) for each in (top, np.zeros((), FP8.dtype))]
    blocks = make.apart(x)
    peaks = op("ReduceMax", op("Abs", blocks), make.within, keepdims=0)
    builder.add("QuantizeLinear", [op("Div", peaks, NVFP4.limit), *unit], scales)
    # A scale that has rounded to zero makes its block zero, whatever the values are.
    divisors = op("Max", op("DequantizeLinear", scales, *unit), float(np.finfo(FP32).tiny))
    steps = op("Clip", op("Div", blocks, op("Unsqueeze", divisors, make.within)), NVFP4.least, NVFP4.limit)
    gaps = op("Clip", op("Floor", op("Mul", op("Abs", steps), 0.5)), 0.5, 2.0)
    make.joined(op("Mul", op("Round", op("Div", steps, gaps)), gaps), x, values)


def _dequantize(node: Node, builder: Builder) -> None:
    make, (values, scales), result = _Blocks(node, builder), node.inputs[:2], node.outputs[0]
    node.inputs, node.outputs = [], []
    products = make.op("Mul", make.apart(values), make.op("Unsqueeze", make.wide(scales), make.within))
    builder.cast(make.joined(products, values, builder.variable(f"{result.name}/wide", FP32)), result)


def _as_int8(node: Node, builder: Builder) -> None:
    """A weight stays one byte for each value: twice its own, with half the scales."""
    weight, scales, result = node.inputs[0], node.inputs[1], node.outputs[0]
    maker = producer(scales)
    stored, top = (maker.constant(0), maker.constant(1)) if maker and maker.kind == "DequantizeLinear" else (None, None)
    if stored is not None and top is not None and top.size == 1:
        halved: gs.Tensor = builder.constant(f"{scales.name}/halved", dequantize(stored, top.astype(FP32) / 2))
    else:
        halved = builder.compute("Mul", [_Blocks(node, builder).wide(scales), 0.5], scales.name)
    halves = builder.constant(f"{weight.name}/halves", _HALVES[weight.values.view(np.uint8)])
    attrs = {key: node.attrs[key] for key in ("axis", "block_size") if key in node.attrs}
    node.inputs, node.outputs = [], []
    builder.cast(builder.compute("DequantizeLinear", [halves, halved], result.name, **attrs), result)
