"""Matches a set of arrays to a model's inputs, and finds the samples in them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from trtamp.errors import InputError, listed
from trtamp.graph.model import Variable
from trtamp.lazy_arrays import Array, Chain, OneRow, Read, reader_of, require_readable, whole
from trtamp.numerics import is_float

Feed = dict[str, np.ndarray]

_ELEMENTS_PER_CALL = 300_000  # two 224x224 images: activations stay in cache, and calls are still long
_ELEMENTS_PER_TOKEN = 400  # what one integer costs once it is embedded


def declared_text(variable: Variable) -> str:
    if variable.shape is None:
        return f"{variable.dtype} any shape"
    return f"{variable.dtype} [{', '.join('?' if size is None else str(size) for size in variable.shape)}]"


def fits(shape: Sequence[int], declared: Sequence[int | str | None] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, declared, strict=True)
    )


def batched_inputs(inputs: Sequence[Variable]) -> set[str]:
    """Inputs whose first axis is a free batch axis. None is, if the batch lies on another axis of any input."""
    shapes = [each.shape for each in inputs if each.shape]
    names = {size for shape in shapes for size in shape if isinstance(size, str) and "batch" in size.lower()}
    names = names or {shape[0] for shape in shapes[:1] if isinstance(shape[0], str)}
    if any(shape[0] not in names and names.intersection(shape[1:]) for shape in shapes):
        return set()
    return {each.name for each in inputs if each.shape is None or (each.shape and not isinstance(each.shape[0], int))}


def fixed_batch(inputs: Sequence[Variable]) -> int | None:
    """The size of the first input's first axis, if it is fixed and looks like a batch."""
    shape = next((each.shape for each in inputs if each.shape and len(each.shape) > 1), None)
    if shape is None or not isinstance(shape[0], int):
        return None
    one_image_or_sequence = len(shape) == 3 and (shape[0] == 3 or shape[1] == 1 or shape[2] == 3)
    return None if one_image_or_sequence and shape[0] > 1 else shape[0] or None


@dataclass(frozen=True)
class Column:
    """One input's array, as a run of equal units."""

    variable: Variable
    array: Array
    shape: tuple[int, ...]
    """One unit, as the model takes it."""
    rows: int
    """Rows of the array in one unit; 0 if the whole array is the unit."""

    @property
    def units(self) -> int:
        return -(-len(self.array) // self.rows) if self.rows else 1

    @contextmanager
    def reader(self) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
        """A function from rising indices to those units, along a new first axis."""
        if self.rows:
            with reader_of(self.array) as read:
                yield lambda units: self._take(read, units)
        else:
            unit = self._checked(whole(self.array)).reshape(self.shape)
            yield lambda units: np.broadcast_to(unit, (len(units), *self.shape))

    def _take(self, read: Read, units: np.ndarray) -> np.ndarray:
        runs = [units] if units[-1] - units[0] < len(units) else np.split(units, np.flatnonzero(np.diff(units) > 1) + 1)
        parts = [read(int(run[0]) * self.rows, (int(run[-1]) + 1) * self.rows) for run in runs]
        block = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if short := len(block) % self.rows:  # a short last batch for a fixed-batch model is filled with repeats
            block = np.concatenate([block[:-short], block[-short:][np.arange(self.rows) % short]])
        return self._checked(block).reshape(len(units), *self.shape)

    def _checked(self, array: np.ndarray) -> np.ndarray:
        wanted = self.variable.dtype
        with np.errstate(over="ignore", invalid="ignore"):
            converted = np.asarray(array, wanted, order="C")
        if array.dtype != wanted and not is_float(wanted) and not np.array_equal(converted, array):
            raise InputError(f"The data for {self.variable.name!r} holds values that {wanted} cannot. Check its type.")
        return converted


@dataclass(frozen=True)
class Table:
    """Arrays for all inputs. A unit is the least that the model can be run on: one sample, or one fixed batch."""

    columns: tuple[Column, ...]
    units: int
    joins: bool
    """Whether units can be joined along the first axis into one larger feed."""
    mask: str | None = None
    """For padded text: the input that is 0 on padding. Each feed is cut to its own longest sample."""
    filled: float = 1.0
    """The share of its values that are not padding."""

    @property
    def samples_per_unit(self) -> int:
        return max([1, *(column.rows for column in self.columns)])

    @property
    def count(self) -> int:
        """Its samples, without the repeats that fill the last unit."""
        return next((len(each.array) for each in self.columns if each.rows == self.samples_per_unit), 1)

    @property
    def units_per_call(self) -> int:
        cost = self.filled * sum(
            math.prod(column.shape)
            * (1 if column.variable.dtype.itemsize < 4 or is_float(column.variable.dtype) else _ELEMENTS_PER_TOKEN)
            for column in self.columns
        )
        return max(1, min(round(_ELEMENTS_PER_CALL / max(cost, 1)), 64)) if self.joins else 1

    def blocks(self, units: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, Feed]]:
        """Read just these units, `size` at a time: their indices, and their arrays along a new first axis."""
        with ExitStack() as stack:
            takers = {each.variable.name: stack.enter_context(each.reader()) for each in self.columns if len(units)}
            for part in (units[start : start + size] for start in range(0, len(units), size)):
                yield part, {name: take(part) for name, take in takers.items()}

    def feed(self, block: Feed) -> Feed:
        feed = {}
        for column in self.columns:
            units = block[column.variable.name]
            feed[column.variable.name] = np.array(
                units[:, 0] if self.joins and column.rows else units[0, ...], order="C"
            )
        if self.mask is None:
            return feed
        mask = feed[self.mask]
        used = mask.reshape(-1, mask.shape[-1]).any(0)
        return {name: array.compress(used, -1) for name, array in feed.items()}


