"""Resize in the modes that TensorRT lacks, as a MatMul or a Gather along each axis."""

from __future__ import annotations

from functools import reduce
from typing import cast

import numpy as np

from trtamp.graph.model import Node, producer
from trtamp.numerics import FP32, is_float
from trtamp.rewrites.expressions import INT64, DeclinedError, Ops, Size, Value, require

_NATIVE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn")
_NATIVE_AXES = {"linear": 3, "cubic": 2}
_REACH = {"linear": 1, "cubic": 2}
_TIE = 2e-6  # what FP32 may make of an exact tie
_USUAL_SIZE = 512  # for the estimate of cost, where it is dynamic


def is_beyond_the_layer(node: Node) -> bool:
    attrs, shape = node.attrs, node.inputs[0].shape
    mode = attrs.get("mode", "nearest")
    if (
        attrs.get("coordinate_transformation_mode", "half_pixel") not in _NATIVE_COORDINATES
        or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        or (attrs.get("antialias") and mode != "nearest")
    ):
        return True
    scales, sizes = node.constant(2), node.constant(3)
    if shape is None or mode == "nearest":
        return False
    axes = [axis % len(shape) for axis in attrs.get("axes", range(len(shape)))]
    if scales is not None and scales.size:
        changed = [axis for axis, scale in zip(axes, scales, strict=True) if scale != 1]
    else:
        pairs = zip(axes, () if sizes is None else sizes, strict=False)
        changed = [axis for axis, size in pairs if isinstance(shape[axis], int) and size != shape[axis]]
    return any(axis < len(shape) - _NATIVE_AXES[mode] for axis in changed)


