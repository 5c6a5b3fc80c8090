"""Smoothing: SmoothQuant, cross-layer equalization and AWQ, with scales chosen by the error in the layers' outputs.

Dividing input channel c by k[c] and multiplying its weights by k[c] changes nothing in float. In 8 bits it moves
error between the input, which has one scale, and the weights, which have one for each output.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtamp.numerics import FP32, INT8_MAX
from trtamp.ptq.layer_inputs import BINS, BINS_PER_OCTAVE, EDGES

_CENTRES = np.concatenate([[0], (EDGES[1:-1] + EDGES[2:]) / 2])
_STRENGTHS = ((0.5, 0.0), (0.75, 0.0), (0.9, 0.0), (0.5, 0.5), (0.7, 0.3))
"""Powers of each channel's peak and of its largest weight. (0.5, 0.5) is SmoothQuant."""
_WIDEST_SPREAD = 2.0**11
_WORTHWHILE = 0.9
_WEIGHT_NOISE_LEFT = 0.4  # after GPTQ
_THRESHOLDS = np.geomspace(1.25, 1 / 32, 64)  # times the peak


@dataclass(frozen=True)
class Reader:
    """One layer, as its error model sees it."""

    tensor: str
    counts: np.ndarray
    """[2, channels, bins]: magnitudes of its input, in the two halves of the data."""
    gains: np.ndarray
    """[channels]: the squared weights that read each channel."""
    largest: np.ndarray
    """[groups, outputs in a group, channels in a group]: the largest weight magnitude over the taps."""
    taps: int
    power: np.ndarray
    """[channels]: the mean square of its input."""
    clipping: float
    """How many times more an error from clipping counts than one from rounding."""

    @classmethod
    def of(cls, tensor: str, counts: np.ndarray, matrix: np.ndarray, clipping: float = 1.0) -> Reader:
        both = counts.sum(0)
        power = both @ _CENTRES**2 / max(both[0].sum(), 1)
        gains = np.einsum("goct,goct->gc", matrix, matrix).ravel().astype(np.float64)
        largest = np.abs(matrix[..., 0])
        for tap in range(1, matrix.shape[3]):
            np.maximum(largest, np.abs(matrix[..., tap]), out=largest)
        return cls(tensor, counts, gains, largest, matrix.shape[3], power, clipping)

    @property
    def signal(self) -> float:
        return float(self.gains @ self.power) or 1.0

    def weight_noise(self, factors: np.ndarray) -> float:
        groups = len(self.largest)
        steps = (self.largest * factors.astype(FP32).reshape(groups, 1, -1)).max(2).astype(np.float64) / INT8_MAX
        return float((steps**2).sum(1) @ (self.power / factors**2).reshape(groups, -1).sum(1)) * self.taps / 12


def channel_peaks(counts: np.ndarray) -> np.ndarray:
    filled = counts[:, 1:] > 0
    return np.where(filled.any(1), EDGES[BINS - filled[:, ::-1].argmax(1)], 0.0)


def choose_factors(readers: Sequence[Reader], fixed: np.ndarray | None = None) -> np.ndarray | None:
    """Factors for a region's channels, or None if none lowers the error on data that did not shape it.

    `fixed` has the factors that are already settled, and NaN for the others.
    """

    def error(strength: tuple[float, float] | None) -> float:
        total = 0.0
        for half in (0, 1):
            factors = _factors(readers, [each.counts[half] for each in readers], strength, fixed)
            for siblings in _by_tensor(readers):
                counts = siblings[0].counts
                threshold = _best_threshold(siblings, counts[half], factors)
                total += float(_input_noise(siblings, counts[1 - half], factors, np.array([threshold]))[0])
        factors = _factors(readers, [each.counts.sum(0) for each in readers], strength, fixed)
        return total / 2 + _WEIGHT_NOISE_LEFT * sum(each.weight_noise(factors) / each.signal for each in readers)

    errors = {strength: error(strength) for strength in _STRENGTHS}
    best = min(errors, key=errors.__getitem__)
    if not errors[best] < _WORTHWHILE * error(None):
        return None
    return _factors(readers, [each.counts.sum(0) for each in readers], best, fixed)


def choose_weight_factors(readers: Sequence[Reader], block: int) -> np.ndarray | None:
    """For weights quantized alone, in blocks: the channels with the strongest inputs get the finest steps."""

    def error(factors: np.ndarray) -> float:
        total = 0.0
        for reader in readers:
            scaled = reader.largest[0] * factors.astype(FP32)
            steps = np.square(scaled.reshape(len(scaled), -1, block).max(2), dtype=np.float64).sum(0)
            total += steps @ (reader.power / factors**2).reshape(-1, block).sum(1) / reader.signal
        return total

    power = sum(each.power / (each.power.max() or 1) for each in readers) / len(readers)
    strength = np.sqrt(np.maximum(power, _WIDEST_SPREAD**-2))
    best = min((strength**exponent for exponent in (0.2, 0.35, 0.5)), key=error)
    reach = np.max([(peaks := channel_peaks(each.counts.sum(0))) / peaks.max() for each in readers], axis=0)
    return best * (reach / best).max() if error(best) < _WORTHWHILE * error(np.ones(len(best))) else None


