"""GPTQ: each weight's rounding error is made up by those not yet rounded."""

from __future__ import annotations

import ml_dtypes
import numba
import numpy as np

from trtamp.numerics import FP32, Format
from trtamp.ptq.layer_inputs import LARGEST_BLOCK

_DAMPING = 0.01
_SHRINKAGE = 0.1
_STRIP = 32


def gptq_levels(weights: np.ndarray, scales: np.ndarray, rows: np.ndarray, power: np.ndarray, to: Format) -> np.ndarray:
    """Round `weights` [groups, outputs, inputs] so that their products with `rows` [rows, groups, inputs] change least.

    `scales` is [groups, outputs, blocks of inputs]. `power` [groups, inputs] is each input's mean square over all the
    data, which a few rows may understate. The result is in units of the scales. A zero stays zero, so pruning holds.
    """
    depth = weights.shape[2]
    parts = -(-depth // LARGEST_BLOCK)
    steps = np.ascontiguousarray(scales.swapaxes(1, 2), FP32)
    levels = np.empty((len(weights), depth, weights.shape[1]), FP32)
    spacing = ml_dtypes.finfo(to.dtype) if to.is_floating else None
    grid = np.array([to.least, to.limit, *((spacing.eps, spacing.smallest_normal) if spacing else (0, 0))], FP32)
    for index in range(parts):
        columns = np.arange(index * depth // parts, (index + 1) * depth // parts)
        part = slice(columns[0], columns[-1] + 1)
        order, feedback = _feedback(rows[:, :, part].swapaxes(0, 1), power[:, part])
        exact = np.ascontiguousarray(weights[:, :, part].swapaxes(1, 2), FP32).take(order, 1)
        errors, places = np.empty_like(exact), columns[order]
        for start in range(0, len(columns), _STRIP):
            carried = feedback[:, start : start + _STRIP, :start] @ errors[:, :start]
            _round_strip(exact, steps, feedback, carried, start, places, grid, errors, levels)
    return levels.swapaxes(1, 2)


def _feedback(inputs: np.ndarray, power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order in which to round, and how much of the error of each earlier input i input j takes up, as [j, i]."""
    inputs = np.ascontiguousarray(inputs) if len(inputs) > 1 else inputs
    moments = (inputs.swapaxes(1, 2) @ inputs).astype(np.float64) / inputs.shape[1]
    diagonal = np.einsum("gii->gi", moments)
    scarcity = _SHRINKAGE * inputs.shape[2] / inputs.shape[1]
    diagonal += scarcity * power + _DAMPING * np.median(diagonal + power, 1, keepdims=True) + 1e-4 * diagonal + 1e-30
    diagonal += 1e-7 * diagonal.max(1, keepdims=True)
    # The strongest inputs go first, while the most others are left to make up for them.
    backwards = np.argsort(diagonal.sum(0), kind="stable")
    lower = np.linalg.cholesky(moments.take(backwards, 1).take(backwards, 2))
    lower /= np.einsum("gii->gi", lower)[:, None, :].copy()
    return backwards[::-1], lower[:, ::-1, ::-1].swapaxes(1, 2).astype(FP32, order="C")


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _round_strip(
    exact: np.ndarray,
    steps: np.ndarray,
    feedback: np.ndarray,
    carried: np.ndarray,
    start: int,
    places: np.ndarray,
    grid: np.ndarray,
    errors: np.ndarray,
    levels: np.ndarray,
) -> None:
    """`carried` is what the strips before this one ask of each of its inputs."""
    least, limit, epsilon, smallest_normal = grid[0], grid[1], grid[2], grid[3]  # an integer format has no epsilon
    block = levels.shape[1] // steps.shape[1]
    for group in range(exact.shape[0]):
        for offset in range(carried.shape[1]):
            row, wanted = start + offset, carried[group, offset]
            for earlier in range(start, row):
                share, error = feedback[group, row, earlier], errors[group, earlier]
                for output in range(wanted.size):
                    wanted[output] += share * error[output]
            weight, step = exact[group, row], steps[group, places[row] // block]
            error, level = errors[group, row], levels[group, places[row]]
            for output in range(wanted.size):
                value = min(max((weight[output] + wanted[output]) / step[output], least), limit)
                octave = np.int32(np.float32(value).view(np.int32) & 0x7F800000).view(np.float32)
                gap = max(octave, smallest_normal) * epsilon if epsilon else np.float32(1)
                level[output] = np.rint(value / gap) * gap * np.float32(weight[output] != 0)
                error[output] = weight[output] - level[output] * step[output]
