"""MXNet's entropy calibration: the threshold whose 255 levels lose the least information."""

from __future__ import annotations

import numpy as np

from trtamp.artifacts.calibration import Histogram

BINS = 8001
LEVELS = 255
EPSILON = 1e-4
"""The count that stands in for an empty bin."""

_TIE = 1e-12  # the rounding error of the prefix sums


def entropy_threshold(histogram: Histogram, peak: float) -> float:
    """Exact zeros are left out. Every scale holds them exactly, and after a Relu they would outweigh all else."""
    edges = np.linspace(-peak, peak, BINS + 1)
    below = np.concatenate([[0], np.cumsum(histogram.counts)])
    # Rounding keeps a lone value in one bin. Which bins of the tail are empty matters to the result.
    moved = np.rint(np.interp(edges, histogram.edges, below))
    moved[0], moved[-1] = 0, below[-1]
    divergences = kl_divergences(np.diff(moved))
    if not np.isfinite(divergences).any():
        return peak
    first_best = int(np.argmax(divergences <= divergences.min() + _TIE))
    return float(edges[BINS // 2 + LEVELS // 2 + first_best + 1])


def kl_divergences(counts: np.ndarray) -> np.ndarray:
    """For each half-width i from 127 up: KL(P, Q) of the 2i+1 central bins.

    P is those bins with the outliers added to the two outer ones. Q spreads each of 255 groups evenly over its bins
    that are not empty. Prefix sums make a candidate cost 255 terms instead of 2i+1. They leave out what smoothing takes
    from each filled bin, which moves a divergence by less than one count's worth.
    """
    centre = len(counts) // 2
    halves = np.arange(LEVELS // 2, centre + 1)
    starts, ends = centre - halves, centre + halves + 1
    widths = (2 * halves + 1) // LEVELS
    sums, filled, own = (
        np.concatenate([[0], np.cumsum(each)]) for each in (counts, counts > 0, _x_log(counts, counts))
    )

    def level(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A group's total, and Q in its filled bins."""
        total = sums[last] - sums[first]
        return total, total / np.maximum(filled[last] - filled[first], 1)

    last_group = starts + (LEVELS - 1) * widths
    cross = _x_log(*level(last_group, ends))
    for width in np.unique(widths):
        terms = _x_log(*level(np.arange(len(sums) - width), np.arange(width, len(sums))))
        chosen = widths == width
        cross[chosen] += terms[starts[chosen, None] + width * np.arange(LEVELS - 1)].sum(1)
    weighted = own[ends] - own[starts] - cross
    total, inside = sums[-1], sums[ends] - sums[starts]
    q_total = inside.copy()
    for edge, outliers, (_, q) in (
        (counts[starts], sums[starts], level(starts, starts + widths)),
        (counts[ends - 1], total - sums[ends], level(last_group, ends)),
    ):
        p = edge + outliers
        weighted += _x_log(p, p / np.maximum(q, EPSILON)) - _x_log(edge, edge / np.maximum(q, EPSILON))
        q_total += np.where((edge == 0) & (outliers > 0), q, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(inside > 0, weighted / total + np.log(q_total / total), np.inf)


def _x_log(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x * log(y), and 0 where x is 0."""
    return x * np.log(np.where(x > 0, y, 1.0))
