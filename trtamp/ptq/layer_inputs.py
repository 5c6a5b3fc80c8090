"""What refinement needs to know about each layer's input, gathered during the calibration pass in fixed memory."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Mapping

import numba
import numpy as np

from trtamp.graph.weighted_layer import WeightedLayer
from trtamp.numerics import FP32

BINS_PER_OCTAVE = 8
LOWEST_OCTAVE, HIGHEST_OCTAVE = -20, 20
BINS = (HIGHEST_OCTAVE - LOWEST_OCTAVE) * BINS_PER_OCTAVE
EDGES = np.ldexp(
    1 + np.arange(BINS + 1) % BINS_PER_OCTAVE / BINS_PER_OCTAVE, LOWEST_OCTAVE + np.arange(BINS + 1) // BINS_PER_OCTAVE
)
"""Of the magnitude bins. The first bin also holds everything smaller, and counts as zero."""

LARGEST_BLOCK = 768
"""Weights are rounded in blocks of this many inputs, which bounds the rows and the time that rounding needs."""

_FIRST_KEY = (127 + LOWEST_OCTAVE) * BINS_PER_OCTAVE
_ROWS_PER_INPUT, _FEWEST_ROWS = 5, 768
_MOST_VALUES = 2**27


@numba.njit(nogil=True, cache=True)
def _count_by_channel(bits: np.ndarray, counts: np.ndarray) -> None:
    """`bits` is float32 patterns as [outer, channels, inner]. A bin is the exponent and three bits of mantissa."""
    outer, channels, inner = bits.shape
    flat, table = bits.reshape(outer, channels * inner), counts.reshape(-1)
    bins = np.empty(channels * inner, np.uint16)
    # Going across the channels, no count waits for the one before it.
    together = min(channels, 8 if inner > 1 else channels)
    for item in range(outer):
        for index in range(channels * inner):
            key = np.int32((flat[item, index] >> 20) & 0x7FF) - np.int32(_FIRST_KEY)
            bins[index] = min(max(key, np.int32(0)), np.int32(BINS - 1))
        for first in range(0, channels, together):
            for place in range(inner):
                for channel in range(first, min(first + together, channels)):
                    table[np.uint64(channel * BINS + bins[np.uint64(channel * inner + place)])] += 1


class Magnitudes:
    """A histogram of |x| for each channel, kept apart for odd and even samples so that one half can test the other."""

    def __init__(self, channels: int, axis: int) -> None:
        self.axis = axis
        self.halves = np.zeros((2, channels, BINS), np.int64)
        self._lock = threading.Lock()

    def add(self, array: np.ndarray, ordinals: np.ndarray) -> None:
        bits = np.ascontiguousarray(array, FP32).view(np.int32)
        # The first axis is often the batch times something, such as tokens or windows.
        by_sample = array.ndim + self.axis > 0 and len(array) % len(ordinals) == 0
        parts = (
            zip(np.split(bits, len(ordinals)), ordinals, strict=True)
            if by_sample
            else [(bits, ordinals[0] // len(ordinals))]
        )
        with self._lock:
            for part, ordinal in parts:
                shaped = part.reshape(-1, part.shape[self.axis], math.prod(part.shape[part.ndim + self.axis + 1 :]))
                shaped.flags.writeable = False  # one array type, so one compiled loop
                _count_by_channel(shaped, self.halves[ordinal % 2])


class Rows:
    """Input patches that a layer multiplies by its matrix, drawn evenly from all samples."""

    def __init__(self, layer: WeightedLayer, count: int, samples: int) -> None:
        self._kernel, self._axis, self._samples = layer.kernel, layer.channel_axis, samples
        self._dilations = layer.node.attrs.get("dilations", [1] * len(layer.kernel))
        self._values = np.zeros((count, layer.channels, math.prod(layer.kernel)), FP32)
        self._owners = np.full(count, -1)

    def add(self, array: np.ndarray, ordinals: np.ndarray) -> None:
        spatial = array.shape[array.ndim + self._axis + 1 :]
        planes = array.reshape(-1, array.shape[self._axis], math.prod(spatial))
        start, end = (ordinal * len(self._owners) // self._samples for ordinal in (ordinals[0], ordinals[-1] + 1))
        places = len(planes) * planes.shape[2]
        chosen = np.random.default_rng(ordinals[0]).choice(places, min(places, end - start), replace=False)
        items, centres = np.divmod(chosen, planes.shape[2])
        taps, inside = np.zeros((len(chosen), 1), np.int64), np.ones((len(chosen), 1), bool)
        if spatial:
            offsets = np.indices(self._kernel).reshape(len(spatial), 1, -1) - np.array(self._kernel)[:, None, None] // 2
            points = (
                np.array(np.unravel_index(centres, spatial))[..., None]
                + offsets * np.array(self._dilations)[:, None, None]
            )
            inside = ((points >= 0) & (points < np.array(spatial)[:, None, None])).all(0)
            taps = np.ravel_multi_index(tuple(points), spatial, mode="clip")
        self._values[start : start + len(chosen)] = (planes[items[:, None], :, taps] * inside[..., None]).swapaxes(1, 2)
        self._owners[start : start + len(chosen)] = ordinals[items * len(ordinals) // len(planes)]

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows to fit on, and rows of other samples to test on. Each is [rows, channels, taps]."""
        held = self._owners % 5 == 2
        return self._values[(self._owners >= 0) & ~held], self._values[held]


