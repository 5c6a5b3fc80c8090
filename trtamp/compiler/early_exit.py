"""Spares a 16-bit compile of a costly model most of its passes over the data, where FP16 has ample room."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from trtamp.artifacts.calibration import Calibration, Ranges
from trtamp.compiler.setup import Setup
from trtamp.data.catalog import evenly
from trtamp.data.samples import Samples
from trtamp.numerics import FP16_MAX, is_float, peaks

AMPLE_ROOM = 32.0
"""A first look settles it if every peak could grow this many times and still fit."""
AMPLE_MARGIN = 4.0
"""And a first verification does if the error could grow this many times and still pass."""
OBSERVED, VERIFIED = 16, 32
"""The fewest samples in each. Of more data, they take a twelfth and a half."""

_EXTREME = 4
_CHEAP = 3e10  # MACs in the whole pass


def is_worth_screening(samples: Samples, work_per_call: float) -> bool:
    # One rare token can make an outlier, and nothing in its number shows that.
    floats = all(is_float(each.dtype) for each in samples.one().values())
    return floats and samples.count >= 3 * OBSERVED and work_per_call * samples.chosen.sum() >= _CHEAP


def first_look(samples: Samples, count: int) -> Samples:
    """Those with the largest peaks, the one with the smallest, and others from across the data."""
    sizes: dict[str, list[float]] = defaultdict(list)
    positions: list[int] = []
    for batch in samples:
        positions += batch.positions.tolist()
        for name, array in batch.feed.items():
            by_row = array.shape[:1] == batch.positions.shape
            sizes[name] += np.broadcast_to(peaks(array, 0 if by_row else None), batch.positions.shape).tolist()
    orders = (np.array(positions)[np.argsort(each, kind="stable")] for each in sizes.values())
    extremes = {position for order in orders for position in (order[0], *order[1 - _EXTREME :])}
    rest = np.setdiff1d(positions, list(extremes))
    return samples.at([*extremes, *rest[evenly(len(rest), count - _EXTREME)]])


def has_ample_room(ranges: Ranges) -> bool:
    return all(span.peak * AMPLE_ROOM <= FP16_MAX for span in ranges.values())


def may_exit_early(setup: Setup, seen: Calibration | None) -> bool:
    """Whether a first look has settled the ranges, and the user has said nothing about how to verify."""
    split = setup.data_split
    partly = bool(seen and not seen.scales and split.calibration and 0 < seen.samples < split.calibration.count)
    return partly and setup.tolerance.is_default and setup.options.eval_data is None and split.labels is None
