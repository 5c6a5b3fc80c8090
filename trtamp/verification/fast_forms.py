"""Forms of 8-bit layers that ONNX Runtime runs faster. They round just as the usual forms do."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.graph.model import Builder, Model, Node, Variable, producer
from trtamp.graph.op_table import output_axis
from trtamp.graph.ort_session import sums_integers_exactly
from trtamp.numerics import FP8, FP16, FP32, INT8, NARROW

_DEEPEST_SUM = 2**16  # INT32 holds so many products
_RUNTIME_DOMAIN = "com.microsoft"
_MIDDLE = np.uint8(128)


def multiply_in_integers(model: Model) -> None:
    """For INT8 layers between 16-bit tensors. The sums are then exact, as TensorRT's are."""
    if not (layers := [node for node in model.graph.nodes if _is_int8_layer(node)]):
        return
    builder, replaced, unsigned = Builder(model), {}, dict[str, Variable]()

    def as_unsigned(tensor: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
        middle = builder.constant("zero", _MIDDLE)
        if isinstance(tensor, gs.Constant):
            return builder.constant("unsigned", tensor.values.view(np.uint8) ^ _MIDDLE), middle
        if tensor.name not in unsigned:
            made = builder.variable("unsigned", _MIDDLE.dtype)
            unsigned[tensor.name] = builder.add("QuantizeLinear", [*tensor.inputs[0].inputs[:2], middle], made)
        return unsigned[tensor.name], middle

    def as_fastest(tensor: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
        """The fastest kernels take one signed operand. On older processors those saturate."""
        return (tensor, builder.constant("zero", np.int8(0))) if sums_integers_exactly() else as_unsigned(tensor)

    for node in layers:
        (inputs, step, *_), (weights, scales, *_) = (each.inputs[0].inputs for each in node.inputs[:2])
        bias, result, product = node.operand(2), node.outputs.pop(), builder.variable("product", FP32)
        steps = step.values.astype(FP32).reshape(()), scales.values.astype(FP32).reshape(-1).squeeze()
        if node.op == "Conv":
            values, zeros = zip(as_fastest(inputs), as_unsigned(weights), strict=True)
            sums = builder.add("ConvInteger", [*values, *zeros], "sums", **node.attrs)
            builder.add("DequantizeLinear", [sums, builder.constant("scale", steps[0] * steps[1])], product, axis=1)
            bias = bias and builder.constant("bias", bias.values.reshape(-1, *[1] * (weights.values.ndim - 2)))
        else:
            matrix = builder.constant("weight", weights.values.T.copy()) if node.attrs.get("transB") else weights
            values, zeros = zip(as_unsigned(inputs), as_fastest(matrix), strict=True)
            operands = [*values, *(builder.constant("scale", each) for each in steps), *zeros]
            builder.add("MatMulIntegerToFloat", operands, product).inputs[0].domain = _RUNTIME_DOMAIN
        builder.cast(product if bias is None else builder.compute("Add", [product, bias], "biased"), result)
        replaced[node] = builder.take()
    if all(each.domain != _RUNTIME_DOMAIN for each in model.header.opset_import):
        model.header.opset_import.append(onnx.helper.make_opsetid(_RUNTIME_DOMAIN, 1))
    model.graph.nodes = [each for node in model.graph.nodes for each in replaced.get(node, [node])]
    model.graph.cleanup()


def _is_int8_layer(node: Node) -> bool:
    if node.kind not in ("Conv", "Gemm", "MatMul") or node.outputs[0].dtype not in NARROW:
        return False
    first, second = map(producer, node.inputs[:2])
    if not (first and second and all(_is_symmetric(each, "DequantizeLinear", INT8.dtype) for each in (first, second))):
        return False
    quantizer, weights = producer(first.inputs[0]), second.constant(0)
    if not (quantizer and _is_symmetric(quantizer, "QuantizeLinear", INT8.dtype)) or weights is None:
        return False
    if weights.ndim < 2 or (weights.ndim > 2 and node.op != "Conv") or not weights.size:
        return False
    axis, attrs = output_axis(node, 1), node.attrs
    return (
        first.inputs[1].values.size == quantizer.inputs[1].values.size == 1
        and (second.inputs[1].values.size == 1 or second.attrs.get("axis", 1) % weights.ndim == axis)
        and weights.size <= _DEEPEST_SUM * weights.shape[axis]
        and not isinstance(node.operand(2), gs.Variable)
        and attrs.get("group", 1) == attrs.get("alpha", 1) == attrs.get("beta", 1) == 1
        and not attrs.get("transA")
        and attrs.get("auto_pad", "NOTSET") == "NOTSET"
    )


def _is_symmetric(node: Node, kind: str, dtype: np.dtype) -> bool:
    """Whether it is that quantizer or dequantizer, with constant scales that are not in blocks."""
    if node.kind != kind or node.constant(1) is None or node.attrs.get("block_size"):
        return False
    zero, stored = node.constant(2), (node.outputs if kind == "QuantizeLinear" else node.inputs)[0]
    return stored.dtype == dtype and (node.operand(2) is None or (zero is not None and not zero.astype(FP32).any()))


def round_fp8_by_adding(model: Model) -> None:
    """For an all-FP32 model. Adding a number 2^20 times as large, and taking it away, leaves four bits."""
    quantizers = [node for node in model.graph.nodes if _has_one_fp8_scale(node, "QuantizeLinear")]
    if not quantizers:
        return
    builder, replaced, exported = Builder(model), {}, model.exported()
    for node in quantizers:
        readers = list(node.outputs[0].outputs)
        if node.outputs[0].name in exported or not node.attrs.get("saturate", 1) or node.inputs[0].dtype != FP32:
            continue
        if not all(_has_one_fp8_scale(each, "DequantizeLinear") for each in readers):
            continue
        scale = node.inputs[1].values.item()
        steps = node.inputs[0] if scale == 1 else builder.compute("Div", [node.inputs[0], scale], "steps")
        steps = builder.compute("Clip", [steps, FP8.least, FP8.limit], "steps")
        # Below 2^-6 the levels are evenly spaced.
        size = builder.compute("Max", [builder.compute("Abs", [steps], "size"), 1.5 * 2**-6], "size")
        if (
            scale != 1
            or not (maker := producer(node.inputs[0]))
            or maker.kind != "Cast"
            or maker.inputs[0].dtype != FP16
        ):
            # With all its bits set, the sum would pass a power of two and lose one more.
            size = builder.cast(builder.cast(size, builder.variable("size", FP16)), builder.variable("size", FP32))
        large = builder.compute("Mul", [size, 2.0**20], "large")
        levels = builder.compute("Sub", [builder.compute("Add", [steps, large], "sum"), large], "levels")
        for each in readers:
            each.op, each.attrs = "Mul", {}
            each.inputs = [levels, builder.constant("scale", each.inputs[1].values.reshape(()))]
        replaced[node] = builder.take()
    model.graph.nodes = [each for node in model.graph.nodes for each in replaced.get(node, [node])]


def _has_one_fp8_scale(node: Node, kind: str) -> bool:
    return _is_symmetric(node, kind, FP8.dtype) and node.inputs[1].values.size == 1
