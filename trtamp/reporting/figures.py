"""The report's drawings, as coordinates. The template turns them into SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from trtamp.artifacts.estimate import KernelCost
from trtamp.artifacts.plan import Plan
from trtamp.artifacts.refinement import BINS, OCTAVES, Sketch
from trtamp.artifacts.verification import EXACT_DB

WIDTH, HEIGHT = 1000, 180
BAR_HEIGHT = 40
_MOST_STEPS = 6  # between grid lines
_OCTAVES_ABOVE = 1  # of room for a threshold above the peak


@dataclass(frozen=True)
class QuantizedTensor:
    name: str
    reader: str
    threshold: float
    sketch: Sketch
    smoothed: bool

    width = BINS + BINS * _OCTAVES_ABOVE // OCTAVES

    @property
    def outline(self) -> str:
        """Counts are on a logarithmic scale too, so that a lone outlier shows."""
        most = math.log1p(max(self.sketch.counts)) or 1
        steps = (f"V{BAR_HEIGHT * (1 - math.log1p(count) / most):.1f}h1" for count in self.sketch.counts)
        return f"M0 {BAR_HEIGHT}{''.join(steps)}V{BAR_HEIGHT}z"

    @property
    def mark(self) -> float:
        return round(min(max(BINS * (1 + math.log2(self.threshold / self.sketch.peak) / OCTAVES), 0), self.width), 2)


@dataclass(frozen=True)
class Figures:
    macs: Mapping[str, float] = field(default_factory=dict)
    """MACs by node."""
    errors: Mapping[str, float] = field(default_factory=dict)
    """The SQNR of some nodes' outputs."""
    tensors: Sequence[QuantizedTensor] = ()
    kernels: Sequence[KernelCost] = ()


class Band(NamedTuple):
    x: float
    width: float
    type: str
    first: str
    nodes: int


class Point(NamedTuple):
    x: float
    y: float
    node: str
    type: str
    db: float


def bands(plan: Plan, weights: Mapping[str, float]) -> list[Band]:
    """Runs of nodes of one type, each as wide as its share of `weights`."""
    nodes = [(name, each.type) for name, each in plan.nodes.items() if weights.get(name)]
    total, found, x = sum(weights[name] for name, _ in nodes), [], 0.0
    for kind, run in groupby(nodes, key=lambda each: each[1]):
        names = [name for name, _ in run]
        width = WIDTH * sum(weights[name] for name in names) / total
        found.append(Band(round(x, 2), round(width, 2), kind, names[0], len(names)))
        x += width
    return found


def curve(plan: Plan, errors: Mapping[str, float]) -> tuple[list[Point], list[tuple[float, str]]]:
    """Points in line with the nodes' bands, and the height and label of each grid line.

    Exact values get a line of their own at the top, and those that are not finite one at the bottom.
    """
    levels = [db for db in errors.values() if abs(db) < EXACT_DB] or [0.0]
    step = 10 * max(1, math.ceil((max(levels) - min(levels)) / (10 * _MOST_STEPS)))
    low, high = step * math.floor(min(levels) / step), step * (math.floor(max(levels) / step) + 1)
    labels = {level: f"{level} dB" for level in range(low, high + 1, step)}
    if any(db >= EXACT_DB for db in errors.values()):
        labels[high := high + step] = "exact"
    if any(db <= -EXACT_DB for db in errors.values()):
        labels[low := low - step] = "inf/NaN"

    def height(db: float) -> float:
        level = high if db >= EXACT_DB else low if db <= -EXACT_DB else db
        return round(HEIGHT * (high - level) / (high - low), 1)

    points = [
        Point(round(WIDTH * (index + 0.5) / len(plan.nodes), 1), height(errors[name]), name, each.type, errors[name])
        for index, (name, each) in enumerate(plan.nodes.items())
        if name in errors
    ]
    return points, [(round(HEIGHT * (high - level) / (high - low), 1), label) for level, label in labels.items()]
