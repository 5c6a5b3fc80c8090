"""Calibrators: each turns a tensor's histogram and peak into the largest magnitude that INT8 should hold."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trtamp.artifacts.calibration import HALF_BINS, Histogram
from trtamp.numerics import INT8_MAX
from trtamp.ptq.entropy import entropy_threshold

DEFAULT_PERCENTILE = 99.99


def percentile_threshold(histogram: Histogram, peak: float, percentile: float) -> float:
    magnitudes = histogram.counts[HALF_BINS:] + histogram.counts[:HALF_BINS][::-1]
    covered = np.cumsum(magnitudes) + histogram.zeros
    last = min(int(np.searchsorted(covered, covered[-1] * percentile / 100)), HALF_BINS - 1)
    return min(float(histogram.edges[HALF_BINS + last + 1]), peak)


def squared_errors(histogram: Histogram, thresholds: np.ndarray) -> np.ndarray:
    """The total squared error of quantizing the counted values, for each threshold."""
    edges, counts = histogram.edges, histogram.counts
    centres = (edges[:-1] + edges[1:]) / 2
    moments = [np.concatenate([[0], np.cumsum(counts * centres**power)]) for power in range(3)]
    levels = np.asarray(thresholds)[:, None] / INT8_MAX * np.arange(-128, INT8_MAX + 1)
    borders = np.searchsorted(centres, (levels[:, :-1] + levels[:, 1:]) / 2)
    borders = np.pad(borders, ((0, 0), (1, 1)), constant_values=((0, 0), (0, len(centres))))
    count, first, second = (np.diff(moment[borders]) for moment in moments)
    return np.maximum((second - 2 * levels * first + levels**2 * count).sum(1), 0)


def mse_threshold(histogram: Histogram, peak: float) -> float:
    candidates = peak * np.geomspace(1, 1 / 32, 160)
    return float(candidates[squared_errors(histogram, candidates).argmin()])


CALIBRATORS: dict[str, Callable[[Histogram, float, float], float]] = {
    "auto": lambda histogram, peak, _: mse_threshold(histogram, peak),
    "entropy": lambda histogram, peak, _: entropy_threshold(histogram, peak),
    "max": lambda _, peak, __: peak,
    "percentile": percentile_threshold,
    "mse": lambda histogram, peak, _: mse_threshold(histogram, peak),
}
