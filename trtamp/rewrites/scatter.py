"""Scatters that reduce, as a comparison of every update with every place."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from trtamp.graph.model import Node, producer
from trtamp.numerics import is_float
from trtamp.rewrites.expressions import INT64, Ops, Size, Value, product, require

_JOINS = {"add": "Add", "mean": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCERS = {"Add": "ReduceSum", "Mul": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}
_MOST_COMPARISONS = 2**31
_USUAL_PLACES = 1024  # for the estimate of cost, where their number is dynamic


def reduces(node: Node) -> bool:
    return node.attrs.get("reduction", "none") != "none"


def has_more_updates_than_places(node: Node) -> bool:
    """TensorRT's parser refuses that, even where its plugin could reduce."""
    sizes = zip(node.inputs[1].shape or (), node.inputs[0].shape or (), strict=False)
    return any(isinstance(updates, int) and isinstance(places, int) and updates > places for updates, places in sizes)


def scatter_elements(
    op: Ops, data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis, places, sizes = axis % data.rank, data.size(axis), data.sizes()
    others = [each for each in range(data.rank) if each != axis]
    maker = producer(indices.tensor)
    compact = op.value(maker.inputs[0]) if maker and maker.kind in ("Expand", "Tile") else indices
    if (
        compact.tensor.shape is not None
        and compact.rank == data.rank
        and all(compact.size(each) == 1 for each in others)
    ):
        for each in others:  # one index serves a whole row, as in a graph network
            indices = indices.slice(each, 0, 1)
    reduced, counts = _reduced(op, indices.move(axis, 0), updates.move(axis, 0), places, reduction)
    reduced, counts = reduced.move(0, axis), op.Expand(counts, op.Shape(reduced)).move(0, axis)
    for each in others:  # the updates may cover only a corner
        spare = sizes[each] - updates.size(each)
        reduced, counts = reduced.pad(each, 0, spare, _neutral(reduction, data.dtype)), counts.pad(each, 0, spare)
    return _joined(op, data, reduced, counts, reduction)


def scatter_nd(op: Ops, data: Value, indices: Value, updates: Value, *, reduction: str) -> Value:
    depth, sizes = indices.fixed(-1, "the length of its indices"), data.sizes()
    indices, places, rest = indices.cast(INT64).reshape(-1, depth), product(sizes[:depth]), product(sizes[depth:])
    flat: Size = 0
    for axis in range(depth):
        flat = indices.slice(1, axis, axis + 1) % sizes[axis] + flat * sizes[axis]
    reduced, counts = _reduced(op, op.value(flat), updates.reshape(-1, rest), places, reduction)
    return _joined(op, data.reshape(places, rest), reduced, counts, reduction).reshape(*sizes)


def _reduced(op: Ops, indices: Value, updates: Value, places: Size, reduction: str) -> tuple[Value, Value]:
    """Along the first axis: all that each place gets, and from how many updates."""
    require(reduction in _JOINS, "it writes to one place twice, and the order is not defined")
    op.cost = places if isinstance(places, int) else _USUAL_PLACES
    by_rows = all(indices.size(axis) == 1 for axis in range(1, indices.rank))
    multiplies = by_rows and _JOINS[reduction] == "Add" and is_float(updates.dtype)
    sizes = [places, *(indices if multiplies else updates).sizes()]
    work = product([each for each in sizes if isinstance(each, int)])
    require(work <= _MOST_COMPARISONS, f"its equivalent would take {work:,} comparisons")
    hits = op.range(places).trailing(indices.rank).equals(indices.cast(INT64) % places)
    counts = hits.cast(np.int32).sum(1)
    if multiplies:
        rest = updates.sizes()[1:]
        sums = hits.cast(updates.dtype).reshape(0, -1) @ updates.reshape(0, product(rest))
        return sums.reshape(0, *rest), counts
    spread = op.Where(hits, updates, _neutral(reduction, updates.dtype))
    return op.add(_REDUCERS[_JOINS[reduction]], spread, [1], keepdims=0), counts


def _joined(op: Ops, data: Value, reduced: Value, counts: Value, reduction: str) -> Value:
    result = op.add(_JOINS[reduction], data, reduced)
    return result / (counts + 1).cast(data.dtype) if reduction == "mean" else result


def _neutral(reduction: str, dtype: np.dtype) -> float:
    limits = ml_dtypes.iinfo(dtype) if dtype.kind in "iu" else None
    least, most = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    return {"Add": 0, "Mul": 1, "Max": least, "Min": most}[_JOINS[reduction]]


def is_an_unusual_cache(node: Node) -> bool:
    return (
        node.attrs.get("mode", "linear") != "linear"
        or len(node.inputs[0].shape or ()) != 4
        or node.attrs.get("axis", -2) not in (2, -2)
    )


def tensor_scatter(
    op: Ops, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis %= cache.rank
    places = (
        op.range(update.size(axis)).trailing(cache.rank - 1 - axis).plus(starts and starts.trailing(cache.rank - 1))
    )
    places = places % cache.size(axis) if mode == "circular" else places
    return op.ScatterElements(cache, op.Expand(places, op.Shape(update)), update, axis=axis)


def max_unpool(
    op: Ops,
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    pads: list[int] | None = None,
) -> Value:
    count, sizes = len(kernel_shape), x.sizes()
    strides, pads = strides or [1] * count, pads or [0] * 2 * count
    for axis, (width, stride) in enumerate(zip(kernel_shape, strides, strict=True)):
        sizes[2 + axis] = (sizes[2 + axis] - 1) * stride + width - pads[axis] - pads[count + axis]
    sizes = [shape.entry(axis) for axis in range(x.rank)] if shape else sizes
    zeros = op.Expand(np.zeros((), x.dtype), [product(sizes)])
    return op.ScatterND(zeros, indices.reshape(-1, 1), x.reshape(-1)).reshape(*sizes)
