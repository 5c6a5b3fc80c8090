"""Data that is already arrays: a dict, a list, a generator, or a PyTorch Dataset or DataLoader."""

from __future__ import annotations

import bisect
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from trtamp.data.batch_layout import Table, lay_out
from trtamp.data.catalog import LABEL_NAMES, Catalog, Contents, stratified
from trtamp.data.spool import Spool
from trtamp.errors import InputError, listed, one_line
from trtamp.graph.model import Variable
from trtamp.lazy_arrays import Array, whole

MAX_UNSIZED_FEEDS = 100_000
MAX_UNSIZED_BYTES = 2**34

Arrays = Mapping[str, Array] | Array


class Collected:
    """Gathers the parts of some data, each with the labels that come with it."""

    def __init__(self, inputs: Sequence[Variable]) -> None:
        self._inputs = inputs
        self._labels: list[Array | None] = []
        self.tables: list[Table] = []
        self.count = 0

    def add(self, arrays: Arrays, origin: str, one_feed: bool, spool: Spool | None = None) -> None:
        """With a `spool` the arrays are copied to it, and their memory may be reused."""
        table = lay_out(self._inputs, arrays, origin, one_feed)
        given = arrays if isinstance(arrays, Mapping) else {}
        names = {each.name for each in self._inputs}
        labels = next((given[name] for name in LABEL_NAMES if name in given and name not in names), None)
        if labels is not None and (labels.dtype.kind not in "iu" or np.prod(labels.shape) != table.count):
            labels = None
        if spool is not None:
            stored = spool.append({each.variable.name: whole(each.array) for each in table.columns})
            table = replace(
                table, columns=tuple(replace(each, array=stored[each.variable.name]) for each in table.columns)
            )
            labels = None if labels is None else whole(labels).copy()
        self.tables.append(table)
        self._labels.append(labels)
        self.count += table.count

    def contents(self, names: Sequence[str] = (), complete: bool = True) -> Contents:
        """`names` has one for each part."""
        labels = [whole(each).ravel() for each in self._labels if each is not None]
        classes = {"column": np.concatenate(labels)} if labels and len(labels) == len(self.tables) else {}
        catalog = Catalog(self.count if complete else None, classes=classes)
        starts = [0, *itertools.accumulate(table.count for table in self.tables)]

        def name(position: int) -> str:
            part = bisect.bisect_right(starts, position) - 1
            alone = starts[part + 1] - starts[part] == 1
            return names[part] if alone else f"{names[part]}, sample {position - starts[part]}"

        if names:
            catalog = replace(catalog, name=name, files=names if starts == list(range(len(starts))) else ())
        return Contents(self.tables, catalog)


def read_arrays(arrays: Arrays, inputs: Sequence[Variable], origin: str) -> Contents:
    """All of the data, with the samples along each array's first axis."""
    collected = Collected(inputs)
    collected.add(arrays, origin, one_feed=False)
    return collected.contents()


def read_feeds(feeds: Any, inputs: Sequence[Variable], limit: int | None) -> Contents:
    """Each item is one batch or one sample. Anything but a list is copied to disk, since it may not come again."""
    if isinstance(feeds, list | tuple):
        return _drained(feeds, inputs, None, None)
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(feeds, torch_data.Dataset) and not isinstance(feeds, torch_data.IterableDataset):
        feeds = torch_data.DataLoader(feeds, batch_size=None, collate_fn=lambda item: item)
    if (
        torch_data
        and type(feeds) is torch_data.DataLoader
        and not isinstance(feeds.dataset, torch_data.IterableDataset)
    ):
        return _from_loader(feeds, inputs, limit, torch_data)
    if not isinstance(feeds, Iterable):
        raise InputError(f"Data is a path, a dict of arrays or an iterable of such dicts, not {type(feeds).__name__}.")
    return _drained(feeds, inputs, limit, Spool())


