"""Small gaps in TensorRT's arithmetic."""

from __future__ import annotations

import itertools
import string
from typing import Any

import numpy as np

from trtamp.graph.model import Node
from trtamp.numerics import FP32, is_float
from trtamp.rewrites.expressions import Ops, Value, require

_LARGEST_DETERMINANT = 4


def has_capitals(node: Node) -> bool:
    return node.attrs["equation"] != node.attrs["equation"].lower()


def has_an_ellipsis(node: Node) -> bool:
    return "." in node.attrs["equation"]


def einsum(op: Ops, *operands: Value, equation: str) -> Value:
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." * ("..." in given) + "".join(
            sorted(each for each in given if each.isalpha() and given.count(each) == 1)
        )
    terms = given.split(",")
    hidden = [each.rank - len(term) + 3 if "..." in term else 0 for each, term in zip(operands, terms, strict=True)]
    spare, capitals = (
        [each for each in string.ascii_lowercase if each not in equation],
        sorted(set(filter(str.isupper, equation))),
    )
    require(len(capitals) + max(hidden) <= len(spare), "it has more than 26 labels")
    dots = "".join(spare[len(capitals) :][: max(hidden)])
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden, strict=True)]
    plain = f"{','.join(terms)}->{result.replace('...', dots)}".translate(
        dict(zip(map(ord, capitals), spare, strict=False))
    )
    return op.Einsum(*operands, equation=plain)


def is_a_floored_remainder(node: Node) -> bool:
    return not node.attrs.get("fmod") and is_float(node.inputs[0].dtype)


def floored_remainder(op: Ops, x: Value, divisor: Value) -> Value:
    with op.exact():
        rest = op.Mod(x, divisor, fmod=1)
        return op.Where(op.Sign(rest) * op.Sign(divisor) < 0, rest + divisor, rest)


def log1p(op: Ops, x: Value) -> Value:
    """The ratio takes out the rounding of 1 + x."""
    with op.exact():
        wide = x.cast(FP32)
        small = op.Abs(wide) < 0.5
        near = op.Where(small, wide, 0)
        return op.Where(small, 2 * op.Atanh(near / (2 + near)), op.Log(1 + wide)).cast(x.dtype)


def expm1(op: Ops, x: Value) -> Value:
    with op.exact():
        wide = x.cast(FP32)
        return (op.Tanh(wide / 2) * (op.Exp(wide) + 1)).cast(x.dtype)


def cumulative_product(op: Ops, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """In as many steps as the length has bits."""
    along = int(axis.values("axis").item())
    size = x.size(along)

    def shifted(values: Value, by: int) -> Value:
        return (
            values.pad(along, 0, by, 1).slice(along, by)
            if reverse
            else values.pad(along, by, 0, 1).slice(along, 0, -by)
        )

    require(isinstance(size, int), "its length is not fixed in the model")
    with op.exact():
        x = shifted(x, 1) if exclusive else x
        for step in range((x.fixed(along, "its length") - 1).bit_length()):
            x *= shifted(x, 2**step)
    return x


def determinant(op: Ops, x: Value) -> Value:
    size = x.fixed(-1, "its size")
    require(0 < size <= _LARGEST_DETERMINANT, f"its matrices have more than {_LARGEST_DETERMINANT} rows")
    orders = np.array(list(itertools.permutations(range(size))))
    signs = np.linalg.det(np.eye(size)[orders]).round().astype(FP32)
    with op.exact():
        flat = x.cast(FP32).reshape(*[0] * (x.rank - 2), size * size)
        terms = op.ReduceProd(op.Gather(flat, orders + size * np.arange(size), axis=-1), [-1], keepdims=0)
        return (terms * signs).sum(-1).cast(x.dtype)


def multiplies_a_stack_by_a_vector(node: Node) -> bool:
    ranks = [len(each.shape or ()) for each in node.inputs]
    return ranks[0] == 1 and ranks[1] > 2


def vector_matmul(op: Ops, vector: Value, stack: Value) -> Value:
    return (vector.unsqueeze(0) @ stack).squeeze(-2)


def has_a_narrow_float(node: Node) -> bool:
    return is_float(node.inputs[0].dtype) and node.inputs[0].dtype.itemsize == 2


def in_fp32(op: Ops, *operands: Value, **attrs: Any) -> Value:
    with op.exact():
        return op.add(op.source.op, *(each.cast(FP32) for each in operands), **attrs).cast(operands[0].dtype)
