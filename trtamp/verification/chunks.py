"""Both models' outputs for some samples, side by side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtamp.data.batch_layout import Feed
from trtamp.data.samples import Batch

Outputs = Mapping[str, np.ndarray]


_CHUNK_VALUES = 2**18


class Chunk(NamedTuple):
    """Some samples, with both models' outputs for them."""

    reference: Outputs
    candidate: Outputs
    feed: Feed
    """Only the inputs that may be tokens or their mask."""
    positions: np.ndarray
    labels: np.ndarray | None

    def pair(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Both with a row for each sample. An output with no batch axis is one row."""
        return by_sample(self.reference[name], self.positions), by_sample(self.candidate[name], self.positions)

    def real_steps(self, shape: tuple[int, ...]) -> np.ndarray:
        """For [samples, steps]: false at padding, if an input's mask shows it."""
        masks = (each for name, each in self.feed.items() if _is_mask(name) and each.shape == shape)
        mask = next(masks, None)
        return (
            mask == 1 if mask is not None and np.isin(mask, (0, 1)).all() and mask[:, 0].any() else np.ones(shape, bool)
        )


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def by_sample(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return array if array.shape[:1] == positions.shape else array[None]


def chunked(results: Iterable[tuple[Batch, Outputs, Outputs]], labels: np.ndarray | None) -> Iterator[Chunk]:
    """Joins small batches of one shape, since a metric's calls cost more than its arithmetic on them."""
    waiting: list[Chunk] = []
    layout, values = None, 0
    for batch, *sides in results:
        steps = {
            name: each
            for name, each in batch.feed.items()
            if each.ndim == 2 and (each.dtype.kind != "f" or _is_mask(name))
        }
        reference, candidate, feed = (
            {name: batch.without_repeats(each) for name, each in side.items()} for side in (*sides, steps)
        )
        positions = batch.without_repeats(batch.positions)
        arrays = [*reference.values(), *candidate.values(), *feed.values()]
        by_row = all(each.shape[:1] == positions.shape for each in arrays)
        shapes = [each.shape[1:] for each in arrays] if by_row else None
        if waiting and (shapes is None or shapes != layout or values > _CHUNK_VALUES):
            yield _as_one(waiting, labels)
            waiting, values = [], 0
        waiting.append(Chunk(reference, candidate, feed, positions, None))
        layout, values = shapes, values + sum(each.size for each in arrays)
    if waiting:
        yield _as_one(waiting, labels)


def _as_one(chunks: Sequence[Chunk], labels: np.ndarray | None) -> Chunk:
    def side(index: int) -> Feed:
        tables: list[Any] = [each[index] for each in chunks]
        return (
            {name: np.concatenate([each[name] for each in tables]) for name in tables[0]} if tables[1:] else tables[0]
        )

    positions = np.concatenate([each.positions for each in chunks])
    return Chunk(side(0), side(1), side(2), positions, None if labels is None else labels.take(positions, mode="clip"))
