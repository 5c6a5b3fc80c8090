"""NVFP4's two levels of scales: an FP8 one for each block of 16 values, and a float one for the tensor."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from trtamp.numerics.formats import FP8, FP32, NVFP4, dequantize, quantize

FP4_BLOCK = NVFP4.blocks[0]
_LEAST_EXPONENT = -24  # FP16 holds nothing smaller
_LEAST_FP8 = float(ml_dtypes.finfo(FP8.dtype).smallest_subnormal)


def tensor_scale(largest: float) -> float:
    """For block scales up to `largest`. A power of two is exact in every float type, and so is dividing by it."""
    return 2.0 ** math.ceil(math.log2(max(largest / FP8.limit, 2.0**_LEAST_EXPONENT)))


def split_block_scales(scales: np.ndarray) -> tuple[np.ndarray, float]:
    """A weight's nearest FP8 scales, none of them zero, and the scale of those."""
    top = tensor_scale(float(scales.max(initial=0, where=np.isfinite(scales))))
    return quantize(np.maximum(scales, np.float32(_LEAST_FP8 * top)), top, FP8), top


def nearest_fp4(steps: np.ndarray) -> np.ndarray:
    """In FP32. It gives what `quantize` does, several times as fast."""
    steps = steps.clip(NVFP4.least, NVFP4.limit)
    gaps = np.floor(np.abs(steps) / 2).clip(0.5, 2)
    return np.rint(steps / gaps) * gaps


def through_fp4(x: np.ndarray, top: float) -> np.ndarray:
    """An activation as its layer reads it. Each block of the last axis takes its scale from its own peak."""
    blocks = x.astype(FP32, copy=False).reshape(*x.shape[:-1], -1, FP4_BLOCK)
    scales = dequantize(quantize(np.abs(blocks).max(-1, keepdims=True) / NVFP4.limit, top, FP8), top)
    return (nearest_fp4(blocks / np.maximum(scales, np.float32(_LEAST_FP8 * top))) * scales).reshape(x.shape)
