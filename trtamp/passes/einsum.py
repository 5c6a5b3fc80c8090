"""Turns an Einsum with a weight into a MatMul, as TensorRT quantizes only that. Keras and JAX export such layers."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Builder, Model, Node
from trtamp.numerics import FLOAT_NAMES
from trtamp.passes.context import Context

_EQUATION = re.compile(r"([A-Za-z.]*),([A-Za-z.]*)->([A-Za-z.]*)")


class _Product(NamedTuple):
    """Two operands, and a label for each of their axes and of the result's."""

    data: gs.Variable
    weight: gs.Constant
    data_axes: str
    weight_axes: str
    result_axes: str


def einsums_to_matmuls(model: Model, context: Context) -> int:
    """Returns how many were turned. One stays if it is in `spare`, or has a matrix for each index of some axis."""
    builder, nodes, turned = Builder(model), [], 0
    for node in model.graph.nodes:
        if node.kind == "Einsum" and node.name not in context.spare and (product := _as_product(node)):
            nodes += _spelled_out(node, product, builder)
            turned += 1
        else:
            nodes.append(node)
    model.graph.nodes = nodes
    return turned


def _as_product(node: Node) -> _Product | None:
    terms = _EQUATION.fullmatch(node.attrs["equation"].replace(" ", ""))
    slots = [slot for slot in (0, 1) if node.constant(slot) is not None]
    if not terms or len(slots) != 1:
        return None
    data, weight = node.inputs[1 - slots[0]], node.inputs[slots[0]]
    own, theirs, result = terms[2 - slots[0]], terms[1 + slots[0]], terms[3]
    if data.shape is None or data.dtype not in FLOAT_NAMES or "." in theirs:
        return None
    hidden = "0123456789"[: len(data.shape) - len(own.replace("...", ""))]
    own, result = own.replace("...", hidden), result.replace("...", hidden)
    distinct = all(len(set(each)) == len(each) for each in (own, theirs, result))
    # Each axis is summed over or kept, and both operands have some of each kind.
    if not (distinct and len(own) == len(data.shape) and set(own) ^ set(theirs) == set(result)):
        return None
    if not (set(own) & set(theirs) and set(own) - set(theirs) and set(theirs) - set(own)):
        return None
    sizes = [
        (size, weight.shape[theirs.index(axis)]) for axis, size in zip(own, data.shape, strict=True) if axis in theirs
    ]
    broadcasts = any(size != wanted if isinstance(size, int) else wanted == 1 for size, wanted in sizes)
    return None if broadcasts or not weight.values.size else _Product(data, weight, own, theirs, result)


def _spelled_out(node: Node, product: _Product, builder: Builder) -> list[Node]:
    data, weight, own, theirs, result = product
    kept, summed = [axis for axis in own if axis in result], [axis for axis in own if axis in theirs]
    made = [axis for axis in result if axis in theirs]
    sizes = dict(zip(own, data.shape, strict=True)) | dict(zip(theirs, weight.shape, strict=True))
    rows, depth = [sizes[axis] for axis in kept], math.prod(sizes[axis] for axis in summed)
    matrix = weight.values.transpose([theirs.index(axis) for axis in (*summed, *made)]).reshape(depth, -1)

    def add(op: str, inputs: list[gs.Tensor], shape: Sequence[object], **attrs: Any) -> gs.Variable:
        return builder.add(op, inputs, builder.variable(f"{node.name}/{op}", data.dtype, list(shape)), **attrs)

    def ordered(tensor: gs.Variable, old: Sequence[str], new: Sequence[str]) -> gs.Variable:
        order = [old.index(axis) for axis in new]
        return (
            tensor if order == sorted(order) else add("Transpose", [tensor], [sizes[axis] for axis in new], perm=order)
        )

    def reshaped(tensor: gs.Variable, ends: list[int]) -> gs.Variable:
        if len(tensor.shape) == len(rows) + len(ends):
            return tensor
        shape = builder.constant(f"{node.name}/shape", np.array([0] * len(rows) + ends, np.int64))
        return add("Reshape", [tensor, shape], rows + ends)

    flat = reshaped(ordered(data, own, kept + summed), [depth])
    sums = add("MatMul", [flat, builder.constant(f"{weight.name}/matrix", matrix)], [*rows, matrix.shape[1]])
    ordered(reshaped(sums, [sizes[axis] for axis in made]), kept + made, result)
    nodes, output = builder.take(), node.outputs[0]
    node.inputs, node.outputs, nodes[-1].outputs = [], [], [output]
    for each in nodes:
        each.name = builder.node_names.fresh(f"{node.name}/{each.op}")
        each.inherit(node)
    return nodes
