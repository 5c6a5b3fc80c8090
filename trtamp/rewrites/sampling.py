"""DeformConv and RoiAlign, which TensorRT has only as plugins, through GridSample. And AffineGrid."""

from __future__ import annotations

import math

import numpy as np

from trtamp.numerics import FP32
from trtamp.rewrites.expressions import Ops, Size, Value, require


def _sampled(op: Ops, x: Value, places: list[Value]) -> Value:
    """Bilinear, with zeros outside. `places` has the pixel coordinates along each spatial axis, all of one shape."""
    grid = [((2 * each + 1) / op.real(x.size(2 + axis)) - 1).trailing(1) for axis, each in enumerate(places)]
    return op.GridSample(x.cast(FP32), op.concat(-1, *reversed(grid))).cast(x.dtype)


def deform_conv(
    op: Ops,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    kernel_shape: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    require(x.rank == 4, "it does not have two spatial axes")
    kernel = kernel_shape or [weight.fixed(axis, "its kernel's size") for axis in (2, 3)]
    taps, channels = math.prod(kernel), weight.fixed(1, "its number of channels") * group
    rows, columns = offsets.size(2), offsets.size(3)
    with op.exact():
        shifts, places = offsets.cast(FP32).reshape(-1, taps, 2, rows, columns), []
        for axis, (count, tap) in enumerate(zip((rows, columns), np.indices(kernel), strict=True)):
            corner = op.range(count).trailing(1 - axis) * (strides or [1, 1])[axis] - (pads or [0, 0])[axis]
            regular = corner + tap.reshape(taps, 1, 1) * (dilations or [1, 1])[axis]
            places.append((shifts.at(2, axis) + regular.cast(FP32)).reshape(-1, taps * rows, columns))
        patches = _sampled(op, x.reshape(-1, channels // offset_group, x.size(2), x.size(3)), places)
    patches = patches * mask.reshape(-1, 1, taps * rows, columns) if mask else patches
    patches = patches.reshape(-1, channels * taps, rows, columns)
    return op.Conv(patches, weight.reshape(0, -1, 1, 1), bias, group=group)


def roi_align(
    op: Ops,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    mode: str = "avg",
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    require(sampling_ratio > 0, "with a sampling_ratio of 0, its number of samples depends on each box")
    require(mode == "avg", "its mode is max")
    centred = coordinate_transformation_mode == "half_pixel"
    channels, height, width = x.sizes()[1:]
    counts = output_height * sampling_ratio, output_width * sampling_ratio

    def along(column: int, count: int, size: Size) -> tuple[Value, Value]:
        start, stop = corners.slice(1, column, column + 1), corners.slice(1, column + 2, column + 3)
        extent = stop - start if centred else op.Max(stop - start, 1)
        places = start + extent * ((np.arange(count, dtype=FP32) + 0.5) / count)
        return op.Min(op.Max(places, 0), op.real(size - 1)), (places >= -1) & (places <= op.real(size))

    with op.exact():
        corners = boxes.cast(FP32) * spatial_scale - 0.5 * centred
        (down, rows_inside), (across, columns_inside) = along(1, counts[0], height), along(0, counts[1], width)
        # The images lie one below the other, so that no box needs a copy of its own.
        down, across = (down + (images.trailing(1) * height).cast(FP32)).unsqueeze(2), across.unsqueeze(1)
        places = [op.Expand(each, [1, *counts]).reshape(1, -1, counts[1]) for each in (down, across)]
        samples = _sampled(op, x.transpose(1, 0, 2, 3).reshape(1, channels, -1, width), places)
    samples = samples.reshape(channels, -1, *counts).transpose(1, 0, 2, 3)
    samples = op.Where(rows_inside.unsqueeze(1, 3) & columns_inside.unsqueeze(1, 2), samples, 0)
    return op.AveragePool(samples, kernel_shape=[sampling_ratio] * 2, strides=[sampling_ratio] * 2)


def affine_grid(op: Ops, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    count = size.fixed(0, "its number of axes") - 2
    with op.exact():
        terms = theta.cast(FP32).unsqueeze(*range(1, count + 1))
        grid = terms.at(-1, count)
        for axis in range(count):
            steps, length = op.range(size.entry(2 + axis)).cast(FP32), op.real(size.entry(2 + axis))
            places = 2 * steps / op.Max(length - 1, 1) - 1 if align_corners else (2 * steps + 1) / length - 1
            grid += terms.at(-1, count - 1 - axis) * places.trailing(count - axis)
    return grid.cast(theta.dtype)
