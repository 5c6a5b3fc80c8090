"""ONNX Runtime's weights of 2, 4 and 8 bits, as ONNX's own blocks with the same integers."""

from __future__ import annotations

import numpy as np

from trtamp.numerics import FP32, INT8, QUANTIZED
from trtamp.rewrites.expressions import Ops, Value, require

_INT4 = QUANTIZED["int4"]


def matmul_n_bits(
    op: Ops,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # it only allows ONNX Runtime to round the input
) -> Value:
    blocks = -(-k // block_size)
    levels = _centred(packed.values("weight").reshape(n, -1), bits)
    steps = scales.values("scales").reshape(n, blocks)
    if groups:  # GPTQ's activation order: sorting the inputs by their block makes the blocks plain
        own = groups.values("g_idx")[:k]
        order = np.argsort(own, kind="stable")
        require(np.array_equal(own[order], np.arange(k) // block_size), "its blocks differ in size")
        x, levels = op.Gather(x, order, axis=-1), np.concatenate([levels[:, order], levels[:, k:]], 1)
    x = x.pad(-1, 0, blocks * block_size - k)
    offsets = _offsets(zeros, steps, bits)
    if bits == 8 and steps.min() <= 0:
        # Only INT4 may have such scales. -q does not fit where q is -128, so it is written as ~q + 1.
        signs = np.sign(steps).repeat(block_size, 1)
        levels = np.where(signs < 0, ~levels, levels * (signs > 0))
        offsets, steps = offsets - np.minimum(steps, 0), np.where(steps == 0, np.abs(steps).max() or 1, np.abs(steps))
    result = x @ _dequantized(op, levels.T, steps.T, bits, 0, block_size)
    if offsets.any():
        # TensorRT has no zero points. They multiply only the sum of each block's inputs.
        result += x.reshape(*[0] * (x.rank - 1), blocks, block_size).sum(-1) @ np.ascontiguousarray(offsets.T)
    return result.plus(bias)


def gather_block_quantized(
    op: Ops,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    stored, steps = table.values("table"), scales.values("scales")
    require(stored.dtype.name in ("uint8", "int4") and not zeros, "its table has zero points, or is not of integers")
    levels = _centred(stored, bits) if stored.dtype == np.uint8 else stored.astype(np.int8)
    require(levels.shape[quantize_axis] % block_size == 0, "its last block is short")
    return op.Gather(_dequantized(op, levels, steps, bits, quantize_axis, block_size), indices, axis=gather_axis)


def _centred(packed: np.ndarray, bits: int) -> np.ndarray:
    """Unpacked along the last axis, less the usual zero point."""
    require(bits in (2, 4, 8), f"it has {bits} bits")
    parts = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return (parts - np.uint8(2 ** (bits - 1))).view(np.int8).reshape(*packed.shape[:-1], -1)


def _offsets(zeros: Value | None, steps: np.ndarray, bits: int) -> np.ndarray:
    """What each block's weights lack if they are read with the usual zero point."""
    if zeros is None:
        return np.zeros_like(steps)
    given = zeros.values("zero_points").reshape(len(steps), -1)
    points = (
        _centred(given, bits)[:, : steps.shape[1]] if given.dtype == np.uint8 else given.astype(FP32) - 2 ** (bits - 1)
    )
    return (-points.astype(FP32) * steps.astype(FP32)).astype(steps.dtype)


def _dequantized(op: Ops, levels: np.ndarray, steps: np.ndarray, bits: int, axis: int, block: int) -> Value:
    """In float where the opset has no blocks, or TensorRT would refuse the scales."""
    if op.opset < _INT4.opset or (bits == 8 and steps.min() <= 0):
        return op.value(np.ascontiguousarray(levels * steps.repeat(block, axis), steps.dtype))
    stored = np.ascontiguousarray(levels).astype((INT8 if bits == 8 else _INT4).dtype)
    return op.DequantizeLinear(stored, np.ascontiguousarray(steps), axis=axis, block_size=block)
