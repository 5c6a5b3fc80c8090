"""The user's data as a set of samples that is checked once and can then be streamed any number of times."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trtamp.data.arrays import open_arrays
from trtamp.data.decoding import Decoding
from trtamp.data.layout import Feed, Table, lay_out
from trtamp.data.spool import Spool
from trtamp.errors import InputError, one_line
from trtamp.files import PathLike
from trtamp.graph.model import Variable
from trtamp.graph.weights import raw_bytes
from trtamp.numerics import is_float
from trtamp.plan import Shape
from trtamp.ranges import SeenShapes, merge_shapes

Data = PathLike | np.ndarray | Mapping[str, Any] | Iterable[Any]

MAX_UNSIZED_FEEDS = 100_000
MAX_UNSIZED_BYTES = 2**34


class Batch(NamedTuple):
    feed: Feed
    positions: np.ndarray
    """Where in the data each of its samples stands."""


@dataclass(frozen=True)
class Samples:
    tables: Callable[[], Iterable[Table]]
    chosen: np.ndarray
    """For each unit of the data, whether it belongs to this set."""
    sizes: np.ndarray
    """Samples in each unit."""
    hashes: np.ndarray
    shapes: SeenShapes
    """Of single units."""
    feed_shapes: set[tuple[Shape, ...]] = field(default_factory=set)
    generated: bool = False
    joins: bool = True
    """False for a model that declares a free batch axis but runs only one sample at a time."""

    @property
    def count(self) -> int:
        return int(self.sizes[self.chosen].sum())

    @property
    def positions(self) -> np.ndarray:
        return np.flatnonzero(self.chosen.repeat(self.sizes))

    @property
    def digest(self) -> str:
        """A fingerprint of the samples that does not depend on their order, batching or file."""
        return xxhash.xxh3_128_hexdigest(np.sort(self.hashes[self.chosen]).tobytes())

    def __iter__(self) -> Iterator[Batch]:
        offset, firsts = 0, np.cumsum(self.sizes) - self.sizes
        for table in self.tables():
            chosen, per_call = self.chosen[offset : offset + table.units], table.units_per_call if self.joins else 1
            for start, block in table.blocks(4 * per_call) if chosen.any() else ():
                picked = np.flatnonzero(chosen[start : start + 4 * per_call])
                for part in (picked[index : index + per_call] for index in range(0, len(picked), per_call)):
                    positions = firsts[offset + start + part, None] + np.arange(table.samples_per_unit)
                    yield Batch(table.feed(block, part), positions.ravel())
            offset += table.units

    @property
    def calls(self) -> int:
        """About how many batches a pass has."""
        per_call = next(iter(self.tables())).units_per_call if self.joins else 1
        return max(1, int(self.chosen.sum()) // per_call)

    def one(self) -> Feed:
        return next(iter(replace(self, joins=False))).feed

    def spread(self, count: int) -> Samples:
        """At most about `count` samples, drawn evenly: files are often sorted by class."""
        units = np.flatnonzero(self.chosen)
        wanted = min(len(units), max(1, -(-count * len(units) // self.count)))
        return self._only(units[np.arange(wanted) * len(units) // wanted])

    def split(self) -> tuple[Samples, Samples]:
        """Three quarters to calibrate on and one to verify on. A single unit has to serve for both."""
        units = np.flatnonzero(self.chosen)
        held = units[3::4] if len(units) > 3 else units[-1:]
        return self._only(np.setdiff1d(units, held) if len(units) > 1 else units), self._only(held)

    def overlaps(self, other: Samples) -> bool:
        return bool(np.isin(self.hashes[self.chosen], other.hashes[other.chosen]).all())

    def _only(self, units: np.ndarray) -> Samples:
        chosen = np.zeros_like(self.chosen)
        chosen[units] = True
        return replace(self, chosen=chosen)


def read_samples(
    data: Data, inputs: Sequence[Variable], limit: int | None = None, decoding: Decoding | None = None
) -> Samples:
    """Check all of `data` against the model's inputs. An iterable is walked once, and no further than `limit`."""
    if limit is not None and limit < 1:
        raise InputError(f"--samples is {limit}. Give a number above zero.")
    if isinstance(data, str | os.PathLike):
        whole = [lay_out(inputs, open_arrays(Path(data)), f"The data '{data}'", one_feed=False)]
    elif isinstance(data, Mapping) or hasattr(data, "__array__"):
        whole = [lay_out(inputs, _as_arrays(data, inputs), "The data", one_feed=False)]
    elif isinstance(data, Iterable):
        samples = _scanned(_drained(data, inputs, limit))
        return (
            samples
            if limit is None
            else samples._only(np.flatnonzero(np.cumsum(samples.sizes) - samples.sizes < limit))
        )
    else:
        raise InputError(f"Data is a path, a dict of arrays or an iterable of such dicts, not {type(data).__name__}.")
    samples = _scanned(lambda: whole)
    return samples if limit is None else samples.spread(limit)


