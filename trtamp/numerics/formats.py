"""Number formats, and the arithmetic of casting and quantizing."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

FloatType = Literal["fp32", "fp16", "bf16"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "w8a16", "int4", "nvfp4"]

FP32, FP16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FP16_MAX = 65504.0
FP16_MIN_NORMAL = 2.0**-14
BF16_MAX = float(ml_dtypes.finfo(BF16).max)
INT8_MAX = 127
OLDEST_OPSET = 13
"""Older models are converted to this one."""
OPSET_WITH_16_BIT_SCALES = 19


class Format(NamedTuple):
    """All that the compiler knows about a number format."""

    dtype: np.dtype
    least: float
    limit: float
    capability: int = 0
    """Of the oldest GPU that has it."""
    opset: int = OLDEST_OPSET
    """The oldest that has it at all."""
    best_opset: int = OLDEST_OPSET
    """The oldest that has it for all operators, and with 16-bit scales."""
    weights_only: bool = False
    blocks: tuple[int, ...] = ()
    """If any, a weight has a scale for each block of its inputs. The first size that divides them is used."""
    cnn_kernels: bool = False
    """TensorRT also has it for pools, residual Adds, depthwise Convs and RGB stems."""
    wider: Precision | None = None
    """For a 4-bit format: the 8-bit one that a layer takes where it cannot have this one."""

    @property
    def is_floating(self) -> bool:
        """Its error is relative, so clipping gains nothing."""
        return "float" in self.dtype.name

    @property
    def bits(self) -> int:
        return (ml_dtypes.finfo if self.is_floating else ml_dtypes.iinfo)(self.dtype).bits

    def block_for(self, depth: int) -> int | None:
        """TensorRT takes only whole blocks."""
        return next((size for size in self.blocks if depth % size == 0), None)


FORMATS: dict[Precision, Format] = {
    "fp32": Format(FP32, float(np.finfo(FP32).min), float(np.finfo(FP32).max)),
    "fp16": Format(FP16, -FP16_MAX, FP16_MAX, capability=70),
    "bf16": Format(BF16, -BF16_MAX, BF16_MAX, capability=80, best_opset=22),
    "int8": Format(np.dtype(np.int8), -128, INT8_MAX, capability=70, best_opset=19, cnn_kernels=True),
    "fp8": Format(np.dtype(ml_dtypes.float8_e4m3fn), -448, 448, capability=89, opset=19, best_opset=19),
    "w8a16": Format(np.dtype(np.int8), -128, INT8_MAX, capability=70, best_opset=19, weights_only=True),
    "int4": Format(
        np.dtype(ml_dtypes.int4),
        -8,
        7,
        capability=80,
        opset=21,
        best_opset=21,
        weights_only=True,
        blocks=(64, 32, 16),
        wider="w8a16",
    ),
    "nvfp4": Format(
        np.dtype(ml_dtypes.float4_e2m1fn), -6, 6, capability=120, opset=23, best_opset=23, blocks=(16,), wider="fp8"
    ),
}

PRECISIONS = tuple(FORMATS)
DTYPES: dict[FloatType, np.dtype] = {name: FORMATS[name].dtype for name in get_args(FloatType)}
FLOAT_NAMES: dict[Any, FloatType] = {dtype: name for name, dtype in DTYPES.items()}
NARROW = frozenset({FP16, BF16})
QUANTIZED: dict[str, Format] = {name: each for name, each in FORMATS.items() if name not in DTYPES}
QUANTIZED_NAMES: dict[Any, Precision] = {FORMATS[name].dtype: name for name in PRECISIONS[::-1] if name in QUANTIZED}
CALIBRATED = frozenset(name for name, each in QUANTIZED.items() if not each.weights_only)
"""The formats that quantize activations too, and so need their scales."""
EIGHT_BIT = frozenset(name for name in CALIBRATED if QUANTIZED[name].bits == 8)
INT8, FP8, INT4, NVFP4 = FORMATS["int8"], FORMATS["fp8"], FORMATS["int4"], FORMATS["nvfp4"]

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
    return (steps if to.is_floating else np.rint(steps, out=steps)).astype(to.dtype)


def dequantize(q: np.ndarray, scale: ArrayLike) -> np.ndarray:
    values = q.astype(FP32)
    values *= np.asarray(scale, FP32)
    return values


def weight_scales(weight: np.ndarray, to: Format, axis: int | None, block: int | None = None) -> np.ndarray:
    """From the weight's own peaks: one scale, one for each index of `axis`, or one for each block along it."""
    if axis is None or block is None:
        return peaks(weight, axis) / to.limit
    blocks = amp_cast(weight, FP32).reshape(*weight.shape[:axis], -1, block, *weight.shape[axis + 1 :])
    if to.is_floating:
        return np.abs(blocks).max(axis + 1) / to.limit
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
