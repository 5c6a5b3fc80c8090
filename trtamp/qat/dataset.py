"""The training data, on disk, in small pieces that can be drawn in any order."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trtamp.data.batch_layout import Feed
from trtamp.data.samples import Samples
from trtamp.data.spool import Spool
from trtamp.lazy_arrays import StoredArray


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
    names = frozenset(column.variable.name for column in table.columns if joins and column.rows)
    for feed, positions in replace(samples, joins=False):
        by_shape[tuple(each.shape for each in feed.values())].append((spool.append(feed), positions))
    pieces, random, step = [], np.random.default_rng(seed), size if names else 1
    for members in by_shape.values():
        order = random.permutation(len(members))
        for start in range(0, len(order), step):
            units, places = zip(*(members[index] for index in order[start : start + step]), strict=True)
            pieces.append(Piece(units, names, np.concatenate(places)))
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
