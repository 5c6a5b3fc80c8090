"""Attention as two MatMuls and a Softmax, in the form that TensorRT fuses."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from trtamp.graph.model import Node
from trtamp.numerics import FP16, FP32, MASK_FLOOR
from trtamp.rewrites.expressions import Ops, Size, Value, require

_FUSED_HEAD_SIZES = range(9, 257)
_NATIVE_ATTRIBUTES = {"is_causal", "scale", "q_num_heads", "kv_num_heads"}


class Attended(NamedTuple):
    result: Value
    stages: list[Value]
    """The scores when raw, capped and masked, and then the probabilities."""


def split_heads(x: Value, heads: int) -> Value:
    """[batch, steps, heads * size] to [batch, heads, steps, size]"""
    width = x.size(2)
    return x.reshape(0, 0, heads, width // heads if isinstance(width, int) else -1).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    heads, size = x.tensor.shape[1::2] if x.tensor.shape else (None, None)
    width = heads * size if isinstance(heads, int) and isinstance(size, int) else -1
    return x.transpose(0, 2, 1, 3).reshape(0, 0, width)


def hidden_score(dtype: np.dtype) -> np.ndarray:
    """Finite, since a kernel that meets only infinities may give NaN."""
    return np.asarray(MASK_FLOOR if dtype == FP16 else ml_dtypes.finfo(dtype).min, dtype)


def visible_keys(op: Ops, queries: Value, keys: Size, before: int, after: int) -> Value | None:
    """`queries` has the place of each among the keys. It sees so many keys on either side, and -1 is no limit."""
    if before < 0 and after < 0:
        return None
    ahead = op.range(keys) - queries.trailing(1)
    return both(ahead >= -before if before >= 0 else None, ahead <= after if after >= 0 else None)


def both(first: Value | None, second: Value | None) -> Value | None:
    return first & second if first and second else first or second


def attend(
    op: Ops,
    q: Value,
    k: Value,
    v: Value,
    scale: float | None,
    *,
    softcap: float = 0.0,
    bias: Value | None = None,
    visible: Value | None = None,
    sinks: Value | None = None,
) -> Attended:
    """All are [batch, heads, steps, size]. `sinks` has each head's score for attending to nothing."""
    heads, groups = q.tensor.shape[1], k.tensor.shape[1]
    if heads != groups and groups != 1 and isinstance(heads, int) and isinstance(groups, int):
        k, v = (op.Gather(each, np.arange(heads) // (heads // groups), axis=1) for each in (k, v))
    elif groups == 1 and heads != 1:
        k, v = (op.Expand(each, [1, q.size(1), 1, 1]) for each in (k, v))
    size = q.size(3)
    factor = scale or (size**-0.5 if isinstance(size, int) else (1 / op.Sqrt(op.real(size))).cast(q.dtype))
    raw = (q * factor) @ k.transpose(0, 1, 3, 2)
    capped = op.Tanh(raw / softcap) * softcap if softcap else raw
    masked = capped.plus(bias).plus(visible and op.Where(visible, np.zeros((), q.dtype), hidden_score(q.dtype)))
    if sinks:
        sinks = op.Expand(sinks.trailing(2), [q.size(0), 1, q.size(2), 1])
        probabilities = op.Softmax(op.concat(3, masked, sinks), axis=-1).slice(3, 0, -1)
    else:
        probabilities = op.Softmax(masked, axis=-1)
    return Attended(probabilities @ v, [raw, capped, masked, probabilities])


def is_beyond_the_kernel(node: Node) -> bool:
    """Whether TensorRT's own Attention layer refuses the node, or silently ignores part of it."""
    q, k, v = node.inputs[:3]
    mask, attrs = node.operand(3), node.attrs
    unset = {"left_window_size": -1, "right_window_size": -1}
    if (
        any(each.shape is None for each in (q, k, v))
        or any(each.name for each in (*node.inputs[4:], *node.outputs[1:]))
        or any(value != unset.get(key, 0) for key, value in attrs.items() if key not in _NATIVE_ATTRIBUTES)
        or q is k
        or q is v
        or k.shape[-1] != v.shape[-1]
    ):
        return True
    size = (
        q.shape[-1] // attrs.get("q_num_heads", 1) if len(q.shape) == 3 and isinstance(q.shape[2], int) else q.shape[-1]
    )
    if size not in _FUSED_HEAD_SIZES:
        return True
    # A row that a boolean mask hides whole must give zeros, which TensorRT does not promise.
    return mask is not None and bool(
        attrs.get("is_causal") or mask.dtype == bool or not mask.shape or mask.shape[-1] != k.shape[-2]
    )


def attention(
    op: Ops,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,  # TensorRT's Softmax sums in FP32 whatever its type
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    if packed := q.rank == 3:
        require(q_num_heads and kv_num_heads, "it gives no numbers of heads")
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    require(k.rank == v.rank == 4, "its keys or values do not have four axes")
    offset = past_k.size(2) if past_k else lengths.trailing(2) - q.size(2) if lengths else 0
    if past_k and past_v:
        k, v = op.concat(2, past_k, k), op.concat(2, past_v, v)
    keys = k.size(2)
    visible = visible_keys(
        op, op.range(q.size(2)) + offset, keys, left_window_size, 0 if is_causal else right_window_size
    )
    visible = both(visible, lengths and op.range(keys) < lengths.trailing(3))
    bias, open_keys = None, None
    if mask and mask.dtype == bool:
        open_keys = visible = both(visible, _over_all_keys(mask, keys, 0))
    elif mask:
        mask = _over_all_keys(mask, keys, -np.inf)
        if mask.known is None or np.isinf(mask.known.astype(FP32)).any():
            with op.exact():
                open_keys = both(visible, mask > -np.inf)
                mask = op.Max(mask, hidden_score(mask.dtype))
        bias = mask.cast(q.dtype)
    # A query that sees no key gives zeros.
    open_keys = open_keys or (visible if lengths or left_window_size >= 0 else None)
    answers = open_keys and op.ReduceMax(open_keys.cast(np.int32), [-1]) > 0
    visible = visible | ~answers if visible and answers else visible
    result, stages = attend(op, q, k, v.cast(q.dtype), scale, softcap=softcap, bias=bias, visible=visible)
    if answers:
        result, stages[3] = (op.Where(answers, each, 0) for each in (result, stages[3]))
    return [merge_heads(result) if packed else result, k, v, stages[qk_matmul_output_mode]]


def _over_all_keys(mask: Value, keys: Size, fill: float) -> Value:
    """A mask may be shorter than the keys, and then hides the rest."""
    return mask.pad(-1, 0, keys - mask.size(-1), fill)