def as_arrays(item: Any, inputs: Sequence[Variable]) -> Arrays:
    """From a dict, one array, or a tuple with the inputs in the model's order and then, if it has them, labels."""
    names = [each.name for each in inputs]
    if isinstance(item, list | tuple):
        item = _named(item, names)
    if not (isinstance(item, Mapping) or hasattr(item, "__array__")):
        raise InputError(
            f"Each item of the data must be a dict from input name to array, not {type(item).__name__}. "
            "Text needs --tokenizer, and images --preprocess."
        )
    try:
        if not isinstance(item, Mapping):
            return _as_array(item)
        # With a name missing, the others are kept so that the message can show them.
        arrays = {name: _as_array(item[name]) for name in (names if set(names) <= set(item) else item)}
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The data cannot be read as arrays: {one_line(error)}. Give NumPy arrays.") from error
    extra = {name: item[name] for name in LABEL_NAMES if name in item and _is_numeric(item[name])}
    return {name: _as_array(value) for name, value in extra.items()} | arrays


def _named(item: Sequence[Any], names: list[str]) -> Mapping[str, Any]:
    nested = len(item) in (1, 2) and isinstance(item[0], Mapping)
    if not nested and len(item) - len(names) not in (0, 1):
        raise InputError(
            f"An item of the data has {len(item)} parts, and the model has the inputs {listed(names)}. Give those in "
            "that order, with labels after them if you like; or give a dict from input name to array."
        )
    arrays, rest = (item[0], item[1:]) if nested else (dict(zip(names, item, strict=False)), item[len(names) :])
    return {**dict(zip(LABEL_NAMES, rest, strict=False)), **arrays}


def _is_numeric(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else ()
    return hasattr(value, "__array__") or isinstance(value, int) or {type(each) for each in parts} == {int}


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor, which may be on a GPU or in a type that NumPy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def _drained(feeds: Iterable[Any], inputs: Sequence[Variable], limit: int | None, spool: Spool | None) -> Contents:
    collected = Collected(inputs)
    unbounded = limit is None and not isinstance(feeds, Sized)
    for index, feed in enumerate(feeds):
        collected.add(as_arrays(feed, inputs), f"Batch {index} of the data", True, spool)
        if limit is not None and collected.count >= limit:
            return collected.contents(complete=False)
        size = spool.nbytes if spool else 0
        if (unbounded and size > MAX_UNSIZED_BYTES) or (
            index >= MAX_UNSIZED_FEEDS and (unbounded or not collected.count)
        ):
            raise InputError(
                f"The data has not ended after {index:,} batches and {size / 2**30:.1f} GiB. "
                "Say how much of it to use with --samples, or samples=N."
            )
    return collected.contents()


def _from_loader(loader: Any, inputs: Sequence[Variable], limit: int | None, torch_data: Any) -> Contents:
    """With a limit, a loader like the user's fetches just the samples that are drawn."""
    source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    try:
        len(source)
    except TypeError:  # it may be endless
        return _drained(iter(loader), inputs, limit, Spool())
    if limit is None:
        tables, catalog = _drained(loader, inputs, None, Spool())
    else:
        batches = [[key] for key in source] if loader.batch_sampler is None else list(source)
        keys = [key for batch in batches for key in batch]
        places = stratified(len(keys), limit)
        size = None if loader.batch_sampler is None else max(map(len, batches), default=1)
        settings = {name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
        drawn = torch_data.DataLoader(loader.dataset, size, sampler=[keys[each] for each in places], **settings)
        tables, catalog = _drained(drawn, inputs, None, Spool())
        if catalog.total == len(places):
            classes = {name: np.zeros(len(keys), np.int64) for name in catalog.classes}
            for name, labels in classes.items():
                labels[places] = catalog.classes[name]
            catalog = replace(catalog, total=len(keys), places=places, classes=classes)
        elif len(places) < len(keys):
            catalog = replace(catalog, unordered="the dataset's items are batches, and only some were read")
    if isinstance(getattr(source, "sampler", source), torch_data.RandomSampler | torch_data.SubsetRandomSampler):
        catalog = replace(catalog, unordered="the DataLoader shuffles its samples")
    return Contents(tables, catalog)
