"""Counts a tensor's values into a histogram, at memory speed and without the GIL."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from functools import reduce

import numba
import numpy as np

from trtamp.artifacts.calibration import HALF_BINS, MIN_EXPONENT, Histogram, Range

_BLOCK = 2048
_ZERO_BINS = 64  # half of what follows a Relu is zero; one counter for it would serialise the loop
_ALL_BINS = 2 * HALF_BINS + _ZERO_BINS


@numba.njit(nogil=True, cache=True)
def _count(values: np.ndarray, start: int, limit: float, counts: np.ndarray) -> tuple[int, float, float]:
    """Count from `start` up to the first block that leaves ±limit. Returns where that is, and the extremes so far."""
    bits, bins = values.view(np.int32), np.empty(_BLOCK, np.uint16)
    factor = np.float32(HALF_BINS / limit)
    # As integers in the floats' order, the extremes vectorise and NaN is not skipped.
    low, high = np.int32(2**31 - 1), np.int32(-(2**31))
    least = most = 0.0
    while start < values.size:
        block, block_bits = values[start : start + _BLOCK], bits[start : start + _BLOCK]
        for index in range(block.size):
            key = np.int32(block_bits[index] ^ ((block_bits[index] >> 31) & 0x7FFFFFFF))
            low, high = min(low, key), max(high, key)
        least = float(np.int32(low ^ ((low >> 31) & 0x7FFFFFFF)).view(np.float32))
        most = float(np.int32(high ^ ((high >> 31) & 0x7FFFFFFF)).view(np.float32))
        if not (-limit < least and most < limit):
            break
        for index in range(block.size):
            value = block[index]
            place = np.int32(np.floor(value * factor))
            place = np.int32(min(place, np.int32(-1)) if value < 0 else place)  # the product may underflow to -0
            bins[index] = np.uint16(place + HALF_BINS if value != 0 else 2 * HALF_BINS + (index & (_ZERO_BINS - 1)))
        for index in range(block.size):
            counts[bins[index]] += 1
        start += block.size
    return start, least, most


class _Counter:
    def __init__(self) -> None:
        self.low, self.high, self.exponent = math.inf, -math.inf, MIN_EXPONENT
        self.counts = np.zeros(_ALL_BINS, np.int64)

    @property
    def histogram(self) -> Histogram:
        return Histogram(self.exponent, self.counts[: 2 * HALF_BINS], int(self.counts[2 * HALF_BINS :].sum()))


class Tally:
    """The range and histogram of one tensor. Each thread counts on its own: sharing the bins is slower."""

    def __init__(self) -> None:
        self._counters: defaultdict[int, _Counter] = defaultdict(_Counter)

    def add(self, array: np.ndarray) -> bool:
        """Returns False if the array holds NaN or an infinity."""
        values = np.asarray(array, np.float32).ravel()
        values.flags.writeable = False  # one array type, so one compiled loop
        counter, done = self._counters[threading.get_ident()], 0
        while done < values.size:
            done, low, high = _count(values, done, 2.0**counter.exponent, counter.counts)
            if not (math.isfinite(low) and math.isfinite(high)):
                return False
            counter.low, counter.high = min(counter.low, low + 0.0), max(counter.high, high + 0.0)
            if done < values.size:
                exponent = Histogram.exponent_for(max(-low, high))
                counter.counts[: 2 * HALF_BINS] = counter.histogram.widened(exponent).counts
                counter.exponent = exponent
        return True

    @property
    def range(self) -> Range:
        spans = [Range(each.low, each.high) for each in self._counters.values() if each.low <= each.high]
        return reduce(Range.union, spans or [Range(0.0, 0.0)])

    @property
    def histogram(self) -> Histogram:
        return reduce(Histogram.merged, [each.histogram for each in self._counters.values() or [_Counter()]])


def warm_up() -> None:
    """Load the compiled loops, or compile them on the first run after installing."""
    Tally().add(np.ones(1, np.float32))
