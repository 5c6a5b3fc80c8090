"""Number formats, and the arithmetic of casting and quantizing."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

FloatType = Literal["fp32", "fp16", "bf16"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4"]

FP32, FP16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
DTYPES: dict[FloatType, np.dtype] = {"fp32": FP32, "fp16": FP16, "bf16": BF16}
FLOAT_NAMES: dict[Any, FloatType] = {dtype: name for name, dtype in DTYPES.items()}
NARROW = frozenset({FP16, BF16})
PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "bf16", "int8", "fp8", "int4")
EIGHT_BIT = frozenset({"int8", "fp8"})

FP16_MAX = 65504.0
FP16_MIN_NORMAL = 2.0**-14
BF16_MAX = float(ml_dtypes.finfo(BF16).max)
INT8_MAX = 127


class Format(NamedTuple):
    """A quantized type, and the least and greatest value that it holds."""

    dtype: np.dtype
    least: int
    limit: int


INT8 = Format(np.dtype(np.int8), -128, INT8_MAX)
FP8 = Format(np.dtype(ml_dtypes.float8_e4m3fn), -448, 448)
INT4 = Format(np.dtype(ml_dtypes.int4), -8, 7)
QUANTIZED: dict[str, Format] = {"int8": INT8, "fp8": FP8, "int4": INT4}
QUANTIZED_NAMES: dict[Any, str] = {each.dtype: name for name, each in QUANTIZED.items()}

MASKED = -1e8
"""Below this a value is a mask's fill, for which any large negative number will do."""
MASK_FLOOR = -30000.0
"""Stands in for a mask's huge negative value in FP16. Two such masks and a score still add up to a finite number."""


def is_float(dtype: np.dtype | None) -> bool:
    return dtype is not None and (dtype.kind == "f" or dtype == BF16)


def amp_cast(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Convert between FP32, FP16 and BF16. An array of any other type passes unchanged."""
    if x.dtype not in FLOAT_NAMES or x.dtype == dtype:
        return x
    with np.errstate(over="ignore"):
        return x.astype(FP32, copy=False).astype(dtype, copy=False)


def quantize(x: np.ndarray, scale: ArrayLike, to: Format = INT8) -> np.ndarray:
    """As ONNX and TensorRT compute it: ties go to even, and the result saturates."""
    with np.errstate(over="ignore"):
        steps = np.asarray(amp_cast(x, FP32) / np.asarray(scale, FP32))
    np.clip(steps, to.least, to.limit, out=steps)
    return (steps if to is FP8 else np.rint(steps, out=steps)).astype(to.dtype)


def dequantize(q: np.ndarray, scale: ArrayLike) -> np.ndarray:
    values = q.astype(FP32)
    values *= np.asarray(scale, FP32)
    return values


def weight_scales(weight: np.ndarray, to: Format, axis: int | None, block: int | None = None) -> np.ndarray:
    """From the weight's own peaks: one scale, one for each index of `axis`, or one for each block along it."""
    if axis is None or block is None:
        return peaks(weight, axis) / to.limit
    blocks = amp_cast(weight, FP32).reshape(*weight.shape[:axis], -1, block, *weight.shape[axis + 1 :])
    # With so few levels, half a step of clipping pays for itself.
    return np.maximum(blocks.max(axis + 1) / (to.limit + 0.5), blocks.min(axis + 1) / (to.least - 0.5))


def scale_for(peak: float) -> float:
    """The scale that maps `peak` to 127. A tensor that was all zeros gets the range ±1."""
    return float(stored_scale((peak or 1.0) / INT8_MAX, FP32))


def stored_scale(scale: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """A scale in the type that holds it, positive and finite there."""
    limits = ml_dtypes.finfo(dtype)
    smallest = max(float(limits.smallest_subnormal), float(np.finfo(FP32).tiny))
    wanted = np.clip(np.asarray(scale, np.float64), smallest, float(limits.max))
    stored = np.asarray(wanted).astype(dtype)
    # Subnormal steps are coarse: rounding one down would clip the largest values.
    clips = stored.astype(np.float64) < wanted * (1 - 0.25 / INT8_MAX)
    with np.errstate(over="ignore"):
        return np.where(clips, np.nextafter(stored, np.asarray(np.inf, dtype)), stored)


def peaks(x: np.ndarray, axis: int | None) -> np.ndarray:
    """The largest magnitude at each index of `axis`, or in the whole array."""
    others = None if axis is None else tuple(index for index in range(x.ndim) if index != axis % x.ndim)
    x = amp_cast(x, FP32)
    return np.maximum(x.max(others, initial=0), -x.min(others, initial=0))


def along(scales: np.ndarray, axis: int | None, rank: int, block: int | None = None) -> np.ndarray:
    """Shape values for each index of `axis`, or for each block along it, so that they broadcast."""
    if axis is None or scales.ndim == 0:
        return scales
    if block:
        return scales.repeat(block, axis)
    return scales.reshape([-1 if index == axis % rank else 1 for index in range(rank)])