def choose_block_factors(readers: Sequence[Reader], block: int) -> np.ndarray | None:
    """For inputs and weights that are both in blocks. No tensor's peak rises, so its scale holds without them too.

    A block's error goes with its inputs' power times its weights'. That is least where the two have the same profile.
    """

    def error(factors: np.ndarray) -> float:
        return sum(
            float(sums(each.power / factors**2) @ sums(each.gains * factors**2)) / each.signal for each in readers
        )

    def sums(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, block).sum(1)

    def profile(parts: list[np.ndarray]) -> np.ndarray:
        total = np.sum(parts, axis=0)
        return np.maximum(total / (total.max() or 1), _WIDEST_SPREAD**-2)

    power = profile([each.power / (each.power.sum() or 1) for each in readers])
    best = (power / profile([each.gains * each.power.sum() / each.signal for each in readers])) ** 0.25
    reach = np.max([(peaks := channel_peaks(each.counts.sum(0))) / peaks.max() for each in readers], axis=0)
    return best * (reach / best).max() if error(best) < _WORTHWHILE * error(np.ones(len(best))) else None


def choose_threshold(siblings: Sequence[Reader], factors: np.ndarray) -> tuple[float, float]:
    """The threshold for the tensor that these layers read, once divided by `factors`, and its peak."""
    counts = siblings[0].counts.sum(0)
    return _best_threshold(siblings, counts, factors), float((channel_peaks(counts) / factors).max())


def smoothed_magnitudes(counts: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the count of each filled bin, once the channels are divided by `factors`."""
    channels, bins = np.nonzero(counts)
    return _CENTRES[bins] / factors[channels], counts[channels, bins]


def _by_tensor(readers: Sequence[Reader]) -> list[list[Reader]]:
    groups: dict[str, list[Reader]] = {}
    for reader in readers:
        groups.setdefault(reader.tensor, []).append(reader)
    return list(groups.values())


def _factors(
    readers: Sequence[Reader],
    counts: Sequence[np.ndarray],
    strength: tuple[float, float] | None,
    fixed: np.ndarray | None = None,
) -> np.ndarray:
    """Scaled so that no tensor's peak rises, which keeps the region within FP16's range."""
    peaks = np.array([channel_peaks(each) for each in counts])
    if strength is None or not peaks.max(1).all():
        return np.ones(peaks.shape[1]) if fixed is None else np.nan_to_num(fixed, nan=1.0)
    reach = (peaks / peaks.max(1, keepdims=True)).max(0)
    # A channel that never fired may yet do so, as strongly as a usual one.
    reach = np.maximum(np.where(reach > 0, reach, np.median(reach[reach > 0])), 1 / _WIDEST_SPREAD)
    weights = np.max([each.largest.max(1).ravel() / (each.largest.max() or 1) for each in readers], axis=0)
    factors = reach ** strength[0] / np.maximum(weights, 1 / _WIDEST_SPREAD) ** strength[1]
    if fixed is None:
        return factors * (reach / factors).max()
    free = np.isnan(fixed)
    return np.where(free, factors * (reach / factors)[free].max() / (reach / fixed)[~free].max(), fixed)


def _best_threshold(siblings: Sequence[Reader], counts: np.ndarray, factors: np.ndarray) -> float:
    thresholds = (float((channel_peaks(counts) / factors).max()) or 1.0) * _THRESHOLDS
    return float(thresholds[_input_noise(siblings, counts, factors, thresholds).argmin()])


def _input_noise(
    siblings: Sequence[Reader], counts: np.ndarray, factors: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """For each threshold: the error in the layers' outputs, as a share of their signal."""
    gains = sum(each.gains / each.signal for each in siblings) * factors**2 / max(counts[0].sum(), 1)
    # On a logarithmic scale, dividing a channel shifts its histogram.
    shifts = np.rint(np.log2(factors) * BINS_PER_OCTAVE).astype(np.int64)
    distinct, which = np.unique(shifts, return_inverse=True)
    members = np.zeros((len(distinct), len(shifts)), FP32)
    members[which, np.arange(len(shifts))] = gains / (gains.max() or 1)
    used = np.flatnonzero(counts.any(0))
    weights = (members @ counts[:, used].astype(FP32)).ravel() * gains.max()
    values = (_CENTRES[used] * 2.0 ** (-distinct[:, None] / BINS_PER_OCTAVE)).ravel()
    order = np.argsort(values)
    sums = [np.concatenate([[0], np.cumsum((weights * values**power)[order])]) for power in range(3)]
    rounding = (thresholds / INT8_MAX) ** 2 / 12
    vanish, clip = (np.searchsorted(values[order], edge) for edge in (np.sqrt(rounding), thresholds))
    count, first, second = (each[-1] - each[clip] for each in sums)
    clipped = np.maximum(second - 2 * thresholds * first + thresholds**2 * count, 0)
    return sums[2][vanish] + rounding * (sums[0][-1] - sums[0][vanish]) + siblings[0].clipping * clipped
