"""TopK of more than TensorRT's 3,840, in rounds."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, producer
from trtamp.numerics import is_float
from trtamp.rewrites.expressions import Ops, Value

LARGEST_K = 3840


def _bound(k: gs.Tensor) -> int | None:
    """Detectors ask for the lesser of a constant and the number of boxes."""
    if isinstance(k, gs.Constant):
        return int(k.values.min()) if k.values.size else None
    maker = producer(k)
    if maker and maker.kind in ("Cast", "Reshape", "Unsqueeze", "Squeeze", "Identity", "ReduceMin"):
        return _bound(maker.inputs[0])
    lesser = maker.inputs if maker and maker.kind in ("Min", "Concat") else ()
    return min((each for each in map(_bound, lesser) if each is not None), default=None)


def may_ask_for_too_many(node: Node) -> bool:
    """With a K that varies, TensorRT builds the engine and fails only when it runs."""
    return len(node.inputs) > 1 and (_bound(node.inputs[1]) or 0) > LARGEST_K


def top_k(op: Ops, x: Value, k: Value, *, axis: int = -1, largest: int = 1, **_: int) -> list[Value]:
    most = _bound(k.tensor) or 0
    limits = ml_dtypes.finfo(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)
    sign, edge = (-1, limits.min) if largest else (1, limits.max)
    # What has been taken must rank below all else, a mask's infinities included.
    taken, last = (sign * np.inf, edge) if is_float(x.dtype) else (edge, edge - sign)
    rounds, op.cost = [], most / LARGEST_K
    with op.exact():
        left = op.add("Max" if largest else "Min", x, last)
        left = left if k.known is not None else left.pad(axis, 0, op.larger(most - x.size(axis), 0), taken)
        for start in range(0, most, LARGEST_K):
            rounds.append(op.several("TopK", 2, left, [min(LARGEST_K, most - start)], axis=axis, largest=largest)[1])
            left = op.ScatterElements(
                left, rounds[-1], op.Expand(np.asarray(taken, x.dtype), op.Shape(rounds[-1])), axis=axis
            )
    indices = op.concat(axis, *rounds)
    indices = indices if k.known is not None else indices.slice(axis, 0, k)
    return [op.GatherElements(x, indices, axis=axis), indices]
