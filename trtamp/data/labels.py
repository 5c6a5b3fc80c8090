"""Class labels, one for each sample of the data: as the user gives them, or as they come with the data."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtamp.data.batch_layout import Feed
from trtamp.data.catalog import LABEL_NAMES, Catalog
from trtamp.data.label_files import class_number, read_label_file
from trtamp.data.readers.listing import suffix_of
from trtamp.data.samples import Samples
from trtamp.errors import InputError, listed, one_line
from trtamp.lazy_arrays import StoredArray, open_arrays

Run = Callable[[Feed], Sequence[Any]]
"""Gives the FP32 model's outputs."""

_CHECKED_SAMPLES = 48
_LEAST_KAPPA = 0.5


class _Reading(NamedTuple):
    labels: np.ndarray
    ranked: bool = False
    """The numbers are places among sorted names, so one missing class would shift all after it."""

    def suits(self, classes: int) -> bool:
        return bool(self.labels.max() + 1 == classes if self.ranked else not classes or self.labels.max() < classes)


def read_labels(source: Any, samples: Samples, may_be_longer: bool, run: Run | None = None) -> np.ndarray | None:
    """An array that batches' positions index.

    `source` is a file, an array, or one of the words "folders", "filenames" and "column". With None, the labels are
    those that come with the data, if they can be trusted: with `run`, if the FP32 model's answers bear them out, and
    without it, only if a label column has class numbers.
    """
    catalog = samples.catalog
    if source is None:
        return _implied(samples, run)
    by_order, widths = True, _widths(samples, run)
    if isinstance(source, str) and source in ("folders", "filenames", "column") and not os.path.isfile(source):
        labels, by_order = _named(source, catalog, widths), False
    elif isinstance(source, str | os.PathLike) and suffix_of(os.fspath(source)) not in (".npy", ".npz"):
        labels, by_order = read_label_file(Path(source), catalog, widths)
    else:
        labels = _from_array(source)
    if by_order and catalog.unordered:
        raise InputError(
            f"A plain list of labels cannot be matched with the samples: {catalog.unordered}. Give each label with its "
            "sample: in the data, or in rows of a file's name and its class."
        )
    total = int(samples.sizes.sum()) if catalog.total is None else catalog.total
    if len(labels) != total and not (catalog.total is None and may_be_longer and len(labels) > samples.positions[-1]):
        raise InputError(
            f"There are {len(labels)} labels for {total} samples. Labels belong to --eval-data if that is given, "
            "and otherwise to --data."
        )
    if widths and all(widths) and labels.max() >= max(widths):
        raise InputError(
            f"The labels go up to {labels.max()}, and the model has {max(widths)} classes. Number them from 0, in the "
            "order of its scores."
        )
    return labels


def _from_array(source: Any) -> np.ndarray:
    if isinstance(source, str | os.PathLike):
        stored = open_arrays(Path(source))
        if not isinstance(stored, StoredArray):
            names = [name for name in LABEL_NAMES if name in stored][:1] or list(stored)
            if len(names) != 1:
                raise InputError(f"'{source}' has the arrays {listed(stored)}. Name the one with the classes labels.")
            stored = stored[names[0]]
        source = stored.whole()
    try:
        labels = np.atleast_1d(np.asarray(source).squeeze())
    except (ValueError, TypeError) as error:
        raise InputError(f"The labels are not an array: {one_line(error)}. Give one class for each sample.") from error
    if labels.dtype.kind not in "iufb" or labels.ndim > 1:
        raise InputError(f"The labels are {labels.dtype} {list(labels.shape)}. Give one integer class for each sample.")
    if (wrong := ~((labels >= 0) & (np.float64(labels) < 2**31) & (labels == np.floor(labels)))).any():
        raise InputError(f"Label {wrong.argmax()} is {labels[wrong.argmax()]}. Give integer classes from 0 up.")
    return labels.astype(np.int64)


