"""Rewrites integer operators, which TensorRT refuses, to float ones between Q/DQ nodes.

They are those that ONNX Runtime's quantizers write: QLinear*, QGemm, MatMulInteger, ConvInteger and
DynamicQuantizeLinear. The values stay the same, up to ties.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.graph.model import ROUNDING_MARK, Builder, Model, Node, Variable, producer
from trtamp.graph.op_table import Trait, has
from trtamp.graph.shape_inference import infer_types
from trtamp.numerics import FP32, INT8, NVFP4
from trtamp.passes.context import Context

# The slots of each operand that is followed by its scale and zero point, and the slot of the result's scale.
_QLINEAR: dict[str, tuple[tuple[int, ...], int]] = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), ((0, 3), 6)),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), ((0,), 3)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), ((0,), 3)),
    "QLinearWhere": ((1, 4), 7),
    "QLinearConcat": ((), 0),
    "QGemm": ((0, 3), 7),
}
_BIAS = {"QLinearConv": 8, "QGemm": 6}


def rewrite_integer_operators(model: Model, context: Context) -> int:
    builder, before = Builder(model), set(model.nodes())
    for graph in model.graphs():
        rewriter = _Rewriter(builder)  # what it shares between nodes must be in their scope
        nodes: list[Node] = []
        for node in graph.nodes:
            nodes += rewriter.rewritten(node)
        graph.nodes = nodes
    model.graph.cleanup()
    infer_types(model)
    return len(before.symmetric_difference(model.nodes())) + 1  # the inferred types are a change too


class _Rewriter:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._centred: dict[str, gs.Tensor] = {}
        """For the integers of a DynamicQuantizeLinear: their distance from the zero point, in FP32."""
        self._points: dict[str, gs.Tensor] = {}
        self._signed: dict[object, gs.Tensor] = {}

    def rewritten(self, node: Node) -> list[Node]:
        """The nodes that take its place."""
        first = producer(node.inputs[0]) if node.inputs else None
        is_fp4 = any(each.dtype == NVFP4.dtype for each in node.inputs)
        if node.op in _QLINEAR and node.domain in (None, "com.microsoft") and not node.attrs.get("channels_last"):
            return self._linear(node)
        if node.kind == "DynamicQuantizeLinear":
            return self._dynamic(node)
        if node.kind in ("MatMulInteger", "ConvInteger"):
            return self._product(node)
        if node.kind == "DequantizeLinear" and isinstance(node.inputs[1], gs.Variable) and not is_fp4:
            return self._measured_scale(node)
        if node.kind == "DequantizeLinear" and first and first.kind == "Gather" and first.constant(0) is not None:
            return self._embedding(node, first)
        moves = (has(node, Trait.MOVES) and node.op not in ("Concat", "Where")) or node.kind in ("MaxPool", "Resize")
        if moves and first and first.kind == "QuantizeLinear" and first.inputs[1].shape in ((), (1,)):
            quantized = [each for each in node.outputs if each.dtype == node.inputs[0].dtype]
            node.inputs[0] = self._dequantized(first.outputs[0], *first.inputs[1:])
            before = self._builder.take()
            for each in quantized:
                self._quantize_result(node, each, first.inputs[1:])
            return [*before, node, *self._builder.take()]
        return [node]

    def _op(self, name: str, *inputs: gs.Tensor | float, **attrs: Any) -> Variable:
        return self._builder.compute(name, inputs, "integer", **attrs)

    def _dequantized(self, *inputs: gs.Tensor | None, **attrs: Any) -> Variable:
        return self._op("DequantizeLinear", *(each for each in inputs if each is not None and each.name), **attrs)

    def _quantize_result(self, node: Node, result: Variable, parameters: Sequence[gs.Tensor]) -> None:
        floats = self._builder.variable(f"{result.name}/float", FP32, result.shape)
        node.outputs[[each.name for each in node.outputs].index(result.name)] = floats
        self._builder.add("QuantizeLinear", [floats, *(each for each in parameters if each.name)], result)

    def _linear(self, node: Node) -> list[Node]:
        slots, result_slot = _QLINEAR[node.op]
        op = "Gemm" if node.op == "QGemm" else node.op.removeprefix("QLinear")
        slots = slots or tuple(range(2, len(node.inputs), 3))
        axis = {"Conv": 0, "Gemm": 1 - node.attrs.get("transB", 0), "MatMul": -1}.get(op, 0)
        inputs = [self._dequantized(*map(node.operand, range(slot, slot + 3)), axis=axis) for slot in slots]
        if (bias := node.operand(_BIAS.get(node.op, len(node.inputs)))) is not None:
            steps = self._op("Mul", self._op("Mul", node.inputs[1], node.inputs[4]), node.attrs.get("alpha", 1.0))
            inputs.append(self._op("Mul", self._op("Cast", bias, to=onnx.TensorProto.FLOAT), steps))
        parameters = node.inputs[result_slot : result_slot + 2]
        node.inputs = [*node.inputs[: op == "Where"], *inputs]
        node.op, node.domain = op, None
        node.attrs = {key: value for key, value in node.attrs.items() if key not in ("channels_last", "opset")}
        before = self._builder.take()
        if parameters and parameters[0].name:
            self._quantize_result(node, node.outputs[0], parameters)
        return [*before, node, *self._builder.take()]

    def _embedding(self, node: Node, lookup: Node) -> list[Node]:
        """TensorRT gathers only floats, so the table is dequantized here."""
        scale, zero = node.constant(1), np.float32(0) if node.operand(2) is None else node.constant(2)
        if scale is None or zero is None or scale.size > 1:
            return [node]
        table = ((lookup.inputs[0].values.astype(FP32) - zero.astype(FP32)) * scale).astype(scale.dtype)
        node.op, node.attrs = "Gather", dict(lookup.attrs)
        node.inputs = [self._builder.constant(f"{lookup.inputs[0].name}/float", table), lookup.inputs[1]]
        return [node]

    def _measured_scale(self, node: Node) -> list[Node]:
        """TensorRT takes only constant scales, so this one is applied after."""
        if node.inputs[1].shape not in ([], [1]) or node.inputs[1].dtype != FP32:
            return [node]
        levels = self._distance(node.inputs[0], node.operand(2))
        node.op, node.attrs, node.inputs = "Mul", {}, [levels, node.inputs[1]]
        return [*self._builder.take(exact=True), node]

    def _dynamic(self, node: Node) -> list[Node]:
        op, builder = self._op, self._builder
        x, (y, scale, zero) = node.inputs[0], node.outputs
        node.inputs, node.outputs = [], []
        low, high = op("Min", op("ReduceMin", x, keepdims=0), 0), op("Max", op("ReduceMax", x, keepdims=0), 0)
        flat = builder.add("Equal", [low, high], builder.variable("flat", np.dtype(bool)))
        builder.add("Where", [flat, op("Identity", 1), op("Div", op("Sub", high, low), 255)], scale)
        point = op("Round", op("Clip", op("Div", op("Neg", low), scale), 0, 255))
        steps = op("Round", op("Div", x, scale))
        steps.inputs[0].metadata = ((ROUNDING_MARK, ""),)
        self._centred[y.name] = op("Min", op("Max", steps, op("Neg", point)), op("Sub", 255, point))
        self._points[zero.name] = point
        builder.cast(op("Add", self._centred[y.name], point), y)  # these two go if only rewritten nodes read them
        builder.cast(point, zero)
        return builder.take(exact=True)

    def _floats(self, integers: gs.Tensor) -> gs.Tensor:
        if isinstance(integers, gs.Constant):
            return self._builder.constant(f"{integers.name}/float", integers.values.astype(FP32))
        if integers.dtype == INT8.dtype:
            return self._dequantized(integers, *self._builder.int8_parameters(integers.name, np.float32(1)))
        return self._points.get(integers.name) or self._op("Cast", integers, to=onnx.TensorProto.FLOAT)

    def _distance(self, integers: gs.Tensor, zero: gs.Tensor | None) -> gs.Tensor:
        """integers - zero, in FP32."""
        if integers.name in self._centred and zero is not None and zero.name in self._points:
            return self._centred[integers.name]
        maker = producer(integers)
        if maker and maker.kind == "QuantizeLinear" and integers.dtype != INT8.dtype and zero is maker.operand(2):
            # TensorRT has no UINT8 inside a network.
            point = self._floats(zero) if zero is not None else self._op("Identity", 0)
            steps = self._op("Round", self._op("Div", maker.inputs[0], maker.inputs[1]))
            return self._op("Min", self._op("Max", steps, self._op("Neg", point)), self._op("Sub", 255, point))
        floats = self._floats(integers)
        return floats if zero is None else self._op("Sub", floats, self._floats(zero))

    def _product(self, node: Node) -> list[Node]:
        """Unsigned values are moved by 128 to fit INT8. That offset times the weights' sums is taken out after."""
        op, builder = self._op, self._builder
        is_conv, (x, weight) = node.op == "ConvInteger", node.inputs[:2]
        x_zero, weight_zero, result = node.operand(2), node.operand(3), node.outputs[0]
        left, offset, sums = self._distance(x, x_zero), None, None
        if isinstance(weight, gs.Constant) and not isinstance(weight_zero, gs.Variable):
            zero = np.zeros((), np.int16) if weight_zero is None else weight_zero.values.astype(np.int16)
            levels = weight.values.astype(np.int16) - (
                zero.reshape(-1, *[1] * (weight.values.ndim - 1)) if is_conv else zero
            )
            simple = node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and (is_conv or levels.ndim == 2)
            if (
                simple
                and -128 <= levels.min() <= levels.max() <= 127
                and (x_zero is None or x_zero.shape in ([], (), [1], (1,)))
            ):
                one = builder.int8_parameters(weight.name, np.float32(1))
                right: gs.Tensor = self._dequantized(
                    builder.constant(f"{weight.name}/signed", levels.astype(np.int8)), *one
                )
                offset = op("Sub", 0 if x_zero is None else self._floats(x_zero), 0 if x.dtype == INT8.dtype else 128)
                pads = tuple(node.attrs.pop("pads", ()))
                if (key := (x.name, pads)) not in self._signed:
                    if any(pads):  # padding means zero, which the offset moves too
                        left = builder.pad_as_conv(left, pads)
                    signed = builder.add(
                        "QuantizeLinear", [op("Add", left, offset), *one], builder.variable("signed", INT8.dtype)
                    )
                    self._signed[key] = self._dequantized(signed, *one)
                left = self._signed[key]
                totals = levels.sum(tuple(range(1, levels.ndim)), keepdims=True)[:, 0] if is_conv else levels.sum(0)
                sums = builder.constant(f"{weight.name}/sums", totals.astype(FP32))
            else:
                right = builder.constant(f"{weight.name}/float", levels.astype(FP32))
        else:
            right = self._distance(weight, weight_zero)
        floats = op(node.op.removesuffix("Integer"), left, right, **node.attrs)
        floats.inputs[0].inherit(node)
        if offset is not None and sums is not None:
            floats = op("Sub", floats, op("Mul", offset, sums))
        node.inputs, node.outputs = [], []
        for reader in [each for each in result.outputs if each.kind == "Cast" and each.outputs[0].dtype == FP32]:
            reader.op, reader.attrs, reader.inputs = "Identity", {}, [floats]
        builder.cast(floats, result)
        return builder.take(exact=True)
