"""Operators on bits, and integer types that TensorRT lacks, as arithmetic in int64."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, producer
from trtamp.graph.op_table import Trait, has
from trtamp.numerics import FP32
from trtamp.rewrites.expressions import INT64, Ops, Value, require

FOREIGN_INTEGERS = tuple(map(np.dtype, ("int16", "uint16", "uint32", "uint64")))
_SIGN_MATTERS = {"Div", "Mod", "Min", "Max", "Clip", "Abs", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}
ARITHMETIC = {
    "Add",
    "Sub",
    "Mul",
    "Equal",
    "Where",
    "Concat",
    "Reshape",
    "Transpose",
    "Unsqueeze",
    "Squeeze",
    "Slice",
    "Gather",
    "Expand",
    "Flatten",
    "Identity",
    "Shape",
    *_SIGN_MATTERS,
}
_POWERS = np.array([2**each for each in range(63)] + [-(2**63)], INT64)


def _wide(x: Value) -> Value:
    """In int64, with no tensor of a foreign type on the way. A uint64 keeps its bits."""
    maker = producer(x.tensor)
    if x.known is not None:
        return x.op.value(x.known.astype(INT64))
    if maker and maker.kind == "Cast" and x.dtype in FOREIGN_INTEGERS:
        return _wrapped(_wide(x.op.value(maker.inputs[0])), x.dtype)
    return x.cast(INT64)


def _wrapped(x: Value, dtype: np.dtype) -> Value:
    bits = 8 * dtype.itemsize
    if bits == 64:
        return x
    return x % 2**bits if dtype.kind == "u" else (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def _narrow(x: Value, dtype: np.dtype) -> Value:
    return (x if dtype in FOREIGN_INTEGERS else _wrapped(x, dtype)).cast(dtype)


def _floor_divided(x: Value, divisor: Any) -> Value:
    return (x - x % divisor) // divisor


def bit_shift(op: Ops, x: Value, amount: Value, *, direction: str) -> Value:
    bits, value, steps = 8 * x.dtype.itemsize, _wide(x), _wide(amount)
    fits = (steps >= 0) & (steps < bits)
    steps = op.Where(fits, steps, 0)
    if direction == "LEFT":
        return _narrow(op.Where(fits, value * op.Gather(_POWERS, steps), 0), x.dtype)
    # Halving first keeps the divisor within int64, and clears a uint64's top bit.
    halved = _floor_divided(value, 2)
    halved = op.Where(value < 0, halved + _POWERS[-1], halved) if x.dtype == np.uint64 else halved
    shifted = op.Where(steps > 0, _floor_divided(halved, op.Gather(_POWERS, op.Max(steps - 1, 0))), value)
    return _narrow(op.Where(fits, shifted, -(value < 0).cast(INT64) if x.dtype.kind == "i" else 0), x.dtype)


def bitwise_not(op: Ops, x: Value) -> Value:
    return _narrow(-1 - _wide(x), x.dtype)


def bitwise(op: Ops, x: Value, y: Value) -> Value:
    first, second = _wide(x), _wide(y)
    first, second = (second, first) if second.known is None else (first, second)
    if (
        second.known is not None
        and ((second.known >= 0) & (second.known < 2**62) & (second.known & (second.known + 1) == 0)).all()
    ):
        common = first % (second.known + 1)  # a mask of low bits
    else:
        bits = op.cost = min(8 * x.dtype.itemsize, 63)
        ones, others = (_floor_divided(each.trailing(1), _POWERS[:bits]) % 2 for each in (first, second))
        # In halves, since ONNX Runtime sums integers as doubles.
        terms = ones * others * _POWERS[:bits]
        common = terms.slice(-1, 0, 32).sum(-1).plus(terms.slice(-1, 32).sum(-1) if bits > 32 else None)
        common = op.Where((first < 0) & (second < 0), common + _POWERS[-1], common) if bits == 63 else common
    times = {"BitwiseOr": 1, "BitwiseXor": 2}.get(op.source.kind)
    return _narrow(first + second - times * common if times else common, x.dtype)


def reads_a_foreign_integer(node: Node) -> bool:
    """One that comes from a Cast, since an input keeps its type."""
    foreign = [each for each in node.inputs if each.dtype in FOREIGN_INTEGERS]
    sources = [
        (maker := producer(each)) is not None and maker.kind == "Cast"
        for each in foreign
        if not hasattr(each, "values")
    ]
    return bool(foreign) and all(sources) and not (node.kind == "Cast" and node.outputs[0].dtype in FOREIGN_INTEGERS)


def in_int64(op: Ops, *operands: Value | None, **attrs: Any) -> Value:
    kind, result = op.source.kind, op.source.outputs[0].dtype
    unsigned = any(each and each.dtype == np.uint64 for each in operands)
    require(not (unsigned and kind in _SIGN_MATTERS), "int64 cannot stand in for uint64 there")
    wide = [_wide(each) if each and each.dtype in FOREIGN_INTEGERS else each for each in operands]
    if kind != "Cast":
        return op.add(kind, *wide, **attrs).cast(result)
    value = op.value(wide[0])
    if unsigned and np.dtype(result).kind == "f":
        with op.exact():
            return (value.cast(FP32) + (value < 0).cast(FP32) * 2.0**64).cast(result)
    return _narrow(value, np.dtype(result)) if np.dtype(result).kind in "iu" else value.cast(result)


def has_integer_operands(node: Node) -> bool:
    return node.inputs[0].dtype is not None and np.dtype(node.inputs[0].dtype).kind in "iu"


def integer_matmul(op: Ops, a: Value, b: Value) -> Value:
    require(min(a.rank, b.rank) > 1, "it multiplies a vector of integers")
    op.cost = 16  # no tensor core does it
    return (a.trailing(1) * b.unsqueeze(-3)).sum(-2)


def has_small_operands(node: Node) -> bool:
    return node.inputs[0].dtype == bool or (node.inputs[0].dtype == np.int8 and not is_quantized(node.inputs[0]))


def in_int32(op: Ops, x: Value, *others: Value | None, **attrs: Any) -> Value:
    wide = (each.cast(np.int32) if each and each.dtype == x.dtype else each for each in (x, *others))
    result = op.add(op.source.kind, *wide, **attrs)
    return result > 0 if x.dtype == bool else result.cast(x.dtype)


def is_quantized(tensor: gs.Tensor) -> bool:
    """Work on a quantizer's integers has a better form, which the pass for integer operators gives it."""
    while (maker := producer(tensor)) and has(maker, Trait.MOVES | Trait.SELECTS):
        tensor = maker.inputs[0]
    return maker is not None and (maker.op.startswith("Q") or "Quantize" in maker.op)