def lay_out(inputs: Sequence[Variable], arrays: Mapping[str, Array] | Array, origin: str, one_feed: bool) -> Table:
    """`one_feed` says that the arrays were meant for one call, so that their lengths need not agree."""
    columns = _columns(inputs, _by_name(inputs, arrays, origin), origin)
    for column in columns:
        size = math.prod(column.shape) * column.variable.dtype.itemsize
        require_readable(size, f"One call's data for {column.variable.name!r}")
    split = [column for column in columns if column.rows]
    if len({len(each.array) / each.rows for each in split}) > 1:
        if not (one_feed and all(fits(column.array.shape, column.variable.shape) for column in columns)):
            lengths = ", ".join(f"{each.variable.name!r} has {len(each.array)}" for each in split)
            raise InputError(
                f"{origin} holds different numbers of samples: {lengths}. Give every input the same number; if the "
                "arrays are one call's inputs, put a new first axis on each."
            )
        return Table(tuple(Column(each.variable, each.array, each.array.shape, 0) for each in columns), 1, False)
    batched = batched_inputs(inputs)
    joins = all(each.variable.name in batched and each.shape == (1, *each.array.shape[1:]) for each in split)
    # An input that is the same for all samples may be a fixed batch of one, and then so are the others.
    joins = joins and not any(not column.rows and len(column.shape) > 1 for column in columns)
    return Table(tuple(columns), split[0].units if split else 1, joins and bool(split))


def chained(tables: Iterable[Table]) -> tuple[Table, ...]:
    """Join neighbours of one shape, so that samples from several files or batches can share a call."""

    def likeness(table: Table) -> object:
        columns = table.columns
        if table.mask or not columns or not all(each.rows and len(each.array) == table.count for each in columns):
            return object()
        return table.joins, [(each.shape, each.rows, each.array.shape[1:], each.array.dtype) for each in columns]

    joined = []
    for _, group in itertools.groupby((table for table in tables if table.units), likeness):
        first, *others = group
        if others:
            parts = zip(*(table.columns for table in (first, *others)), strict=True)
            columns = tuple(replace(same[0], array=Chain([each.array for each in same])) for same in parts)
            first = Table(columns, columns[0].units, first.joins)
        joined.append(first)
    return tuple(joined)


def _by_name(inputs: Sequence[Variable], arrays: Mapping[str, Array] | Array, origin: str) -> Mapping[str, Array]:
    if not isinstance(arrays, Mapping):
        if len(inputs) != 1:
            raise InputError(
                f"{origin} is one array, and the model has the inputs {listed(each.name for each in inputs)}. "
                "Give a .npz file or a dict with one array for each."
            )
        return {inputs[0].name: arrays}
    if len(inputs) == 1 and list(arrays) == ["arr_0"]:  # numpy.savez(path, array)
        return {inputs[0].name: arrays["arr_0"]}
    if missing := [each for each in inputs if each.name not in arrays]:
        needed = ", ".join(f"{each.name!r} ({declared_text(each)})" for each in missing[:6])
        raise InputError(
            f"{origin} has no array for the input {needed}; it has {listed(arrays) or 'none'}. "
            "Name each array after its input."
        )
    return arrays


def _columns(inputs: Sequence[Variable], arrays: Mapping[str, Array], origin: str) -> list[Column]:
    batched, batch = batched_inputs(inputs), fixed_batch(inputs)
    lengths = {len(arrays[each.name]) for each in inputs if len(arrays[each.name].shape) > 1}
    columns = [_column(each, arrays[each.name], each.name in batched, lengths, origin) for each in inputs]
    if batch and not any(column.rows for column in columns):  # exactly one fixed batch
        return [replace(each, rows=batch) if each.shape[:1] == (batch,) else each for each in columns]
    return columns


def _column(variable: Variable, array: Array, batched: bool, lengths: set[int], origin: str) -> Column:
    """`lengths` are those of the arrays with several axes. They tell a short batch of scalars from a wrong shape."""
    declared, shape = variable.shape, tuple(array.shape)
    _require_convertible(variable, array.dtype, origin)
    if fits(shape, declared):
        split = batched and shape and (shape[0] or all(shape[1:]))
        return Column(variable, array, (1, *shape[1:]), 1) if split else Column(variable, array, shape, 0)
    if shape and fits(shape[1:], declared):
        return Column(variable, array, shape[1:], 1)
    rows = 1 if batched else declared[0] if declared and isinstance(declared[0], int) else 0
    if rows and shape and fits(shape[1:], declared[1:]) and (shape[0] > rows or shape[0] in lengths):
        return Column(variable, array, (rows, *shape[1:]), rows)
    if rows and (shape or batched) and fits(shape, declared[1:]):  # one sample, with no batch axis
        return Column(variable, OneRow(array), (rows, *shape), rows)
    raise InputError(
        f"{origin} gives {variable.name!r} the shape {list(shape)}, and the model takes {declared_text(variable)}. "
        "Put the samples along the first axis, and check the order of the others."
    )


def _require_convertible(variable: Variable, given: np.dtype, origin: str) -> None:
    """Values for an integer input are checked as they are read."""
    if variable.dtype is None or variable.dtype == object:
        raise InputError(
            f"The input {variable.name!r} is not a numeric tensor, so TensorRT cannot take it. Export the model with "
            "plain tensor inputs."
        )
    to_integers = given.kind in "iubf" and variable.dtype.kind in "iub"
    to_floats = (is_float(given) or given.kind == "b") and is_float(variable.dtype)
    if not (to_integers or to_floats or given == variable.dtype):
        raise InputError(
            f"{origin} gives {variable.name!r} as {given}, and the model takes {declared_text(variable)}. "
            "Preprocess and convert the data as you do for inference."
        )
