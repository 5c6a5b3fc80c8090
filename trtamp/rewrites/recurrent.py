"""Recurrent layers with settings that TensorRT's parser refuses."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from trtamp.graph.model import Node
from trtamp.rewrites.expressions import Ops, Value, require

_TAKE_BETA = {"affine", "scaledtanh", "hardsigmoid"}
_TAKE_ALPHA = {"leakyrelu", "thresholdedrelu", "elu", *_TAKE_BETA}
_SHARED_INPUTS = (0, 4)  # the steps and their lengths; every other has an entry for each direction


def _by_direction(node: Node) -> list[dict[str, Any]]:
    """The activations' attributes. An alpha or beta is listed only for an activation that takes one."""
    names = node.attrs.get("activations", [])
    names = [each.decode() for each in names.strings] if isinstance(names, onnx.AttributeProto) else names
    count = 2 if node.attrs.get("direction") == "bidirectional" else 1
    left = {key: list(node.attrs.get(key, ())) for key in ("activation_alpha", "activation_beta")}
    found = []
    for own in np.array(names, object).reshape(count, -1).tolist():
        settings = {"activations": own}
        for key, takers in zip(left, (_TAKE_ALPHA, _TAKE_BETA), strict=True):
            taken = sum(name.lower() in takers for name in own)
            settings[key], left[key] = left[key][:taken], left[key][taken:]
        found.append({key: each for key, each in settings.items() if each})
    return found


def has_refused_settings(node: Node) -> bool:
    first, *others = _by_direction(node)
    return bool(node.attrs.get("input_forget")) or any(each != first or len(each) > 1 for each in others)


def recurrent(
    op: Ops, *operands: Value | None, direction: str = "forward", input_forget: int = 0, **attrs: Any
) -> list[Value]:
    require(not attrs.get("layout"), "its batch comes first")
    attrs = {key: each for key, each in attrs.items() if not key.startswith("activation")}
    directions, results = ("forward", "reverse") if direction == "bidirectional" else (direction,), []
    for index, (way, settings) in enumerate(zip(directions, _by_direction(op.source), strict=True)):
        own = [
            each if not each or slot in _SHARED_INPUTS else each.slice(0, index, index + 1)
            for slot, each in enumerate(operands)
        ]
        if input_forget:
            require(
                settings.get("activations", ["Sigmoid"])[0].lower() == "sigmoid", "its coupled gates are no sigmoids"
            )
            for slot in (each for each in (1, 2, 3, 7) if each < len(own) and own[each]):
                own[slot] = _coupled(op, op.value(own[slot]), attrs["hidden_size"], 2 if slot == 3 else 1)
        results.append(op.several(op.source.op, len(op.source.outputs), *own, direction=way, **attrs, **settings))
    return [op.concat(0 if slot else 1, *parts) for slot, parts in enumerate(zip(*results, strict=True))]


def _coupled(op: Ops, gates: Value, width: int, sets: int) -> Value:
    """The forget gate is one less the input gate, and 1 - sigmoid(z) is sigmoid(-z). It comes third."""
    parts = [gates.slice(1, start, start + width) for start in range(0, gates.fixed(1, "its size"), width)]
    for first in range(0, 4 * sets, 4):
        parts[first + 2] = -parts[first]
    return op.concat(1, *parts)


def has_unread_steps(node: Node) -> bool:
    """Inside an If, TensorRT-RTX then fails with an internal error."""
    steps, *states = node.outputs
    return not (steps.outputs or steps.declared or node.attrs.get("layout")) and bool(states and states[0].outputs)


def last_state_from_steps(op: Ops, x: Value, *others: Value | None, **attrs: Any) -> list[Value]:
    results = op.several(op.source.op, len(op.source.outputs), x, *others, **attrs)
    steps, lengths, states = results[0], others[3] if len(others) > 3 else None, []
    ways = ("forward", "reverse") if attrs.get("direction") == "bidirectional" else (attrs.get("direction"),)
    for index, way in enumerate(ways):
        own = steps.slice(1, index, index + 1)
        if lengths and way != "reverse":
            last = op.Expand(op.Max(lengths - 1, 0).trailing(1), op.Shape(own.slice(0, 0, 1)))
            own = op.GatherElements(own, last, axis=0)
        states.append(own.at(0, 0 if way == "reverse" else -1))
    return [steps, op.concat(0, *states), *results[2:]]