def _is_asymmetric(node: Node, integers: gs.Tensor) -> bool:
    zero = node.constant(2)
    shifted = node.operand(2) is not None and (zero is None or bool(zero.astype(FP32).any()))
    return not node.attrs.get("block_size") and (integers.dtype == np.uint8 or (integers.dtype == np.int8 and shifted))


def gives_an_asymmetric_output(node: Node) -> bool:
    return not node.outputs[0].outputs and _is_asymmetric(node, node.outputs[0])


def reads_an_asymmetric_input(node: Node) -> bool:
    source = node.inputs[0]
    while (maker := producer(source)) and has(maker, Trait.MOVES):
        source = maker.inputs[0]
    return isinstance(source, gs.Variable) and not is_quantized(source) and _is_asymmetric(node, node.inputs[0])


def _along(parameter: Value, x: Value, axis: int) -> Value:
    return parameter.cast(FP32).trailing(x.rank - 1 - axis % x.rank if parameter.rank and x.rank else 0)


def quantize(op: Ops, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, **_: int) -> Value:
    limits = np.iinfo(op.source.outputs[0].dtype)
    with op.exact():
        steps = op.Round(x.cast(FP32) / _along(scale, x, axis)).plus(zero and _along(zero, x, axis))
        return op.Clip(steps, limits.min, limits.max).cast(limits.dtype)


def dequantize(op: Ops, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, **_: int) -> Value:
    with op.exact():
        steps = x.cast(FP32) - _along(zero, x, axis) if zero else x.cast(FP32)
        return (steps * _along(scale, x, axis)).cast(op.source.outputs[0].dtype)
