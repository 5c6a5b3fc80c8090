"""Replaces an If whose condition cannot vary by the branch that it takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.errors import InputError
from trtamp.graph.edit import detach
from trtamp.graph.model import Builder, Model, Node, producer, redirect, walk
from trtamp.graph.shape_inference import infer_types
from trtamp.passes.context import Context
from trtamp.passes.fold_constants import settle_constants

Span = tuple[np.ndarray, np.ndarray]
"""The least and the greatest value of each element."""
Shapes = Mapping[str, Sequence[object] | None]

_BRANCHES = {True: "then_branch", False: "else_branch"}
_MOVES = ("Identity", "Squeeze", "Unsqueeze", "Reshape")
_LARGEST_CONDITION = 64  # elements, and steps from the shapes


def fold_branches(model: Model, context: Context) -> int:
    """PyTorch scripts a squeeze as an If whose branches differ in rank. TensorRT refuses those."""
    # Inner ones come first: the engine's sizes may never reach their body, and be wrong for it.
    count = _fold_decided(model, replace(context, sizes={}))
    count += _fold_viable(model, [node for graph in model.graphs()[1:] for node in graph.nodes], context)
    count += _fold_decided(model, context)
    return count + _fold_viable(model, model.nodes(), context)


def _fold_viable(model: Model, candidates: Sequence[Node], context: Context) -> int:
    """If the rest of the model cannot take what one branch gives, every run that succeeds takes the other."""
    count = 0
    for node in (each for each in candidates if each.kind == "If"):
        if node in model.nodes() and _ranks_differ(node):
            viable = [taken for taken in _BRANCHES if _is_valid_with(model, node.name, taken)]
            if len(viable) == 1 and _may_drop(node, not viable[0], context):
                _inline(model, node, viable[0], guessed=True)
                count += 1 + _fold_decided(model, replace(context, sizes={}))
    return count


def _fold_decided(model: Model, context: Context) -> int:
    count = 0
    while any(node.kind == "If" for node in model.nodes()):
        model.graph.cleanup()
        infer_types(model)
        settle_constants(model, context)
        ends = [_shapes_at(model, context, end) for end in (0, 1)]
        spans = {node: _span(node.inputs[0], ends, _LARGEST_CONDITION) for node in model.nodes() if node.kind == "If"}
        decided = {node: bool(span[0].any()) for node, span in spans.items() if span and span[0].any() == span[1].any()}
        if not (decided := {node: taken for node, taken in decided.items() if _may_drop(node, not taken, context)}):
            break
        for node, taken in decided.items():  # inner ones come first
            _inline(model, node, taken)
        count += len(decided)
    return count


def _may_drop(node: Node, branch: bool, context: Context) -> bool:
    return not any(each.name in context.planned for each in walk(node.attrs[_BRANCHES[branch]]))


def _shapes_at(model: Model, context: Context, end: int) -> Shapes:
    """With the engine's smallest inputs, or its largest. Sizes that ONNX can infer grow with the inputs'."""
    if context.sizes:
        model = model.copy()
        for each in (each for each in model.inputs if each.name in context.sizes):
            each.shape = list(context.sizes[each.name][end])
        for each in (each for graph in model.graphs() for each in graph.outputs if each.inputs):
            each.shape = None
        infer_types(model)
    return {name: tensor.shape for name, tensor in model.tensors().items()}


def _span(tensor: gs.Tensor, ends: Sequence[Shapes], steps: int) -> Span | None:
    if isinstance(tensor, gs.Constant):
        return (tensor.values.astype(float),) * 2 if tensor.values.size <= _LARGEST_CONDITION else None
    node = producer(tensor)
    if node is None or not steps:
        return None
    if node.reads_only_shape:
        shapes = [each.get(node.inputs[0].name) for each in ends]
        if shapes[0] is None or shapes[1] is None or len(shapes[0]) != len(shapes[1]):
            return None
        sizes = np.array([[each if isinstance(each, int) else np.nan for each in shape or ()] for shape in shapes])
        sizes = sizes.prod(1) if node.kind == "Size" else sizes[:, node.attrs.get("start") : node.attrs.get("end")]
        return np.nan_to_num(sizes.min(0), nan=0), np.nan_to_num(sizes.max(0), nan=np.inf)
    first = _span(node.inputs[0], ends, steps - 1) if node.inputs else None
    if first is None or node.kind in _MOVES:
        return first
    low, high = first
    if node.kind == "Cast":
        return (
            _truth((low > 0) | (high < 0), (low == 0) & (high == 0))
            if tensor.dtype == bool
            else first
            if tensor.dtype == np.int64 and node.inputs[0].dtype != np.float32
            else None
        )
    if node.kind == "Not":
        return 1 - high, 1 - low
    if node.kind == "Gather" and (index := node.constant(1)) is not None and low.ndim == 1:
        return (low[index], high[index]) if (-len(low) <= index).all() and (index < len(low)).all() else None
    second = _span(node.inputs[1], ends, steps - 1) if len(node.inputs) == 2 and low.size == 1 else None
    return second and _combined(node.kind, first, second)


def _combined(kind: str, first: Span, second: Span) -> Span | None:
    if kind in ("Greater", "GreaterOrEqual"):
        return _combined(kind.replace("Greater", "Less"), second, first)
    (a, b), (c, d) = first, second
    return {
        "Equal": _truth((a == d) & (b == c), (b < c) | (d < a)),
        "Less": _truth(b < c, a >= d),
        "LessOrEqual": _truth(b <= c, a > d),
        "And": (np.minimum(a, c), np.minimum(b, d)),
        "Or": (np.maximum(a, c), np.maximum(b, d)),
        "Add": (a + c, b + d),
        "Sub": (a - d, b - c),
    }.get(kind)


def _truth(surely: np.ndarray, surely_not: np.ndarray) -> Span:
    return np.asarray(surely, float), np.asarray(~surely_not, float)


def _ranks_differ(node: Node) -> bool:
    pairs = zip(*(node.attrs[each].outputs for each in _BRANCHES.values()), strict=True)
    return any(None not in (a.shape, b.shape) and len(a.shape) != len(b.shape) for a, b in pairs)


def _is_valid_with(source: Model, name: str, taken: bool) -> bool:
    model = source.copy()
    try:
        _inline(model, next(node for node in model.nodes() if node.name == name), taken)
        _fold_decided(model, Context())
        infer_types(model, strict=True)
    except InputError:
        return False
    return True


def _inline(model: Model, node: Node, taken: bool, guessed: bool = False) -> None:
    graph = next((each for each in model.graphs() if node in each.nodes), None)
    if graph is None:  # it lay in a branch that has gone
        return
    body, results, builder = node.attrs[_BRANCHES[taken]], list(node.outputs), Builder(model)
    for inner in (each for each in walk(node.attrs[_BRANCHES[not taken]])):
        inner.inputs.clear()
    detach(node)
    for inner in body.nodes:
        inner.inherit(node)
        axes = inner.constant(1) if guessed and inner.kind == "Squeeze" else None
        if axes is not None and axes.size == 1:  # TensorRT checks sizes even in an outer branch that is not taken
            inner.op, inner.attrs = "Gather", {"axis": int(axes.item())}
            inner.inputs[1] = builder.constant(f"{inner.name}/first", np.int64(0))
    for given, result in zip(body.outputs, results, strict=True):
        given.declared = None
        if result.name and (maker := producer(given)):
            redirect(given, result)
            maker.outputs = [result if each is given else each for each in maker.outputs]
    at = graph.nodes.index(node)
    graph.nodes = [*graph.nodes[:at], *body.nodes, *graph.nodes[at + 1 :]]
