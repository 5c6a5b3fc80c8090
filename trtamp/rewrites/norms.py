"""Normalisations."""

from __future__ import annotations

import numpy as np

from trtamp.graph.model import Node
from trtamp.numerics import FP32
from trtamp.rewrites.expressions import Ops, Value, require

_PER_CHANNEL_GROUP_NORM = 21  # before this opset, its gain and bias are for each group
_LRN_WINDOWS = range(1, 16, 2)


def root_mean_square(
    op: Ops, x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """TensorRT fuses this form into one kernel."""
    wide = x.cast(np.result_type(x.dtype, FP32))
    with op.exact():
        root = op.Sqrt((wide * wide).mean(*range(axis - x.rank if axis >= 0 else axis, 0)) + epsilon)
        normal, inverse = wide / root, 1 / root
    return [normal.cast(gain.dtype) * gain, inverse]


def layer_norm_with_statistics(
    op: Ops,
    x: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes, wide = range(axis % x.rank, x.rank), x.cast(FP32)
    with op.exact():
        centred = wide - (mean := wide.mean(*axes))
        inverse = 1 / op.Sqrt((centred * centred).mean(*axes) + epsilon)
    return [op.LayerNormalization(x, gain, bias, axis=axis, epsilon=epsilon), mean, inverse]


def group_norm(
    op: Ops, x: Value, gain: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    ones = np.ones(num_groups, x.dtype)
    normal = op.InstanceNormalization(x.reshape(0, num_groups, -1), ones, 0 * ones, epsilon=epsilon)
    if op.opset < _PER_CHANNEL_GROUP_NORM:
        return op.Reshape(normal * gain.trailing(1) + bias.trailing(1), op.Shape(x))
    return normal.reshape(*x.sizes()) * gain.trailing(x.rank - 2) + bias.trailing(x.rank - 2)


def has_an_unusual_window(node: Node) -> bool:
    return node.attrs.get("size") not in _LRN_WINDOWS


def local_response_norm(
    op: Ops, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    with op.exact():
        squares = (x * x).reshape(0, 1, x.size(1), -1).pad(2, (size - 1) // 2, size // 2)
        means = op.AveragePool(squares, kernel_shape=[size, 1]).reshape(*x.sizes())
        return x / op.Pow(means * alpha + bias, beta)


def skip_layer_norm(
    op: Ops,
    x: Value,
    skip: Value,
    gain: Value,
    offset: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = x.plus(bias) + skip  # the bias first, where it fuses with its MatMul
    if op.wants(1) or op.wants(2):
        return [*layer_norm_with_statistics(op, total, gain, offset, epsilon=epsilon), total]
    return [op.LayerNormalization(total, gain, offset, epsilon=epsilon), None, None, total]


def skip_root_mean_square(
    op: Ops, x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    total = x.plus(bias) + skip
    result, inverse = root_mean_square(op, total, gain, epsilon=epsilon)
    return [result, None, inverse, total]


def embed_layer_norm(
    op: Ops,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gain: Value,
    offset: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    require(bool(segment_ids) == bool(segments), "it has segments and no table for them")
    total = op.Gather(words, ids) + op.Gather(places, positions or op.range(ids.size(1)))
    total = total.plus(segments and op.Gather(segments, segment_ids))
    lengths = mask.equals(1).cast(np.int32).sum(1) if mask else op.Expand(np.int32(0), [ids.size(0)])
    return [op.LayerNormalization(total, gain, offset, epsilon=epsilon), lengths, total]
