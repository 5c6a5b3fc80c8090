"""The training data, on disk, in small pieces that can be drawn in any order."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trtamp.data.arrays import StoredArray
from trtamp.data.layout import Feed
from trtamp.data.samples import Samples
from trtamp.data.spool import Spool
from trtamp.edits.layout import is_channels_last
from trtamp.graph.model import Model
from trtamp.numerics import is_float

_FURTHEST_SHIFT = 0.25


@dataclass(frozen=True, eq=False)
class Piece:
    """Samples of one shape, for one call."""

    units: tuple[dict[str, StoredArray], ...]
    joined: frozenset[str]
    """The inputs that have a row for each unit. The others are the same for all."""
    positions: np.ndarray

    def feed(self) -> Feed:
        return {
            name: np.concatenate([unit[name].whole() for unit in self.units]) if name in self.joined else first.whole()
            for name, first in self.units[0].items()
        }


def cut_into_pieces(samples: Samples, size: int, seed: int) -> list[Piece]:
    """Each has up to `size` samples from anywhere in the data; or one batch, for a model that fixes it."""
    table, spool, by_shape = samples.tables[0], Spool(), defaultdict(list)
    joins = samples.joins and all(each.joins for each in samples.tables)
    joined = frozenset(column.variable.name for column in table.columns if joins and column.rows)
    for feed, positions in replace(samples, joins=False):
        by_shape[tuple(each.shape for each in feed.values())].append((spool.append(feed), positions))
    pieces, random, step = [], np.random.default_rng(seed), size if joined else 1
    for members in by_shape.values():
        order = random.permutation(len(members))
        for start in range(0, len(order), step):
            units, places = zip(*(members[index] for index in order[start : start + step]), strict=True)
            pieces.append(Piece(units, joined, np.concatenate(places)))
    return pieces


def batches(pieces: list[Piece], size: int, seed: int) -> Iterator[list[Piece]]:
    """Without end, in a new order each epoch. A batch has at least `size` samples, unless the data has fewer."""
    size, batch = min(size, sum(len(each.positions) for each in pieces)), []
    for epoch in itertools.count():
        for index in np.random.default_rng([seed, epoch]).permutation(len(pieces)):
            batch.append(pieces[index])
            if sum(len(each.positions) for each in batch) >= size:
                yield batch
                batch = []


def image_axes(model: Model) -> tuple[int, int] | None:
    """Height and width, if the model's one input is an image."""
    if len(model.inputs) != 1 or len((image := model.inputs[0]).shape or ()) != 4:
        return None
    last = is_channels_last(image, forward=True) if is_float(image.dtype) or image.dtype == np.uint8 else None
    return None if last is None else (1, 2) if last else (2, 3)


def augmented(feed: Feed, axes: tuple[int, int], random: np.random.Generator) -> Feed:
    """Mirrored or not, and shifted. The teacher sees the same, so no meaning has to survive."""
    ((name, images),) = feed.items()
    shifts = [round(random.uniform(-_FURTHEST_SHIFT, _FURTHEST_SHIFT) * images.shape[axis]) for axis in axes]
    return {
        name: np.ascontiguousarray(np.roll(np.flip(images, axes[1]) if random.random() < 0.5 else images, shifts, axes))
    }
