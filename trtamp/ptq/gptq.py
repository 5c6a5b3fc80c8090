"""GPTQ: each weight's rounding error is made up by those not yet rounded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numba
import numpy as np

from trtamp.numerics import FP32, Format
from trtamp.ptq.layer_inputs import LARGEST_BLOCK

_DAMPING = 0.01
_SHRINKAGE = 0.1
_STRIP = 32


class Hessian(NamedTuple):
    """Of a layer's squared error, with respect to the weights of one output. Each array starts with the groups."""

    moments: np.ndarray
    """The mean products of each two inputs, damped."""
    order: np.ndarray
    """In which to round the inputs. All groups share it."""
    feedback: np.ndarray
    """[j, i], in that order: how much of the error of the earlier input i the input j takes up."""
    unexplained: np.ndarray
    """For each input, the part of its mean square that the inputs rounded after it cannot make up for."""

    @classmethod
    def of(cls, sums: np.ndarray, rows: int, power: np.ndarray | None = None) -> Hessian:
        """`sums` are of the products over so many rows. `power` is the inputs' mean square over more data, if any."""
        moments = sums.astype(np.float64) / rows
        diagonal = np.einsum("gii->gi", moments)
        power = diagonal.copy() if power is None else power
        scarcity = _SHRINKAGE * moments.shape[2] / rows
        usual = np.median(diagonal + power, 1, keepdims=True)
        diagonal += scarcity * power + _DAMPING * usual + 1e-4 * diagonal + 1e-30
        diagonal += 1e-7 * diagonal.max(1, keepdims=True)
        # The strongest inputs go first, while the most others are left to make up for them.
        backwards = np.argsort(diagonal.sum(0), kind="stable")
        lower = np.linalg.cholesky(moments.take(backwards, 1).take(backwards, 2))
        pivots = np.einsum("gii->gi", lower).copy()
        lower /= pivots[:, None, :]
        feedback = lower[:, ::-1, ::-1].swapaxes(1, 2).astype(FP32, order="C")
        return cls(moments, backwards[::-1], feedback, np.square(pivots)[:, np.argsort(backwards)])


def gptq_levels(weights: np.ndarray, scales: np.ndarray, rows: np.ndarray, power: np.ndarray, to: Format) -> np.ndarray:
    """Round `weights` [groups, outputs, inputs] so that their products with `rows` [rows, groups, inputs] change least.

    `scales` is [groups, outputs, blocks of inputs]. `power` [groups, inputs] is each input's mean square over all the
    data, which a few rows may understate. The result is in units of the scales. A zero stays zero, so pruning holds.
    """

    def hessian(part: slice) -> Hessian:
        inputs = rows[:, :, part].swapaxes(0, 1)
        inputs = np.ascontiguousarray(inputs) if len(inputs) > 1 else inputs
        return Hessian.of(inputs.swapaxes(1, 2) @ inputs, len(rows), power[:, part])

    return levels_for(weights, scales, map(hessian, parts_of(weights.shape[2], LARGEST_BLOCK)), to)


def parts_of(depth: int, largest: int, unit: int = 1) -> list[slice]:
    """Runs of inputs, each a multiple of `unit`, that are rounded apart. That bounds the size of a Hessian."""
    count, units = -(-depth // largest), depth // unit
    return [slice(index * units // count * unit, (index + 1) * units // count * unit) for index in range(count)]


def levels_for(weights: np.ndarray, scales: np.ndarray, hessians: Iterable[Hessian], to: Format) -> np.ndarray:
    """As `gptq_levels`, with a Hessian for each part of the inputs."""
    steps = np.ascontiguousarray(scales.swapaxes(1, 2), FP32)
    levels, first = np.empty((len(weights), weights.shape[2], weights.shape[1]), FP32), 0
    spacing = ml_dtypes.finfo(to.dtype) if to.is_floating else None
    grid = np.array([to.least, to.limit, *((spacing.eps, spacing.smallest_normal) if spacing else (0, 0))], FP32)
    for _, order, feedback, _ in hessians:
        exact = np.ascontiguousarray(weights[:, :, first : first + len(order)].swapaxes(1, 2), FP32).take(order, 1)
        errors, places = np.empty_like(exact), first + order
        for start in range(0, len(order), _STRIP):
            carried = feedback[:, start : start + _STRIP, :start] @ errors[:, :start]
            _round_strip(exact, steps, feedback, carried, start, places, grid, errors, levels)
        first += len(order)
    return levels.swapaxes(1, 2)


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
