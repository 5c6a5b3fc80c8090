"""Counts a tensor's values into a histogram, at memory speed and without the GIL."""

from __future__ import annotations

import math
import threading

import numba
import numpy as np

from trtamp.ranges import HALF_BINS, MIN_EXPONENT, Histogram, Range

_BLOCK = 2048
_ZERO_BINS = 16  # half of what follows a Relu is zero; one counter for it would serialise the loop


@numba.njit(nogil=True, cache=True)
def _extremes(bits: np.ndarray) -> tuple[int, int]:
    """The least and greatest float32, as integers in the floats' order. Unlike floats, these vectorise and keep NaN."""
    low, high = np.int32(2**31 - 1), np.int32(-(2**31))
    for index in range(bits.size):
        key = np.int32(bits[index] ^ ((bits[index] >> 31) & 0x7FFFFFFF))
        low, high = min(low, key), max(high, key)
    return low, high  # type: ignore[return-value]


@numba.njit(nogil=True, cache=True)
def _count(values: np.ndarray, bins_per_unit: np.float32, counts: np.ndarray) -> None:
    bins = np.empty(_BLOCK, np.uint32)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        for index in range(block.size):
            value = block[index]
            place = np.int32(np.floor(value * bins_per_unit))
            place = np.int32(min(place, np.int32(-1)) if value < 0 else place)  # the product may underflow to -0
            bins[index] = np.uint32(place + HALF_BINS if value != 0 else 2 * HALF_BINS + (index & (_ZERO_BINS - 1)))
        for index in range(block.size):
            counts[bins[index]] += 1


class Tally:
    """The range and histogram of one tensor. Any number of threads may add to it."""

    def __init__(self) -> None:
        self.range: Range | None = None
        self._lock = threading.Lock()
        self._exponent = MIN_EXPONENT
        self._counts = np.zeros(2 * HALF_BINS + _ZERO_BINS, np.int64)

    def add(self, array: np.ndarray) -> bool:
        """Returns False, and counts nothing, if the array holds NaN or an infinity."""
        values = np.require(array, np.float32, "CW").reshape(-1)
        if not values.size:
            return True
        keys = np.array(_extremes(values.view(np.int32)), np.int32)
        low, high = (keys ^ ((keys >> 31) & 0x7FFFFFFF)).view(np.float32).tolist()
        if not (math.isfinite(low) and math.isfinite(high)):
            return False
        span = Range(low + 0.0, high + 0.0)
        with self._lock:
            self.range = span.union(self.range) if self.range else span
            if (exponent := Histogram.exponent_for(span.peak)) > self._exponent:
                self._counts[: 2 * HALF_BINS] = self.histogram.widened(exponent).counts
                self._exponent = exponent
            _count(values, np.float32(HALF_BINS / 2.0**self._exponent), self._counts)
        return True

    @property
    def histogram(self) -> Histogram:
        return Histogram(self._exponent, self._counts[: 2 * HALF_BINS], int(self._counts[2 * HALF_BINS :].sum()))
