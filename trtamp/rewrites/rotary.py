"""Rotary position embeddings, as ONNX and ONNX Runtime define them."""

from __future__ import annotations

from trtamp.rewrites.attention import merge_heads, split_heads
from trtamp.rewrites.expressions import INT64, Ops, Value, require


def rotated(op: Ops, x: Value, cos: Value, sin: Value, positions: Value | None, interleaved: int) -> Value:
    """`x` is [batch, heads, steps, size]. The tables' width says how much of it turns."""
    half, size = cos.size(-1), x.size(3)
    cos, sin = ((op.Gather(each, positions) if positions else each).unsqueeze(1) for each in (cos, sin))
    if interleaved:
        real, imaginary = x.slice(3, 0, 2 * half, 2), x.slice(3, 1, 2 * half, 2)
    else:
        real, imaginary = x.slice(3, 0, half), x.slice(3, half, 2 * half)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [op.concat(4, *(each.trailing(1) for each in parts)).reshape(0, 0, 0, 2 * half)]
    return op.concat(3, *parts, *([] if size == 2 * half else [x.slice(3, 2 * half)]))


def rotary_embedding(
    op: Ops,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    if rotary_embedding_dim and cos.size(-1) != rotary_embedding_dim // 2:
        cos, sin = (each.slice(-1, 0, rotary_embedding_dim // 2) for each in (cos, sin))
    if x.rank == 4:
        return rotated(op, x, cos, sin, positions, interleaved)
    heads = num_heads or x.fixed(2, "its width") // (2 * cos.fixed(-1, "its tables' width"))
    return merge_heads(rotated(op, split_heads(x, heads), cos, sin, positions, interleaved))


def runtime_rotary_embedding(
    op: Ops, x: Value, positions: Value, cos: Value, sin: Value, *, scale: float = 1.0, **settings: int
) -> Value:
    """ONNX Runtime accepts a `scale` and does not use it."""
    if positions.rank < 2:  # the first step's
        positions = (positions.cast(INT64) + op.range(x.size(-2))).unsqueeze(0)
    known = {key: settings[key] for key in settings.keys() - {"is_packed_batching"}}
    require(not settings.get("is_packed_batching"), "its batch is packed")
    return rotary_embedding(op, x, cos, sin, positions, **known)