def resize(
    op: Ops,
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    require(mode == "nearest" or is_float(x.dtype), "it interpolates integers, whose rounding is not defined")
    axes = [axis % x.rank for axis in axes or range(x.rank)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    with op.exact():
        targets = _targets(op, x, axes, scales, sizes, keep_aspect_ratio_policy)
    for index, (axis, (count, scale)) in reversed(list(enumerate(zip(axes, targets, strict=True)))):
        size = x.size(axis)
        ends = (
            [region.slice(0, each, each + 1).cast(FP32) for each in (index, index + len(axes))]
            if crops and region
            else None
        )
        whole = not ends or (
            region and region.known is not None and region.known[index :: len(axes)].tolist() == [0, 1]
        )
        if whole and (count is None or (count == size and (sizes or not scales))):
            continue
        count = size if count is None else count
        with op.exact():
            places = _places(op, size, count, scale, coordinate_transformation_mode, ends)
            outside = (places < 0) | (places > op.real(size - 1)) if ends else None
            if mode == "nearest":
                x = op.Gather(x, op.Min(op.Max(_nearest(op, places, nearest_mode).cast(INT64), 0), size - 1), axis=axis)
            else:
                stretch = op.Min(scale, 1) if antialias else None
                weights = _weights(op, places, size, count, stretch, mode, cubic_coeff_a, exclude_outside)
        if mode != "nearest":
            op.cost = max(op.cost, (count if isinstance(count, int) else _USUAL_SIZE) / (2 * _REACH[mode]))
            weights = weights.cast(x.dtype)
            x = weights @ x if axis == x.rank - 2 else (x.move(axis, -1) @ weights.transpose(1, 0)).move(-1, axis)
        if outside:
            x = op.Where(outside.trailing(x.rank - 1 - axis), np.asarray(extrapolation_value, x.dtype), x)
    return x


def _targets(
    op: Ops, x: Value, axes: list[int], scales: Value | None, sizes: Value | None, policy: str
) -> list[tuple[Size | None, Value]]:
    """For each axis, its new size and its scale. None where the scale is one."""
    old = [x.size(axis) for axis in axes]
    if sizes is None or sizes.size(0) == 0:
        if scales is None:
            raise DeclinedError("it has neither scales nor sizes")
        own = [scales.slice(0, index, index + 1) for index in range(len(axes))]
        ones = [False] * len(axes) if scales.known is None else (scales.known == 1).tolist()
        if scales.known is not None and all(
            isinstance(size, int) for size, one in zip(old, ones, strict=True) if not one
        ):
            new = [
                None if one else int(cast(int, size) * each)
                for size, each, one in zip(old, scales.known, ones, strict=True)
            ]
            return list(zip(new, own, strict=True))
        return [
            (None if one else (op.real(size) * each).cast(INT64), each)
            for size, each, one in zip(old, own, ones, strict=True)
        ]
    wanted = [_size_at(sizes, index, x, axis) for index, axis in enumerate(axes)]
    ratios = [op.real(new or size) / op.real(size) for new, size in zip(wanted, old, strict=True)]
    if policy == "stretch":
        return list(zip(wanted, ratios, strict=True))
    scale = reduce(op.Min if policy == "not_larger" else op.Max, ratios)
    return [((op.real(size) * scale + 0.5).cast(INT64), scale) for size in old]


def _size_at(sizes: Value, index: int, x: Value, axis: int) -> Size | None:
    """None for the input's own. Exporters write Concat(Slice(Shape(x), 0, 2), the new sizes)."""
    maker = producer(sizes.tensor)
    if maker is None or maker.kind != "Concat" or len(maker.inputs) != 2:
        return sizes.entry(index)
    first, second = map(sizes.op.value, maker.inputs)
    if not isinstance(leading := first.size(0), int):
        return sizes.entry(index)
    if index >= leading:
        return second.entry(index - leading)
    shape = producer(first.tensor)
    if shape and shape.kind == "Slice" and (start := shape.constant(1)) is not None and not start.any():
        shape = producer(shape.inputs[0])
    is_own = shape and shape.kind == "Shape" and shape.inputs[0] is x.tensor and not shape.attrs.get("start")
    return None if is_own and index == axis else first.entry(index)


def _places(op: Ops, size: Size, count: Size, scale: Value, how: str, ends: list[Value] | None) -> Value:
    """Where each new element lies among the old."""
    steps, last, gaps = op.range(count).cast(FP32), op.real(size - 1), op.real(count - 1)
    if ends:
        start, stop = ends
        return op.Where(
            gaps > 0, start * last + steps * (stop - start) * last / op.Max(gaps, 1), 0.5 * (start + stop) * last
        )
    if how == "align_corners":
        return steps * last / op.Max(gaps, 1)
    if how in ("asymmetric", "tf_half_pixel_for_nn"):
        return (steps if how == "asymmetric" else steps + 0.5) / scale
    centres = (steps + 0.5) / scale - 0.5
    if how == "half_pixel_symmetric":
        return centres + op.real(size) / 2 * (1 - op.real(count) / (scale * op.real(size)))
    return op.Where(gaps > 0, centres, 0) if how == "pytorch_half_pixel" else centres


def _nearest(op: Ops, places: Value, how: str) -> Value:
    shifted = places + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(how, 0)
    return op.Floor(shifted + _TIE) if how in ("floor", "round_prefer_ceil") else op.Ceil(shifted - _TIE)


def _weights(
    op: Ops, places: Value, size: Size, count: Size, stretch: Value | None, mode: str, a: float, exclude_outside: int
) -> Value:
    """[new, old]. Taps beyond an edge go to the edge's element, unless they are excluded."""
    margin = 0 if exclude_outside else _REACH[mode] * (size // count + 2)
    taps = (op.range(size + 2 * margin) - margin).cast(FP32)
    apart = op.Abs(taps - places.trailing(1))
    apart = apart * stretch if stretch else apart
    if mode == "linear":
        weights = op.Relu(1 - apart)
    else:
        apart = op.Min(apart, 2)
        near, far = ((a + 2) * apart - (a + 3)) * apart * apart + 1, ((apart - 5) * apart + 8) * apart * a - 4 * a
        weights = op.Where(apart <= 1, near, far)
    total = weights.sum(1, keep=True)
    weights /= op.Where(total.equals(0), np.float32(1), total)
    if exclude_outside:
        return weights
    inner = op.range(size)
    before = weights.slice(1, 0, margin).sum(1, keep=True) * inner.equals(0).cast(FP32)
    after = weights.slice(1, margin + size).sum(1, keep=True) * inner.equals(size - 1).cast(FP32)
    return weights.slice(1, margin, margin + size) + before + after
