"""Matches a set of arrays to a model's inputs, and finds the samples in them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtamp.data.arrays import StoredArray
from trtamp.errors import InputError, listed
from trtamp.graph.model import Variable
from trtamp.numerics import is_float

Array = np.ndarray | StoredArray
Feed = dict[str, np.ndarray]

_ELEMENTS_PER_CALL = 300_000  # two 224x224 images: activations stay in cache, and calls are still long
_ELEMENTS_PER_TOKEN = 400  # what one integer costs once it is embedded


def declared_text(variable: Variable) -> str:
    dims = "any shape" if variable.shape is None else f"[{', '.join(str(size or '?') for size in variable.shape)}]"
    return f"{variable.dtype} {dims}"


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
        return math.ceil(len(self.array) / self.rows) if self.rows else 1

    def blocks(self, units: int) -> Iterator[np.ndarray]:
        """Arrays of up to `units` units each, along a new first axis."""
        array, step = self.array, units * self.rows
        if not self.rows:
            whole = self._checked(array if isinstance(array, np.ndarray) else array.whole())
            while True:
                yield np.broadcast_to(whole.reshape(self.shape), (units, *self.shape))
        in_memory = (array[start : start + step] for start in range(0, len(array), step))  # type: ignore[index]
        for block in in_memory if isinstance(array, np.ndarray) else array.blocks(step):
            count = math.ceil(len(block) / self.rows)
            if len(block) % self.rows:  # a short last batch for a fixed-batch model is filled with repeats
                block = block[np.arange(count * self.rows) % len(block)]
            yield self._checked(block).reshape(count, *self.shape)

    def _checked(self, array: np.ndarray) -> np.ndarray:
        wanted = self.variable.dtype
        with np.errstate(over="ignore"):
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

    @property
    def samples_per_unit(self) -> int:
        return max([1, *(column.rows for column in self.columns)])

    @property
    def units_per_call(self) -> int:
        cost = sum(
            math.prod(column.shape)
            * (1 if column.variable.dtype.itemsize < 4 or is_float(column.variable.dtype) else _ELEMENTS_PER_TOKEN)
            for column in self.columns
        )
        return max(1, min(round(_ELEMENTS_PER_CALL / max(cost, 1)), 64)) if self.joins else 1

    def blocks(self, units: int) -> Iterator[tuple[int, Feed]]:
        """The index of each block's first unit, and the block."""
        names = [column.variable.name for column in self.columns]
        streams = [column.blocks(units) for column in self.columns]
        for start in range(0, self.units, units):
            yield start, {name: next(each)[: self.units - start] for name, each in zip(names, streams, strict=True)}

    def feed(self, block: Feed, picked: np.ndarray) -> Feed:
        feed = {}
        for column in self.columns:
            units = block[column.variable.name]
            joined = self.joins and column.rows
            feed[column.variable.name] = units[picked, 0] if joined else np.array(units[picked[0]])
        return feed


def lay_out(inputs: Sequence[Variable], arrays: Mapping[str, Array] | Array, origin: str, one_feed: bool) -> Table:
    """`one_feed` says that the arrays were meant for one call, so that their lengths need not agree."""
    if not isinstance(arrays, Mapping):
        if len(inputs) != 1:
            raise InputError(
                f"{origin} is one array, and the model has the inputs {listed(each.name for each in inputs)}. "
                "Give a .npz file or a dict with one array for each."
            )
        arrays = {inputs[0].name: arrays}
    if missing := [each for each in inputs if each.name not in arrays]:
        needed = ", ".join(f"{each.name!r} ({declared_text(each)})" for each in missing[:6])
        raise InputError(
            f"{origin} has no array for the input {needed}; it has {listed(arrays) or 'none'}. "
            "Name each array after its input."
        )
    batched = batched_inputs(inputs)
    columns = [_column(each, arrays[each.name], each.name in batched, origin) for each in inputs]
    counts = {column.units for column in columns if column.rows}
    if len(counts) > 1:
        if not (one_feed and all(fits(column.array.shape, column.variable.shape) for column in columns)):
            lengths = ", ".join(f"{each.variable.name!r} has {len(each.array)}" for each in columns if each.rows)
            raise InputError(
                f"{origin} holds different numbers of samples: {lengths}. Give every input the same number; if the "
                "arrays are one call's inputs, put a new first axis on each."
            )
        return Table(tuple(Column(each.variable, each.array, each.array.shape, 0) for each in columns), 1, False)
    split = [column for column in columns if column.rows]
    joins = all(each.variable.name in batched and each.shape == (1, *each.array.shape[1:]) for each in split)
    # An input that is the same for all samples may be a fixed batch of one, and then so are the others.
    joins = joins and not any(not column.rows and len(column.shape) > 1 for column in columns)
    return Table(tuple(columns), counts.pop() if counts else 1, joins and bool(split))


def _column(variable: Variable, array: Array, batched: bool, origin: str) -> Column:
    declared, shape = variable.shape, tuple(array.shape)
    if variable.dtype is None or variable.dtype == object:
        raise InputError(
            f"The input {variable.name!r} is not a numeric tensor, so TensorRT cannot take it. Export the model with "
            "plain tensor inputs."
        )
    integers = array.dtype.kind in "iub" and variable.dtype.kind in "iub"
    if not (integers or array.dtype == variable.dtype or (is_float(array.dtype) and is_float(variable.dtype))):
        raise InputError(
            f"{origin} gives {variable.name!r} as {array.dtype}, and the model takes {declared_text(variable)}. "
            "Preprocess and convert the data as you do for inference."
        )
    if fits(shape, declared):
        split = batched and shape and (shape[0] or all(shape[1:]))
        return Column(variable, array, (1, *shape[1:]), 1) if split else Column(variable, array, shape, 0)
    if shape and fits(shape[1:], declared):
        return Column(variable, array, shape[1:], 1)
    if (
        shape
        and declared
        and declared[0]
        and fits(shape[1:], declared[1:])
        and (len(shape) > 1 or shape[0] > declared[0])
    ):
        return Column(variable, array, (declared[0], *shape[1:]), declared[0])
    raise InputError(
        f"{origin} gives {variable.name!r} the shape {list(shape)}, and the model takes {declared_text(variable)}. "
        "Put the samples along the first axis, and check the order of the others."
    )