class Recorder:
    """Any number of threads may add batches, in any order, with the same result."""

    def __init__(
        self, layers: Iterable[WeightedLayer], shortcuts: Mapping[str, WeightedLayer], positions: np.ndarray
    ) -> None:
        """`shortcuts` are tensors of which only magnitudes are needed, each with the layer that makes it."""
        self._positions = positions
        distinct = {_patch_key(layer): layer for layer in layers if layer.is_plain}
        channels = {(layer.input.name, layer.channel_axis): layer.channels for layer in distinct.values()}
        channels |= {(name, maker.channel_axis): maker.outputs for name, maker in shortcuts.items()}
        self._magnitudes = {(name, axis): Magnitudes(count, axis) for (name, axis), count in channels.items()}
        wanted = {
            key: max(_ROWS_PER_INPUT * min(each.depth, LARGEST_BLOCK), _FEWEST_ROWS) for key, each in distinct.items()
        }
        share = min(
            1, _MOST_VALUES / max(1, sum(wanted[key] * each.depth * each.groups for key, each in distinct.items()))
        )
        self._rows = {key: Rows(layer, int(wanted[key] * share), len(positions)) for key, layer in distinct.items()}
        self._by_tensor: dict[object, list[Magnitudes | Rows]] = {}
        for table in (self._magnitudes, self._rows):
            for key, listener in table.items():
                self._by_tensor.setdefault(key[0], []).append(listener)

    def add(self, name: str, array: np.ndarray, positions: np.ndarray) -> None:
        ordinals = np.searchsorted(self._positions, positions)
        for listener in self._by_tensor.get(name, ()) if array.size else ():
            listener.add(array, ordinals)

    def magnitudes(self, name: str, axis: int) -> np.ndarray:
        """[2, channels, bins]"""
        return self._magnitudes[name, axis].halves

    def rows_seen(self, layer: WeightedLayer) -> int:
        return int(self.magnitudes(layer.input.name, layer.channel_axis)[:, 0].sum())

    def rows(self, layer: WeightedLayer) -> tuple[np.ndarray, np.ndarray]:
        return self._rows[_patch_key(layer)].split()


def _patch_key(layer: WeightedLayer) -> tuple[object, ...]:
    return layer.input.name, layer.kernel, tuple(layer.node.attrs.get("dilations", ()))