def _named(where: str, catalog: Catalog, widths: list[int]) -> np.ndarray:
    reading = next(_readings(catalog.classes[where], where), None) if where in catalog.classes else None
    if reading is None:
        raise InputError(f"--labels {where}: the data has no classes there. Give a file of labels.")
    if widths and not any(map(reading.suits, widths)):
        raise InputError(
            f"--labels {where} gives {reading.labels.max() + 1} classes, and the model has {max(widths)}. Give a file "
            "that lists the model's classes, one on each line."
        )
    return reading.labels


def _readings(names: Sequence[str] | np.ndarray, where: str) -> Iterator[_Reading]:
    """Names as class numbers: the numbers that they spell, then their places in sorted order, as torchvision has it."""
    if isinstance(names, np.ndarray):
        yield from [_Reading(names)] if names.size and names.min() >= 0 else []
        return
    own = {name: name for name in names}
    if "" in own:
        return
    if where == "folders":  # the classes are the first level at which the paths differ
        levels = zip(*(name.split("/") for name in own), strict=False)
        depth = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
        own = {name: name.split("/")[min(depth, name.count("/"))] for name in own}
    spelt = {name: class_number(name) for name in own.values()}
    ranks = {name: index for index, name in enumerate(sorted(spelt))}
    if None not in spelt.values():
        yield _Reading(np.array([spelt[own[name]] for name in names]))
    if where != "filenames" and len(ranks) > 1 and ranks != spelt:
        yield _Reading(np.array([ranks[own[name]] for name in names]), ranked=True)


def _implied(samples: Samples, run: Run | None) -> np.ndarray | None:
    """Folder names, file names and columns need not be this model's classes, or be numbered as it numbers them."""
    found = {where: list(_readings(names, where)) for where, names in samples.catalog.classes.items()}
    if run is None:
        return next((each.labels for each in found.get("column", ()) if not each.ranked), None)
    widths = _widths(samples, run) if any(found.values()) else []
    readings = [each for group in found.values() for each in group if any(map(each.suits, widths))]
    if not readings:
        return None
    # With many classes, a few right answers are already far beyond chance.
    checked = samples.spread(_CHECKED_SAMPLES // (3 if min(len(set(each.labels)) for each in readings) > 20 else 1))
    scored = [
        (_kappa(answers, each.labels[checked.positions]), each.labels)
        for width, answers in _answers(checked, run)
        for each in readings
        if each.suits(width)
    ]
    return max((each for each in scored if each[0] >= _LEAST_KAPPA), key=lambda each: each[0], default=(0, None))[1]


def _widths(samples: Samples, run: Run | None) -> list[int]:
    return [width for width, _ in _answers(samples.spread(1), run)] if run else []


def _answers(samples: Samples, run: Run) -> list[tuple[int, np.ndarray]]:
    """For each output with one answer a sample: its number of classes (0 for an integer), and the answers."""
    parts: dict[tuple[int, int], list[np.ndarray]] = {}
    for batch in samples:
        rows = len(batch.positions)
        for index, output in enumerate(map(np.asarray, run(batch.feed))):
            if output.dtype.kind in "iu" and output.size == rows:
                parts.setdefault((index, 0), []).append(output.ravel()[: batch.real])
            elif output.dtype.kind == "f" and output.size > rows and output.size // rows in output.shape:
                scores = output.reshape(rows, -1) if output.size % rows == 0 else output.reshape(1, -1)
                parts.setdefault((index, scores.shape[1]), []).append(scores.argmax(1)[: batch.real])
    joined = [(width, np.concatenate(each)) for (_, width), each in parts.items()]
    return [(width, answers) for width, answers in joined if len(answers) == samples.count]


def _kappa(answers: np.ndarray, labels: np.ndarray) -> float:
    """Cohen's: 0 where they agree only as often as chance would have it, and 1 where they always do."""
    chance = float(np.mean(answers[:, None] == labels))
    return (float(np.mean(answers == labels)) - chance) / (1 - chance) if chance < 1 else 0.0
