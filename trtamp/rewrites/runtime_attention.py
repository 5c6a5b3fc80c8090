"""ONNX Runtime's attention operators, as its transformer optimizer and onnxruntime-genai write them."""

from __future__ import annotations

import itertools

import numpy as np

from trtamp.rewrites.attention import attend, both, merge_heads, split_heads, visible_keys
from trtamp.rewrites.expressions import INT64, DeclinedError, Ops, Size, Value, require
from trtamp.rewrites.norms import root_mean_square
from trtamp.rewrites.rotary import rotated


def packed_attention(
    op: Ops,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Value | None]:
    """Three MatMuls, since TensorRT merges those itself and runs one that is split later in float."""
    widths = qkv_hidden_sizes or [weights.fixed(1, "its width") // 3] * 3
    q, k, v = (
        (x @ weights.slice(1, *span)).plus(bias and bias.slice(0, *span))
        for span in itertools.pairwise(itertools.accumulate(widths, initial=0))
    )
    past_k, past_v = (past.at(0, 0), past.at(0, 1)) if past else (None, None)
    result, k, v, _ = multi_head_attention(
        *(op, q, k, v, None, mask, score_bias, past_k, past_v),
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return [result, op.concat(0, k.unsqueeze(0), v.unsqueeze(0)) if op.wants(1) else None]


def multi_head_attention(
    op: Ops,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *,
    num_heads: int,
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    if k is None or v is None:
        raise DeclinedError("its keys and values are packed")
    if bias:
        width = q.size(2)
        q += bias.slice(0, 0, width)
        if k.rank == 3:  # keys that come in heads are a cache, and have had their bias
            k, v = k + bias.slice(0, width, 2 * width), v + bias.slice(0, 2 * width)
    q, k, v = (split_heads(each, num_heads) if each.rank == 3 else each for each in (q, k, v))
    if past_k and past_v:
        k, v = op.concat(2, past_k, k), op.concat(2, past_v, v)
    queries, keys = q.size(2), k.size(2)
    if mask:
        penalty = op.Where(_unpadded(op, mask, q.size(0), keys), *np.array([0, mask_filter_value], q.dtype))
        score_bias = penalty.plus(score_bias)
    visible = visible_keys(
        op, op.range(queries) + (past_k.size(2) if past_k else 0), keys, -1, 0 if unidirectional else -1
    )
    result, stages = attend(op, q, k, v, scale, bias=score_bias, visible=visible)
    return [merge_heads(result), k, v, stages[2]]


def _unpadded(op: Ops, mask: Value, batch: Size, keys: Size) -> Value:
    if mask.rank > 1:
        require(mask.rank < 4, "its mask has four axes")
        return (mask > 0).unsqueeze(*((1, 2) if mask.rank == 2 else (1,)))
    # Where each sample's keys end, and then perhaps where they start.
    bounds, places = op.concat(0, mask, mask * 0).cast(INT64), op.range(keys)
    ends, starts = bounds.slice(0, 0, batch), bounds.slice(0, batch, 2 * batch)
    return (places < ends.trailing(3)) & (places >= starts.trailing(3))


def group_query_attention(
    op: Ops,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last_places: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gain: Value | None = None,
    k_gain: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Value]:
    """Each sample has a length of its own. A prompt is padded on the right, and so is the cache."""
    require(k_quant_type == v_quant_type == "NONE" and not (k_scale or v_scale), "its cache is quantized")
    if k and v:
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    else:
        heads = split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = (
            heads.slice(1, *span)
            for span in itertools.pairwise(np.cumsum([0, num_heads, kv_num_heads, kv_num_heads]).tolist())
        )
    if q_gain and k_gain:
        q, k = (
            root_mean_square(op, each, gain, epsilon=qk_norm_epsilon)[0] for each, gain in ((q, q_gain), (k, k_gain))
        )
    steps, lengths = q.size(2), last_places.cast(INT64).reshape(-1, 1) + 1
    starts = op.Max(lengths - steps, 0)
    if do_rotary and cos and sin:
        positions = positions or starts + op.range(steps)
        q, k = (rotated(op, each, cos, sin, positions, rotary_interleaved) for each in (q, k))
    cached = past_k.size(2) if past_k else 0
    if past_k and past_v:  # onnxruntime-genai leaves the heads' size open, and attention fuses only if it is fixed
        past_k, past_v = (each.reshape(0, 0, 0, k.size(3)) for each in (past_k, past_v))
    keys = op.larger(total.cast(INT64).entry(0) if total.known is None else total.entry(0), cached)
    places = op.range(keys)
    sources = op.Where(places < starts, places, op.Min(places - starts, steps) + cached).unsqueeze(1, 3)
    sources = op.Expand(sources, [1, kv_num_heads, 1, k.size(3)])
    k, v = (
        op.GatherElements(op.concat(2, *filter(None, (past, new))).pad(2, 0, 1), sources, axis=2)
        for past, new in ((past_k, k), (past_v, v))
    )
    before = local_window_size - 1 if local_window_size > 0 else -1
    queries = (starts + op.range(steps)).unsqueeze(1)
    visible = both(visible_keys(op, queries, keys, before, 0 if causal else -1), places < lengths.trailing(2))
    if score_bias:
        score_bias = score_bias.pad(3, 0, keys - score_bias.size(3))
    if smooth_softmax == 1 and not sinks:
        sinks = op.value(np.zeros(num_heads, q.dtype))
    result, _ = attend(op, q, k, v, scale, softcap=softcap, bias=score_bias, visible=visible, sinks=sinks)
    if before >= 0:  # padding may be too far on to see any token
        result = op.Where((queries - before).trailing(1) < lengths.trailing(2), result, 0)
    return [merge_heads(result), k, v]
