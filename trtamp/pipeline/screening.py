"""Spares a 16-bit compile of a costly model most of its calibration pass, where FP16 has ample room."""

from __future__ import annotations

import numpy as np

from trtamp.data.samples import Samples
from trtamp.numerics import FP16_MAX, is_float, peaks
from trtamp.ranges import Ranges

AMPLE_ROOM = 32.0
"""A first look settles it if every peak could grow this many times and still fit."""

_USUAL, _EXTREME = 12, 4
_CHEAP = 3e10  # multiply-adds in the whole pass


def first_look(samples: Samples, work_per_call: float) -> Samples | None:
    """Samples from across the data, and those with the largest values. None where all should be observed."""
    feed = samples.one()
    # One rare token can make an outlier, and nothing in its number shows that.
    if not all(is_float(each.dtype) for each in feed.values()) or samples.count < 4 * _USUAL:
        return None
    if work_per_call * samples.chosen.sum() < _CHEAP:
        return None
    sizes: dict[str, list[float]] = {name: [] for name in feed}
    positions: list[int] = []
    for batch in samples:
        positions += batch.positions.tolist()
        for name, array in batch.feed.items():
            by_row = array.shape[:1] == batch.positions.shape
            sizes[name] += np.broadcast_to(peaks(array, 0 if by_row else None), batch.positions.shape).tolist()
    orders = (np.array(positions)[np.argsort(each, kind="stable")] for each in sizes.values())
    extremes = [position for order in orders for position in (order[0], *order[1 - _EXTREME :])]
    return samples.at([*extremes, *samples.spread(_USUAL).positions])


def has_ample_room(ranges: Ranges) -> bool:
    return all(span.peak * AMPLE_ROOM <= FP16_MAX for span in ranges.values())
