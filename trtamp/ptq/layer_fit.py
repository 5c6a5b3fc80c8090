"""Rounds one layer's weight and corrects its bias, keeping each only if it helps on rows of other samples."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from trtamp import numerics
from trtamp.artifacts.plan import WeightEdit
from trtamp.graph.weighted_layer import WeightedLayer
from trtamp.numerics import FORMATS, FP16, FP32, Format, Precision
from trtamp.ptq.gptq import gptq_levels

_FEWEST_ROWS = 8
_TESTING_ROWS = 192
_CLIPPING = (1.05, 1.0, 0.95, 0.9, 0.85, 0.8, 0.72)


@dataclass(frozen=True)
class Fit:
    levels: np.ndarray
    """[groups, outputs, inputs], in the quantized type."""
    scales: np.ndarray
    """[groups, outputs, blocks]"""
    drift: np.ndarray | None = None
    """[outputs]: the mean error of each, if taking it out helps."""
    noise: float | None = None
    """The error in the layer's output, as a share of its signal."""


def fit_layer(
    matrix: np.ndarray,
    rows: tuple[np.ndarray, np.ndarray],
    power: np.ndarray,
    to: Format,
    step: float | None,
    block: int | None,
) -> Fit:
    """`matrix` is [groups, outputs, inputs]. `step` is the input's scale, or None if the input stays float."""
    fitting, testing = rows
    scales = fitted_scales(matrix, power, to, block)
    each_scale = scales.repeat(block, 2) if block else scales
    nearest = numerics.quantize(matrix, each_scale, to)
    if min(len(fitting), len(testing)) < _FEWEST_ROWS:
        return Fit(nearest, scales)

    def rounded(inputs: np.ndarray) -> np.ndarray:
        if step and to == numerics.NVFP4:
            return numerics.through_fp4(inputs, numerics.tensor_scale(step))
        return inputs if step is None else numerics.dequantize(numerics.quantize(inputs, step, to), step)

    testing = testing[:: -(-len(testing) // _TESTING_ROWS)]
    exact, inputs = _products(testing, matrix), rounded(testing)
    candidates = [nearest, gptq_levels(matrix, scales, fitting, power, to)]
    weights = [numerics.dequantize(each, each_scale) for each in candidates]
    errors = [_products(inputs, each) - exact for each in weights]
    best = int(_energy(errors[1]) < _energy(errors[0]))
    fitting = fitting[:: -(-len(fitting) // (4 * _TESTING_ROWS))]
    drift = _products(rounded(fitting).mean(0, keepdims=True), weights[best]) - _products(
        fitting.mean(0, keepdims=True), matrix
    )
    plain, corrected = _energy(errors[best]), _energy(errors[best] - drift)
    noise = min(plain, corrected) / (_energy(exact) or 1.0)
    return Fit(
        candidates[best].astype(to.dtype, copy=False), scales, drift.ravel() if corrected < plain else None, noise
    )


def weight_edits(
    layer: WeightedLayer, kind: Precision, levels: np.ndarray, scales: np.ndarray
) -> dict[WeightEdit, np.ndarray]:
    """A rounded weight as a plan holds it. `levels` and `scales` are by output."""
    edit, blocks = partial(WeightEdit, node=layer.node.name, input=1, type=kind), scales.reshape(layer.outputs, -1)
    stored = np.ascontiguousarray(blocks.T if layer.output_axis else blocks) if FORMATS[kind].blocks else scales.ravel()
    return {edit(role="integers"): layer.from_matrix(levels.view(np.int8)), edit(role="scales"): stored}


def fitted_scales(matrix: np.ndarray, power: np.ndarray, to: Format, block: int | None) -> np.ndarray:
    """[groups, outputs, blocks]. `power` says how much each input's error counts."""
    flat = matrix.reshape(-1, matrix.shape[2])
    wanted = numerics.weight_scales(flat, to, 1 if block else 0, block)
    if block:
        wanted = _best_clipped(flat, wanted, power.ravel(), to, block)
    return storable(wanted).reshape(*matrix.shape[:2], -1)


def storable(scales: np.ndarray) -> np.ndarray:
    """Exact in FP16 and in FP32, whichever the layer ends up with; unless FP16 cannot hold even the largest."""
    return numerics.stored_scale(scales, FP16 if scales.max() > numerics.FP16_MIN_NORMAL / 16 else FP32).astype(FP32)


def _best_clipped(weight: np.ndarray, scales: np.ndarray, power: np.ndarray, to: Format, block: int) -> np.ndarray:
    """For each block, the scale with the least error, where an input counts by its mean square."""
    blocks, counts = weight.reshape(len(weight), -1, block), power.astype(FP32).reshape(-1, block)
    best, least = scales, np.full(scales.shape, np.inf, FP32)
    for tried in _fp4_candidates(scales) if to.is_floating else (scales * np.float32(each) for each in _CLIPPING):
        tried = np.maximum(tried, np.finfo(FP32).tiny)
        steps = blocks / tried[..., None]
        missed = (numerics.nearest_fp4(steps) if to.is_floating else np.rint(steps).clip(to.least, to.limit)) - steps
        error = np.einsum("obi,obi,bi->ob", missed, missed, counts) * tried**2
        best, least = np.where(error < least, tried, best), np.minimum(error, least)
    return best


def _fp4_candidates(scales: np.ndarray) -> np.ndarray:
    """The FP8 scales around these. FP4's widest gap is from 4 to 6, so a peak at 4 is often the better place."""
    shares = (2 ** (np.arange(-2, 7) / 8)).astype(FP32)
    return numerics.dequantize(*numerics.split_block_scales(shares[:, None, None] * scales))


def _products(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return rows.swapaxes(0, 1) @ matrix.swapaxes(1, 2)


def _energy(values: np.ndarray) -> float:
    return float(np.square(values, dtype=np.float64).sum())
