"""The definitions of the two plugin operators. Their ONNX expansions and CUDA kernels give the same bits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from trtamp.errors import InputError, require_choice
from trtamp.numerics.formats import BF16, FLOAT_NAMES, FP16, FP32, INT8_MAX, amp_cast, quantize

ROUNDINGS = ("half_even", "half_away")


def multicast_type(dtypes: Iterable[np.dtype], cast_narrow: bool = False) -> np.dtype:
    """Neither 16-bit type holds the other, so together they widen to FP32, or narrow to FP16."""
    floats = {dtype for dtype in dtypes if dtype in FLOAT_NAMES}
    if len(floats) < 2:
        return next(iter(floats), FP32)
    return FP32 if not cast_narrow else FP16 if FP16 in floats else BF16


def multicast(arrays: Sequence[np.ndarray], cast_narrow: bool = False) -> list[np.ndarray]:
    """The FP32, FP16 and BF16 arrays in the widest type among them, or the narrowest. Others pass unchanged."""
    common = multicast_type((each.dtype for each in arrays), cast_narrow)
    return [amp_cast(each, common) for each in arrays]


def requantize(
    x: np.ndarray, in_scale: float = 1.0, out_scale: float | None = None, rounding: str = "half_even"
) -> tuple[np.ndarray, np.float32]:
    """INT8 values for `x * in_scale`, and their scale: `out_scale`, or else the largest magnitude over 127.

    All arithmetic is FP32. `half_even` gives [-128, 127], as ONNX does; `half_away` gives ±127, as MXNet does.
    """
    check_requantize(x.dtype, in_scale, out_scale, rounding)
    limits = np.finfo(FP32)
    with np.errstate(over="ignore"):
        real = x.astype(FP32) * np.float32(in_scale)
        if out_scale is None:
            out_scale = np.clip(np.abs(real).max(initial=0) / np.float32(INT8_MAX), limits.tiny, limits.max)
        scale = np.float32(out_scale)
        if rounding == "half_even":
            return quantize(np.asarray(real), scale), scale
        steps = real / scale
    return np.asarray(np.sign(steps) * np.minimum(np.floor(np.abs(steps) + np.float32(0.5)), INT8_MAX), np.int8), scale


def check_requantize(dtype: np.dtype, in_scale: object, out_scale: object, rounding: object) -> None:
    require_choice("rounding of Requantize:", rounding, ROUNDINGS)
    if dtype != np.int32 and dtype not in FLOAT_NAMES:
        raise InputError(f"Requantize takes int32, FP32, FP16 or BF16, not {dtype}. Cast its input first.")
    limits = np.finfo(FP32)
    for name, scale in (("in_scale", in_scale), ("out_scale", 1.0 if out_scale is None else out_scale)):
        if not (isinstance(scale, int | float | np.floating) and float(limits.tiny) <= scale <= float(limits.max)):
            raise InputError(f"Requantize has {name} {scale!r}. Give a positive, finite FP32 number.")
