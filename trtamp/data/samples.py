"""The user's data as a set of samples that is checked once and can then be streamed any number of times."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from trtamp.artifacts.shapes import SeenShapes, Shape, merge_shapes
from trtamp.data.batch_layout import Feed, Table, chained, declared_text
from trtamp.data.catalog import Catalog, Contents, stratified
from trtamp.data.readers.detect import Decoding, open_data
from trtamp.errors import InputError
from trtamp.files import PathLike
from trtamp.graph.external_data import raw_bytes
from trtamp.graph.model import Variable
from trtamp.numerics import is_float
from trtamp.options import DataOptions

Data = PathLike | np.ndarray | Mapping[str, Any] | Iterable[Any]

MAX_SAMPLES = 50_000_000


class Batch(NamedTuple):
    feed: Feed
    positions: np.ndarray
    """For each sample in the feed, where it stands in the whole data. It indexes labels and `Samples.name`.

    A short last batch for a fixed-batch model ends in repeats, and each has the position of the sample it repeats.
    """

    @property
    def real(self) -> int:
        """How many samples come before the repeats."""
        return len(set(self.positions.tolist()))

    def without_repeats(self, array: np.ndarray) -> np.ndarray:
        """An input or output of this batch, or its positions, less the rows that only fill it."""
        return array[: self.real] if array.shape[:1] == self.positions.shape else array


class Prompt(NamedTuple):
    """The call that made another call's cache."""

    feed: Feed
    presents: Mapping[str, str]
    """By input of the later call: the output of this one that it takes."""


