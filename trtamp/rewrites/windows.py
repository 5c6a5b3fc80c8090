"""Pools that TensorRT lacks, taken one axis at a time, Col2Im, and a gap in ConvTranspose."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtamp.graph.model import Node
from trtamp.numerics import FP32, is_float
from trtamp.rewrites.expressions import Ops, Size, Value, product, require
from trtamp.rewrites.integers import is_quantized

_LARGEST_WINDOW = 99_999  # of a pool of one or two axes


def is_beyond_the_pooling_layer(node: Node) -> bool:
    kernel = node.attrs.get("kernel_shape", ())
    return (
        any(each != 1 for each in node.attrs.get("dilations", ()))
        or any(each.name for each in node.outputs[1:])
        or (math.prod(kernel) > _LARGEST_WINDOW and len(kernel) < 3)
        or len(kernel) > 3
        or node.attrs.get("p", 2) not in (1, 2)
        or (node.inputs[0].dtype in (np.uint8, np.int8) and not is_quantized(node.inputs[0]))
    )


@dataclass(frozen=True)
class _Windows:
    """Along one axis."""

    op: Ops
    axis: int
    size: Size
    count: Size
    width: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def is_whole(self) -> bool:
        return (self.size, self.count, self.dilation, self.before) == (self.width, 1, 1, 0)

    def starts(self) -> Value:
        return self.op.range(self.count).trailing(1) * self.stride - self.before

    def taps(self) -> Value:
        """[count, width]: the place of each, which may be in the padding."""
        return self.starts() + np.arange(self.width) * self.dilation

    def real_taps(self) -> Value:
        """Those in the padding repeat the nearest that is not, which changes no maximum."""
        starts, op = self.starts(), self.op
        first, last = starts % self.dilation, self.size - 1 - (self.size - 1 - starts) % self.dilation
        return op.Min(op.Max(self.taps(), first), last)

    def within(self, low: Size, high: Size) -> Value:
        taps = self.taps()
        return (taps >= low) & (taps < high)

    def gathered(self, x: Value, taps: Value) -> Value:
        """With one more axis, after this one, for the taps."""
        return x.unsqueeze(self.axis) if self.is_whole else self.op.Gather(x, taps, axis=self.axis)


def _windows(op: Ops, x: Value, settings: dict[str, Any]) -> list[_Windows]:
    """The last axis first, so that of equal values the first in memory wins."""
    kernel, padding, found = settings.pop("kernel_shape"), settings.pop("auto_pad", "NOTSET"), []
    ones, rounds_up = [1] * len(kernel), settings.pop("ceil_mode", 0)
    strides, dilations, pads = (
        settings.pop(key, default)
        for key, default in (("strides", ones), ("dilations", ones), ("pads", [0] * 2 * len(kernel)))
    )
    require(not any(settings.values()), f"its attribute {next(iter(settings), '')!r} is unknown")
    for index, (width, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        size, span = x.size(2 + index), (width - 1) * dilation + 1
        before, after = (0, 0) if padding == "VALID" else pads[index :: len(kernel)]
        if padding.startswith("SAME"):
            total = op.larger(((size + stride - 1) // stride - 1) * stride + span - size, 0)
            before = (total + (padding == "SAME_LOWER")) // 2
            after = total - before
        count = (size + before + after - span + (stride - 1) * rounds_up) // stride + 1
        if rounds_up:  # no window starts in the padding at the end
            count = -op.larger(-count, -((size + before - 1) // stride + 1))
        found.append(_Windows(op, 2 + index, size, count, width, stride, dilation, before, after))
    return found[::-1]


def max_pool(op: Ops, x: Value, *, storage_order: int = 0, **settings: Any) -> list[Value | None]:
    result, sizes = x if is_float(x.dtype) else x.cast(FP32), x.sizes()
    indices = _positions(op, sizes, storage_order) if op.wants(1) else None
    for windows in _windows(op, x, settings):
        taps, inner = windows.real_taps(), windows.axis + 1
        result = windows.gathered(result, taps)
        if indices:
            with op.exact():  # rounding would make ties
                best = op.ArgMax(result, axis=inner)
            indices = op.GatherElements(windows.gathered(indices, taps), best, axis=inner).squeeze(inner)
        result = op.ReduceMax(result, [inner], keepdims=0)
    return [result.cast(x.dtype), indices]


def _positions(op: Ops, sizes: list[Size], by_columns: int) -> Value:
    order = [0, 1, *(range(len(sizes) - 1, 1, -1) if by_columns else range(2, len(sizes)))]
    return op.range(product(sizes)).reshape(*(sizes[axis] for axis in order)).transpose(*order)


def _summed(x: Value, windows: _Windows, weights: Value) -> Value:
    taps = windows.gathered(x, windows.real_taps())
    return (taps * weights.cast(x.dtype).trailing(x.rank - 1 - windows.axis)).sum(windows.axis + 1)


def average_pool(op: Ops, x: Value, *, count_include_pad: int = 0, **settings: Any) -> Value:
    for windows in _windows(op, x, settings):
        if windows.is_whole:
            x = x.mean(windows.axis)
            continue
        with op.exact():
            real = windows.within(0, windows.size).cast(FP32)
            counted = (
                windows.within(-windows.before, windows.size + windows.after).cast(FP32) if count_include_pad else real
            )
            x = _summed(x.cast(FP32), windows, real / op.Max(counted.sum(1, keep=True), 1)).cast(x.dtype)
    return x


def lp_pool(op: Ops, x: Value, *, p: int = 2, **settings: Any) -> Value:
    with op.exact():
        powers = op.Pow(op.Abs(x.cast(FP32)), p)
        for windows in _windows(op, x, settings):
            powers = _summed(powers, windows, windows.within(0, windows.size))
        return op.Pow(powers, 1 / p).cast(x.dtype)


def global_lp_pool(op: Ops, x: Value, *, p: int) -> Value:
    with op.exact():
        return op.Pow(op.Pow(op.Abs(x.cast(FP32)), p).sum(*range(2, x.rank), keep=True), 1 / p).cast(x.dtype)


def col2im(
    op: Ops,
    x: Value,
    image: Value,
    block: Value,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    kernel = block.values("block_shape").tolist()
    count, taps = len(kernel), math.prod(kernel)
    dilations, strides, pads = dilations or [1] * count, strides or [1] * count, pads or [0] * 2 * count
    sizes = [image.entry(axis) for axis in range(count)]
    spans = [(width - 1) * dilation + 1 for width, dilation in zip(kernel, dilations, strict=True)]
    room = [size + sum(pads[axis::count]) - spans[axis] for axis, size in enumerate(sizes)]
    steps = [each // stride + 1 for each, stride in zip(room, strides, strict=True)]
    if strides == kernel == spans:  # the blocks only tile the image
        order = [each for axis in range(count) for each in (1 + count + axis, 1 + axis)]
        tiles = x.reshape(-1, *kernel, *steps).transpose(0, *order)
        result = tiles.reshape(-1, 1, *(step * width for step, width in zip(steps, kernel, strict=True)))
    else:
        require(count <= 3, "it has more than three spatial axes")
        one_hot = np.eye(taps, dtype=x.dtype).reshape(taps, 1, *kernel)
        result, op.cost = (
            op.ConvTranspose(x.reshape(-1, taps, *steps), one_hot, strides=strides, dilations=dilations),
            taps,
        )
    for axis, size in enumerate(sizes):
        result = result.pad(2 + axis, 0, room[axis] % strides[axis]).slice(2 + axis, pads[axis], pads[axis] + size)
    return result.reshape(-1, x.size(1) // taps, *sizes)


def is_strided_and_dilated(node: Node) -> bool:
    return all(max(node.attrs.get(key, [1])) > 1 for key in ("strides", "dilations"))


def conv_transpose(
    op: Ops, x: Value, weight: Value, bias: Value | None = None, *, dilations: list[int], **settings: Any
) -> Value:
    """With zeros between its taps, the kernel needs no dilation."""
    for axis, dilation in enumerate(dilations, 2):
        sizes = weight.sizes()
        spaced = weight.unsqueeze(axis + 1).pad(axis + 1, 0, dilation - 1)
        weight = spaced.reshape(*sizes[:axis], -1, *sizes[axis + 1 :]).slice(axis, 0, (sizes[axis] - 1) * dilation + 1)
    settings.pop("kernel_shape", None)
    op.cost = math.prod(dilations)
    return op.ConvTranspose(x, weight, bias, **settings)
