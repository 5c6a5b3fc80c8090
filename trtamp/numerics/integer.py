"""Exact integer layers: what an INT8 kernel computes. They show that the Q/DQ form means the same.

A Conv or Gemm gives INT32 sums whose scale is the product of its operands' scales; `requantize` takes it from there.
Pooling and flattening keep their input's scale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trtamp.errors import InputError


def conv(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    strides: int | Sequence[int] = 1,
    pads: int | Sequence[int] = 0,
    dilations: int | Sequence[int] = 1,
    groups: int = 1,
) -> np.ndarray:
    """ONNX's Conv, in any number of dimensions. `pads` is for both ends of each axis; `bias` is at the sums' scale."""
    windows = _windows(_integers(x), weight.shape[2:], strides, pads, dilations, 0)
    places = windows.shape[2 : x.ndim]
    patches = windows.reshape(len(x), groups, weight.shape[1], math.prod(places), -1)
    kernels = _integers(weight).reshape(groups, len(weight) // groups, weight.shape[1], -1)
    sums = np.einsum("ngcpk,gock->ngop", patches, kernels, optimize=True).reshape(len(x), len(weight), *places)
    return _accumulated(sums if bias is None else sums + _integers(bias).reshape(-1, *[1] * len(places)))


def gemm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """A fully connected layer: `x` is flattened to rows, and `weight` is [outputs, inputs]."""
    sums = _integers(flatten(x)) @ _integers(weight).T
    return _accumulated(sums if bias is None else sums + _integers(bias))


def max_pool(
    x: np.ndarray, kernel: Sequence[int] | None = None, strides: int | Sequence[int] = 1, pads: int | Sequence[int] = 0
) -> np.ndarray:
    """With no `kernel`, over the whole of each channel."""
    return _windows(x, kernel or x.shape[2:], strides, pads, 1, np.iinfo(x.dtype).min).max(tuple(range(2 - x.ndim, 0)))


def average_pool(x: np.ndarray, kernel: Sequence[int] | None = None, strides: int | Sequence[int] = 1) -> np.ndarray:
    """With no `kernel`, over the whole of each channel. Ties go to even."""
    return np.rint(
        _windows(_integers(x), kernel or x.shape[2:], strides, 0, 1, 0).mean(tuple(range(2 - x.ndim, 0)))
    ).astype(x.dtype)


def flatten(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def quantize_uint8(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """MXNet's unsigned form, for comparison: TensorRT takes only INT8."""
    if not low < high:
        raise InputError(f"The range ({low}, {high}) is empty. Give low < high.")
    return np.clip(np.floor((x - low) * (255 / (high - low)) + 0.5), 0, 255).astype(np.uint8)


def dequantize_uint8(q: np.ndarray, low: float, high: float) -> np.ndarray:
    return (low + q * ((high - low) / 255)).astype(np.float32)


def _integers(x: np.ndarray) -> np.ndarray:
    """As doubles, which hold these sums exactly and multiply far faster."""
    if x.dtype.kind not in "iu":
        raise InputError(f"An integer layer takes integers, not {x.dtype}. Quantize the array first.")
    return x.astype(np.float64)


def _accumulated(sums: np.ndarray) -> np.ndarray:
    if sums.size and not -(2**31) <= sums.min() <= sums.max() < 2**31:
        raise InputError("The sums overflow INT32. Use a smaller layer or a coarser bias.")
    return sums.astype(np.int32)


def _windows(
    x: np.ndarray,
    kernel: Sequence[int],
    strides: int | Sequence[int],
    pads: int | Sequence[int],
    dilations: int | Sequence[int],
    fill: int,
) -> np.ndarray:
    """[batch, channels, *places, *kernel]"""
    steps, margins, gaps = (np.broadcast_to(each, len(kernel)).tolist() for each in (strides, pads, dilations))
    padded = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in margins)], constant_values=fill)
    spans = tuple((size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True))
    windows = sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    return windows[tuple(slice(None, None, step) for step in (1, 1, *steps, *gaps))]
