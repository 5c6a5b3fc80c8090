"""An 8-bit MatMul's weight scales in a form that is right however TensorRT schedules it."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtamp import numerics
from trtamp.graph.edit import drop_detached, hand_result_to_producer, like, moved_bias
from trtamp.graph.model import Builder, Model, Node, producer
from trtamp.graph.op_table import output_axis
from trtamp.graph.type_counts import dequantizer_of, quantized_type
from trtamp.numerics import EIGHT_BIT, FP16_MAX, FP16_MIN_NORMAL, FP32, NARROW, QUANTIZED, Format

SPLIT_MARK = "trtamp.scales"
"""Marks the Mul that has the channels' scales, and the Add that has a Gemm's bias."""
_LARGEST_RATIO = 2.0**14


class _Layer(NamedTuple):
    node: Node
    slot: int
    format: Format
    integers: np.ndarray
    """As the node reads them."""
    scales: np.ndarray

    @property
    def input(self) -> gs.Tensor:
        return self.node.inputs[1 - self.slot]


def split_weight_scales(model: Model) -> None:
    """With a scale for each channel, TensorRT-RTX plans to write the unscaled sums in 16 bits, where they overflow.

    It also truncates the product of the two scales. With one scale for the weight it does neither, since that product
    is then the gemm's FP32 alpha. The channels' scales follow in a Mul, which joins the kernel that adds the bias.
    """
    siblings: dict[str, list[_Layer]] = defaultdict(list)
    for layer in filter(None, map(_as_layer, model.nodes())):
        siblings[layer.input.name].append(layer)
    if not siblings:
        return
    builder = Builder(model)
    replaced: dict[Node, list[Node]] = {}
    for group in siblings.values():
        common = _common_scale(group)  # TensorRT merges Q, K and V only if they share it
        replaced |= {layer.node: _split(layer, common, builder) for layer in group}
    for graph in model.graphs():
        graph.nodes = [each for node in graph.nodes for each in replaced.get(node, [node])]
    model.graph.cleanup()


def _as_layer(node: Node) -> _Layer | None:
    if node.kind not in ("MatMul", "Gemm") or node.inputs[0].dtype not in NARROW:
        return None
    if (kind := quantized_type(node)) not in EIGHT_BIT:
        return None
    for slot in (1, 0):
        found = _stored(node.inputs[slot], QUANTIZED[kind])
        if found and found[0].ndim > 1 and found[1].size > 1:
            integers, scales = found
            node.inputs[slot].shape = list(integers.shape)
            if scales.shape[output_axis(node, slot)] == scales.size and (slot or node.inputs[1].shape is not None):
                return _Layer(node, slot, QUANTIZED[kind], integers, scales.ravel())
    return None


def _stored(tensor: gs.Tensor, to: Format) -> tuple[np.ndarray, np.ndarray] | None:
    """A weight's integers, and its scales in a shape that broadcasts against them."""
    node = producer(tensor)
    if node and node.kind in ("Cast", "Identity", "Transpose"):
        found = _stored(node.inputs[0], to)
        turned = found and node.kind == "Transpose"
        return (
            (found[0].transpose(node.attrs.get("perm")), found[1].transpose(node.attrs.get("perm")))
            if found and turned
            else found
        )
    if (
        not node
        or node.kind != "DequantizeLinear"
        or node.attrs.get("block_size")
        or (scales := node.constant(1)) is None
    ):
        return None
    values, quantizer, zero = node.constant(0), producer(node.inputs[0]), node.constant(2)
    if (
        quantizer
        and quantizer.kind == "QuantizeLinear"
        and (own := quantizer.constant(1)) is not None
        and np.array_equal(own, scales)
    ):
        values = quantizer.constant(0)
    if values is None or scales.ndim != 1 or (node.operand(2) and (zero is None or zero.astype(FP32).any())):
        return None
    scales = numerics.along(scales, node.attrs.get("axis", 1) % max(values.ndim, 1), values.ndim)
    return numerics.quantize(values, scales, to) if quantizer else values, scales


def _common_scale(group: list[_Layer]) -> float:
    """A power of two, so that the ratios to it are exact. It is small enough that no sum at all can overflow."""
    first, largest = group[0], max(float(each.scales.max()) for each in group)
    depth = first.integers.size // len(first.scales) if first.integers.ndim == 2 else max(first.integers.shape[-2:])
    step = maker.constant(1) if (maker := dequantizer_of(first.input)) else None
    peak = depth * (first.format.limit + 1) ** 2 * abs(first.node.attrs.get("alpha", 1.0))
    safe = FP16_MAX / (peak * float(step.max())) if step is not None else largest
    return 2.0 ** math.floor(math.log2(max(min(largest, safe), largest / _LARGEST_RATIO, FP16_MIN_NORMAL)))


def _split(layer: _Layer, common: float, builder: Builder) -> list[Node]:
    node, slot = layer.node, layer.slot
    weight, result, dtype = node.inputs[slot], node.outputs[0], layer.input.dtype
    operands = [
        builder.constant(name, values)
        for name, values in (
            (f"{weight.name}/integers", layer.integers),
            (f"{weight.name}/common_scale", np.asarray(common, dtype)),
            (f"{weight.name}/zero_point", np.zeros((), layer.format.dtype)),
        )
    ]
    node.inputs[slot] = builder.add(
        "DequantizeLinear", operands, builder.variable(f"{weight.name}/common", dtype, weight.shape)
    )
    before = builder.take()
    ratios = numerics.amp_cast(layer.scales.astype(FP32) / np.float32(common), dtype)
    ratios = ratios[:, None] if not slot and len(node.inputs[1].shape) > 1 else ratios
    node.outputs[0] = builder.variable(f"{result.name}/sums", dtype, result.shape)
    scaled = builder.add(
        "Mul", [node.outputs[0], builder.constant(f"{weight.name}/ratios", ratios)], like(result, builder)
    )
    if node.operand(2) is not None:
        moved_bias(node, scaled, builder)
    after = builder.take()
    after[-1].outputs[0] = result
    for each in after[: 2 if len(after) == 2 else 1]:
        each.metadata = ((SPLIT_MARK, ""),)
    return [*before, node, *after]


def join_weight_scales(model: Model) -> None:
    """The usual form again, for code that reads a layer's weights."""
    for after in [node for node in model.nodes() if SPLIT_MARK in dict(node.metadata)]:
        node, values = producer(after.inputs[0]), after.constant(1)
        if node is None or values is None or node.kind not in ("MatMul", "Gemm"):
            continue
        if after.kind == "Add":
            node.set_operand(2, after.inputs[1])
        for slot, maker in enumerate(map(producer, node.inputs[:2]) if after.kind == "Mul" else ()):
            if maker and maker.kind == "DequantizeLinear" and maker.constant(0) is not None:
                common, zero = maker.inputs[1:]
                with np.errstate(over="ignore"):
                    common.values = values.ravel() * common.values
                zero.values, maker.attrs["axis"] = np.zeros(values.size, zero.dtype), output_axis(node, slot)
        hand_result_to_producer(after)
    drop_detached(model)
