"""Reshapes and Transposes through more axes than TensorRT's eight."""

from __future__ import annotations

import itertools
from typing import Any

import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, producer
from trtamp.rewrites.expressions import DeclinedError, Ops, Size, Value, product

MOST_AXES = 8


def _is_high(tensor: gs.Tensor) -> bool:
    return len(tensor.shape or ()) > MOST_AXES


def leaves_a_high_rank(node: Node) -> bool:
    return _is_high(node.inputs[0]) and not _is_high(node.outputs[0])


def from_high_rank(op: Ops, *_: Value, **attrs: Any) -> Value:
    if op.source.kind == "Shape":
        return op.value(_view(op, op.source.inputs[0])[1][attrs.get("start") : attrs.get("end")])
    values, sizes = _made(op, op.source)
    return values.reshape(*sizes)


def _view(op: Ops, tensor: gs.Tensor) -> tuple[Value, list[Size]]:
    """The tensor's values in their order, in some shape that TensorRT takes, and its own sizes."""
    if not _is_high(tensor):
        return op.value(tensor), op.value(tensor).sizes()
    if (maker := producer(tensor)) is None:
        raise DeclinedError(f"{tensor.name!r} has more than {MOST_AXES} axes")
    return _made(op, maker)


def _made(op: Ops, node: Node) -> tuple[Value, list[Size]]:
    if node.kind not in ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Identity", "Expand"):
        raise DeclinedError(f"{node.name!r} ({node.kind}) works on more than {MOST_AXES} axes")
    values, sizes = _view(op, node.inputs[0])
    result = op.value(node.outputs[0])
    if node.kind == "Transpose":
        order = node.attrs.get("perm", range(len(sizes))[::-1])
        return _transposed(values, sizes, order), [sizes[axis] for axis in order]
    if node.kind == "Flatten":
        axis = node.attrs.get("axis", 1)
        return values, [product(sizes[:axis]), product(sizes[axis:])]
    if node.kind == "Identity":
        return values, sizes
    if all(isinstance(each, int) for each in result.tensor.shape or [None]) and node.kind != "Expand":
        return values, list(result.tensor.shape)
    given = op.value(node.inputs[1])
    if node.kind == "Reshape":
        return values, _resolved(op, given, sizes, result.rank, node.attrs.get("allowzero", 0))
    if node.kind == "Expand":
        return _expanded(op, values, [1] * (result.rank - len(sizes)) + sizes, given)
    axes = set(given.values("axes") % max(len(sizes), result.rank))
    if node.kind == "Squeeze":
        return values, [size for axis, size in enumerate(sizes) if axis not in axes]
    rest = iter(sizes)
    return values, [1 if axis in axes else next(rest) for axis in range(result.rank)]


def _resolved(op: Ops, shape: Value, old: list[Size], rank: int, allow_zero: int) -> list[Size]:
    """A Reshape's sizes, with its 0s and its -1 worked out."""

    def where(size: Size, special: int, meant: Size) -> Size:
        if isinstance(size, int):
            return meant if size == special else size
        return op.Where(size.equals(special), op.value([meant]), size)

    sizes = [shape.entry(axis) for axis in range(rank)]
    sizes = [
        where(size, 0, old[axis]) if axis < len(old) and not allow_zero else size for axis, size in enumerate(sizes)
    ]
    rest = product(old) // op.larger(product([where(size, -1, 1) for size in sizes]), 1)
    return [where(size, -1, rest) for size in sizes]


def _expanded(op: Ops, values: Value, sizes: list[Size], shape: Value) -> tuple[Value, list[Size]]:
    count = shape.fixed(0, "the length of its shape")
    for axis in range(-count, 0):
        if (size := op.larger(sizes[axis], shape.entry(axis + count))) != sizes[axis]:
            rows = values.reshape(product(sizes[:axis]), sizes[axis], product(sizes[len(sizes) + axis + 1 :]))
            values, sizes[axis] = op.Expand(rows, [1, size, 1]), size
    return values, sizes


def _transposed(values: Value, sizes: list[Size], order: list[int]) -> Value:
    """Axes that move together are merged. If there are still too many, they are put in place a few at a time."""
    present = [axis for axis, size in enumerate(sizes) if size != 1]
    wanted = [axis for axis in order if axis in present]
    while present != wanted:
        for placed in range(len(wanted), 0, -1):
            step = [*wanted[:placed], *(axis for axis in present if axis not in wanted[:placed])]
            breaks = [
                0,
                *(at for at in range(1, len(step)) if present.index(step[at]) != present.index(step[at - 1]) + 1),
            ]
            if len(breaks) <= MOST_AXES:
                break
        runs = [step[start:stop] for start, stop in itertools.pairwise([*breaks, len(step)])]
        before = sorted(runs, key=lambda run: present.index(run[0]))
        values = values.reshape(*(product([sizes[axis] for axis in run]) for run in before))
        values, present = values.transpose(*map(before.index, runs)), step
    return values
