"""Picks samples by their positions in the data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from trtamp.data.samples import Samples


def samples_at(samples: Samples, positions: Iterable[int]) -> Samples:
    units = np.flatnonzero(samples.chosen).repeat(samples.sizes[samples.chosen])
    chosen = np.zeros_like(samples.chosen)
    chosen[units[np.isin(samples.positions, list(positions))]] = True
    return replace(samples, chosen=chosen)