@dataclass(frozen=True)
class Samples:
    """Iterating gives batches, always the same ones and in the data's order."""

    tables: tuple[Table, ...]
    catalog: Catalog
    chosen: np.ndarray
    """For each unit of the tables, whether it belongs to this set."""
    sizes: np.ndarray
    """Samples in each unit, without repeats."""
    hashes: np.ndarray
    shapes: SeenShapes
    """Of single units."""
    feed_shapes: set[tuple[Shape, ...]] = field(default_factory=set)
    generated: bool = False
    joins: bool = True
    """False for a model that declares a free batch axis but runs only one sample at a time."""
    prompts: Mapping[int, Prompt] = field(default_factory=dict)
    """For the calls of a decoder that read a cache, by position."""

    @property
    def count(self) -> int:
        return int(self.sizes[self.chosen].sum())

    @property
    def distinct(self) -> int:
        """How many samples there are, with copies counted once."""
        return int(self.sizes[self.chosen][np.unique(self.hashes[self.chosen], return_index=True)[1]].sum())

    @property
    def positions(self) -> np.ndarray:
        return self._placed(np.flatnonzero(self.chosen.repeat(self.sizes)))

    def name(self, position: int) -> str:
        """What the user calls a sample: "cats/1.jpg", "reviews.csv, line 7" or "sample 12"."""
        return self.catalog.name(int(position))

    @property
    def digest(self) -> str:
        """A fingerprint of the samples that does not depend on their order, batching or file."""
        return xxhash.xxh3_128_hexdigest(np.sort(self.hashes[self.chosen]).tobytes())

    def __iter__(self) -> Iterator[Batch]:
        return (Batch(table.feed(block), positions.ravel()) for table, block, positions in self._blocks())

    @property
    def calls(self) -> int:
        """About how many batches a pass has."""
        per_call = self.tables[0].units_per_call if self.joins else 1
        return max(1, int(self.chosen.sum()) // per_call, min(len(self.tables), int(self.chosen.sum())))

    def on_own_cache(self, batch: Batch, run: Callable[[Feed], Mapping[str, np.ndarray]]) -> Batch:
        """The batch with the cache that `run` makes of its prompt, in place of FP32's."""
        if (prompt := self.prompts.get(int(batch.positions[0]))) is None:
            return batch
        outputs = run(prompt.feed)
        own = {past: outputs[present] for past, present in prompt.presents.items() if present in outputs}
        return batch._replace(feed=batch.feed | own)

    def one(self) -> Feed:
        return next(iter(replace(self, joins=False))).feed

    def spread(self, count: int) -> Samples:
        """At most about `count` samples, drawn evenly: files are often sorted by class."""
        units = np.flatnonzero(self.chosen)
        return self._only(units[stratified(len(units), max(1, -(-count * len(units) // self.count)))])

    def at(self, positions: Iterable[int]) -> Samples:
        """Those at these positions in the data, with any that share a fixed batch with them."""
        units = np.flatnonzero(self.chosen).repeat(self.sizes[self.chosen])
        return self._only(units[np.isin(self.positions, list(positions))])

    def drawn(self, count: int) -> Samples:
        """About `count` distinct samples, by their fingerprints: at random, and the same in any order of the data."""
        units = np.flatnonzero(self.chosen)
        distinct = units[np.unique(self.hashes[units], return_index=True)[1]]
        return self._only(distinct[: max(1, -(-count * len(units) // self.count))])

    def split(self) -> tuple[Samples, Samples]:
        """Three quarters to calibrate on and one to validate on, by their fingerprints.

        Copies of a sample stay together. If there is only one, it has to serve for both.
        """
        units = np.flatnonzero(self.chosen)
        distinct = np.unique(self.hashes[units])
        held = np.isin(self.hashes[units], distinct[3::4] if len(distinct) > 3 else distinct[-1:])
        return self._only(units[~held] if len(distinct) > 1 else units), self._only(units[held])

    def with_tables(self, tables: Sequence[Table]) -> Samples:
        """The same samples in another form."""
        return replace(_unread(Contents(tables, self.catalog), join=False), chosen=self.chosen)._scanned()

    def overlaps(self, other: Samples) -> bool:
        return bool(np.isin(self.hashes[self.chosen], other.hashes[other.chosen]).all())

    def _only(self, units: np.ndarray) -> Samples:
        chosen = np.zeros_like(self.chosen)
        chosen[units] = True
        return replace(self, chosen=chosen)

    def _placed(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.catalog.places is None else self.catalog.places[indices]

    def _blocks(self) -> Iterator[tuple[Table, Feed, np.ndarray]]:
        """One call's units at a time, with a row of positions for each."""
        offset, firsts = 0, np.cumsum(self.sizes) - self.sizes
        for table in self.tables:
            wanted = np.flatnonzero(self.chosen[offset : offset + table.units])
            for part, block in table.blocks(wanted, table.units_per_call if self.joins else 1):
                rows = np.arange(table.samples_per_unit) % self.sizes[offset + part, None]
                yield table, block, self._placed(firsts[offset + part, None] + rows)
            offset += table.units

    def _scanned(self) -> Samples:
        """Read every sample once, to check and fingerprint it."""
        found: list[int] = []
        for table, block, positions in self._blocks():
            for name, units in block.items():
                self._require_finite(name, units, positions)
            found += _fingerprints(block, len(positions), table.mask)
        hashes = np.zeros(len(self.chosen), np.uint64)
        hashes[self.chosen] = np.array(found, np.uint64)
        return replace(self, hashes=hashes)

    def _require_finite(self, name: str, units: np.ndarray, positions: np.ndarray) -> None:
        if not is_float(units.dtype) or (finite := np.isfinite(units)).all():
            return
        if np.all((units == 0) | (units == -np.inf)):  # an additive attention mask
            return
        where = np.unravel_index(finite.argmin(), units.shape)
        row = where[1] if units.shape[1:2] == positions.shape[1:] else 0
        raise InputError(
            f"The data for {name!r} holds {'NaN' if np.isnan(units[where]) else 'an infinity'} in "
            f"{self.name(positions[where[0], row])}. Remove that sample or correct its preprocessing."
        )


def read_samples(
    data: Data,
    inputs: Sequence[Variable],
    limit: int | None = None,
    options: DataOptions | None = None,
    must_apply: bool = True,
) -> Samples:
    """Draw `limit` samples from across `data`, or take all, and check them against the model's inputs.

    An iterable with no random access is walked once, and gives its first samples.
    """
    if limit is not None and limit < 1:
        raise InputError(f"--samples is {limit}. Give a number above zero.")
    samples = _unread(open_data(data, inputs, limit, Decoding(options or DataOptions(), must_apply)))
    if limit is not None and samples.catalog.total is None:
        samples = samples._only(np.flatnonzero(np.cumsum(samples.sizes) - samples.sizes < limit))
    elif limit is not None:
        samples = samples.spread(limit)
    return samples._scanned()


def samples_of(contents: Contents) -> Samples:
    return _unread(contents, join=False)._scanned()


def _fingerprints(block: Feed, count: int, mask: str | None) -> list[int]:
    """One for each unit. Padding is left out, since it depends on the unit's neighbours."""
    digests = [xxhash.xxh3_64() for _ in range(count)]
    real = None if mask is None else block[mask] != 0
    for units in block.values():
        data = raw_bytes(units if real is None else units[real]).data
        sizes = np.full(count, units.size // count) if real is None else real.reshape(count, -1).sum(1)
        ends = (sizes.cumsum() * units.itemsize).tolist()
        for digest, start, end in zip(digests, [0, *ends], ends, strict=False):
            digest.update(data[start:end])
    return [digest.intdigest() for digest in digests]


def _unread(contents: Contents, join: bool = True) -> Samples:
    tables = chained(contents.tables) if join else tuple(contents.tables)
    if not tables:
        raise InputError("The data holds no samples. Give some real inputs; a few hundred are usual.")
    if tables[0].columns and all(0 in each.shape for table in tables for each in table.columns):
        first = tables[0].columns[0]
        raise InputError(
            f"The data holds no samples with any values: {first.variable.name!r} has the shape "
            f"{list(first.array.shape)}, and the model takes {declared_text(first.variable)}. "
            + (
                "Export the model with a size above 0 on that axis, or a dynamic one."
                if 0 in (first.variable.shape or ())
                else "Give inputs with a size above 0 on that axis."
            )
        )
    if (count := sum(table.count for table in tables)) > MAX_SAMPLES:
        raise InputError(f"The data has {count:,} samples, past the limit of {MAX_SAMPLES:,}. Give a part of it.")
    sizes = np.concatenate(
        [
            np.minimum(each.count - np.arange(0, each.count, each.samples_per_unit), each.samples_per_unit)
            for each in tables
        ]
    )
    feed_shapes = {tuple(column.shape for column in table.columns) for table in tables}
    names = [column.variable.name for column in tables[0].columns]
    shapes = merge_shapes(
        {name: (shape, shape) for name, shape in zip(names, each, strict=True)} for each in feed_shapes
    )
    return Samples(tables, contents.catalog, np.ones(len(sizes), bool), sizes, np.empty(0), shapes, feed_shapes)
