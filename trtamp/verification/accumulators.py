"""Simulates the two things that TensorRT may do in FP16 beyond rounding results: summing, and quantizing."""

from __future__ import annotations

import re

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Builder, Model, Node, Variable
from trtamp.numerics import FP16, FP32
from trtamp.rewrites.apply import Outcome, rewrite_nodes
from trtamp.rewrites.table import Parser, Row, row_for

PRODUCTS_PER_STEP = 16
"""A tensor core adds so many products exactly, and then rounds the running sum."""
_TWO_OPERANDS = re.compile(r"([A-Za-z.]*),([A-Za-z.]*)->([A-Za-z.]*)")
_TO_THE_END = 2**62


def spell_out_attention(model: Model) -> None:
    """So that its scores, its probabilities and its sums are rounded as in TensorRT's kernel."""

    def row(node: Node) -> Row | None:
        return row_for(node, Parser(is_old=True)) if node.kind == "Attention" and node.inputs[0].dtype == FP16 else None

    rewrite_nodes(model, row, Outcome())


def with_fp16_sums(node: Node, builder: Builder) -> list[Node]:
    """What stands for a MatMul or the like, whose tensors are FP32 by now.

    Rounding after every step would take many times as long as the model. So the running sum is rounded twice, in the
    middle and at the end, and both errors are magnified to stand for all the steps. Their squares are weighted by
    Simpson's rule, which is exact for sums that grow steadily, wander or cancel.
    """
    if (axes := _summed_axes(node)) is None:
        return [node]
    operands, result = list(node.inputs), node.outputs[0]
    sizes = [each.shape[axis] for each, axis in zip(operands, axes, strict=False) if each.shape]
    depth = next((each for each in sizes if isinstance(each, int)), None)
    if depth is not None and (depth <= 2 * PRODUCTS_PER_STEP or 1 in sizes):
        return [node]

    def number(values: object, dtype: type = np.int64) -> gs.Constant:
        return builder.constant("sums/number", np.asarray(values, dtype))

    def add(op: str, *inputs: gs.Tensor, **attrs: object) -> Variable:
        return builder.add(op, inputs, "sums", **attrs)

    if depth is None:
        size = add("Gather", add("Shape", operands[0]), number([axes[0]]))
        middle, steps = add("Div", size, number(2)), add("Squeeze", builder.cast(size, builder.variable("sums", FP32)))
        gains = [
            add("Sqrt", add("Mul", steps, number(share / PRODUCTS_PER_STEP, np.float32))) for share in (4 / 6, 1 / 6)
        ]
    else:
        middle = number([depth // 2])
        gains = [number((share * depth / PRODUCTS_PER_STEP) ** 0.5, np.float32) for share in (4 / 6, 1 / 6)]

    def half(tensor: gs.Tensor, axis: int, second: bool) -> gs.Tensor:
        if isinstance(tensor, gs.Constant) and depth is not None:
            return builder.constant("sums/weight", np.split(tensor.values, [depth // 2], axis)[second])
        ends = (middle, number([_TO_THE_END])) if second else (number([0]), middle)
        return add("Slice", tensor, *ends, number([axis]))

    def rounded(sums: gs.Tensor, gain: gs.Tensor) -> Variable:
        nearest = builder.cast(builder.cast(sums, builder.variable("sums", FP16)), builder.variable("sums", FP32))
        return add("Add", sums, add("Mul", add("Sub", nearest, sums), gain))

    node.inputs.clear()
    first, second = ([half(*each, later) for each in zip(operands, axes, strict=False)] for later in (False, True))
    total = add(
        "Add", rounded(add(node.op, *first, **node.attrs), gains[0]), add(node.op, *second, *operands[2:], **node.attrs)
    )
    rounded(total, gains[1])
    node.outputs.clear()
    nodes = builder.take()
    nodes[-1].outputs[0] = result
    return nodes


def _summed_axes(node: Node) -> tuple[int, int] | None:
    """In the first operand and in the second."""
    if node.kind == "Gemm":
        return -1 - node.attrs.get("transA", 0), -2 + node.attrs.get("transB", 0)
    if node.kind == "MatMul":
        return -1, -1 if len(node.inputs[1].shape or (0, 0)) == 1 else -2
    terms = _TWO_OPERANDS.fullmatch(node.attrs.get("equation", "").replace(" ", ""))
    summed = (
        [
            each
            for each in terms[1]
            if each.isalpha() and each not in terms[3] and terms[1].count(each) == terms[2].count(each) == 1
        ]
        if terms
        else []
    )
    if not (terms and summed):
        return None
    first, second = (
        term.index(summed[-1]) - len(term) * ("." in term[: term.index(summed[-1])]) for term in terms.groups()[:2]
    )
    return first, second


def with_fp16_factor(node: Node, builder: Builder) -> list[Node]:
    """With an FP16 scale, TensorRT multiplies by that scale's inverse, and does so in FP16."""
    scale = node.constant(1)
    if scale is None or scale.size > 1 or node.constant(0) is not None:
        return [node]
    with np.errstate(over="ignore", divide="ignore"):
        factor = (1 / scale.astype(FP32)).astype(FP16).astype(FP32)
    steps = builder.add("Mul", [node.inputs[0], builder.constant("factor", factor)], "steps")
    node.inputs[0] = builder.cast(builder.cast(steps, builder.variable("steps", FP16)), builder.variable("steps", FP32))
    node.inputs[1] = builder.constant("one", np.ones_like(factor))
    return [*builder.take(), node]
