"""Coordinate descent on a rounded weight. GPTQ never looks at a choice again, and it cannot choose scales."""

from __future__ import annotations

import numba
import numpy as np

from trtamp.numerics import FP32, Format
from trtamp.ptq.layer_fit import storable

_ROUNDS = 2
_MOST_RESCALING = 1.5


def descend(
    target: np.ndarray, levels: np.ndarray, scales: np.ndarray, moments: np.ndarray, to: Format
) -> tuple[np.ndarray, np.ndarray]:
    """Better integer `levels` [outputs, inputs] and `scales` [outputs, blocks] for the error that `moments` define."""
    levels, scales, block = np.array(levels, FP32, order="C"), scales.copy(), levels.shape[1] // scales.shape[1]
    moments, free = (moments / moments.max()).astype(FP32), np.ascontiguousarray(target != 0)
    slopes = np.ascontiguousarray((target - levels * scales.repeat(block, 1)) @ moments)
    for _ in range(_ROUNDS):
        for index, start in enumerate(range(0, len(moments), block)):
            part, old = slice(start, start + block), scales[:, index].copy()
            own = levels[:, part]
            curvature = np.einsum("oi,oi->o", own @ moments[part, part], own)
            best = old + np.einsum("oi,oi->o", slopes[:, part], own) / np.maximum(curvature, np.finfo(FP32).tiny)
            scales[:, index] = storable(best.clip(old / _MOST_RESCALING, old * _MOST_RESCALING))
            slopes -= (own * (scales[:, index] - old)[:, None]) @ moments[part]
        _move_levels(levels, scales, slopes, moments, free, np.float32(to.least), np.float32(to.limit))
    return levels, scales


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _move_levels(
    levels: np.ndarray,
    scales: np.ndarray,
    slopes: np.ndarray,
    moments: np.ndarray,
    free: np.ndarray,
    least: float,
    limit: float,
) -> None:
    """Each weight in turn takes the level that is best while the others stay."""
    depth, curvature = levels.shape[1], np.diag(moments).copy()
    block = depth // scales.shape[1]
    for output in range(len(levels)):
        own, slope = levels[output], slopes[output]
        for index in range(scales.shape[1]):
            step = scales[output, index]
            for place in range(index * block, (index + 1) * block):
                if 2 * abs(slope[place]) <= curvature[place] * step or not free[output, place]:
                    continue
                level = min(max(own[place] + np.rint(slope[place] / (curvature[place] * step)), least), limit)
                if level != own[place]:
                    change, own[place], row = np.float32((level - own[place]) * step), level, moments[place]
                    for other in range(depth):
                        slope[other] -= change * row[other]