def _as_arrays(feed: Any, inputs: Sequence[Variable]) -> Any:
    names = {each.name for each in inputs}
    try:
        if isinstance(feed, Mapping):
            # With a name missing, the others are kept so that the message can show them.
            return {name: np.asarray(value) for name, value in feed.items() if name in names or not names <= set(feed)}
        if hasattr(feed, "__array__"):
            return np.asarray(feed)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The data cannot be read as arrays: {one_line(error)}. Give NumPy arrays.") from error
    raise InputError(f"Each item of the data must be a dict from input name to array, not {type(feed).__name__}.")


def _drained(feeds: Iterable[Any], inputs: Sequence[Variable], limit: int | None) -> Callable[[], Iterable[Table]]:
    """Anything but a list is copied to disk: it may not come again, or may come in another order."""
    store: Any = [] if isinstance(feeds, list | tuple) else Spool()
    count = 0
    for index, feed in enumerate(feeds):
        table = lay_out(inputs, _as_arrays(feed, inputs), f"Batch {index} of the data", one_feed=True)
        store.append({column.variable.name: column.array for column in table.columns})
        count += table.units * table.samples_per_unit
        if limit is not None and count >= limit:
            break
        unbounded = limit is None and not hasattr(feeds, "__len__")
        if unbounded and (index >= MAX_UNSIZED_FEEDS or store.nbytes > MAX_UNSIZED_BYTES):
            raise InputError(
                f"The data has not ended after {index:,} batches and {store.nbytes / 2**30:.1f} GiB. "
                "Pass samples=N to say how much of it to use."
            )
    return lambda: (lay_out(inputs, arrays, "The data", one_feed=True) for arrays in store)


def _scanned(tables: Callable[[], Iterable[Table]]) -> Samples:
    sizes: list[int] = []
    hashes: list[int] = []
    feed_shapes, names = set(), []
    for table in tables():
        if not table.units:
            continue
        names = [column.variable.name for column in table.columns]
        feed_shapes.add(tuple(column.shape for column in table.columns))
        for start, block in table.blocks(table.units_per_call):
            for name, units in block.items():
                _require_finite(name, units, sizes, table.samples_per_unit)
            for unit in range(min(table.units_per_call, table.units - start)):
                digest = xxhash.xxh3_64()
                for units in block.values():
                    digest.update(raw_bytes(units[unit]).data)
                hashes.append(digest.intdigest())
                sizes.append(table.samples_per_unit)
    if not sizes:
        raise InputError("The data holds no samples. Give some real inputs; a few hundred are usual.")
    shapes = merge_shapes(
        {name: (shape, shape) for name, shape in zip(names, each, strict=True)} for each in feed_shapes
    )
    return Samples(tables, np.ones(len(sizes), bool), np.array(sizes), np.array(hashes, np.uint64), shapes, feed_shapes)


def _require_finite(name: str, units: np.ndarray, earlier: list[int], per_unit: int) -> None:
    if not is_float(units.dtype) or (finite := np.isfinite(units)).all():
        return
    if np.all((units == 0) | (units == -np.inf)):  # an additive attention mask
        return
    where = tuple(np.argwhere(~finite)[0])
    raise InputError(
        f"The data for {name!r} holds {'NaN' if np.isnan(units[where]) else 'an infinity'} in sample "
        f"{sum(earlier) + where[0] * per_unit}. Remove that sample or correct its preprocessing."
    )
