"""Replaces what the target refuses or mistranslates by its exact equivalent."""

from __future__ import annotations

from trtamp.errors import InputError, listed
from trtamp.graph.model import Model, Node
from trtamp.graph.shape_inference import infer_types
from trtamp.passes.context import Context
from trtamp.passes.fold_constants import settle_constants
from trtamp.passes.opset import convert_opset
from trtamp.rewrites.apply import rewrite_nodes
from trtamp.rewrites.table import OPSET, Parser, Row, row_for

_MOST_ROUNDS = 16  # an equivalent may hold operators that need their own
_FAR_MORE = 32


def write_equivalents(model: Model, context: Context) -> int:
    # A plan's names show what was rewritten for the parser that it was made for.
    expanded = {name.rpartition("/")[0] for name in context.planned}
    nested = {node.name for graph in model.graphs()[1:] for node in graph.nodes}

    def choose(node: Node) -> Row | None:
        parser = Parser(is_old=True) if node.name in expanded else context.parser
        return None if node.name in context.planned else row_for(node, parser, node.name in nested)

    rows = list(filter(None, map(choose, model.nodes())))
    if not rows or not _reached(model, min(max(row.opset for row in rows), context.newest_opset or 99)):
        return 0
    count = 0
    for _ in range(_MOST_ROUNDS):
        if not (more := rewrite_nodes(model, choose, context.rewritten)):
            break
        count += more
        _forget_declared_types(model)
        infer_types(model)
        settle_constants(model, context)
    context.notes.extend(each for each in _cost_notes(context) if each not in context.notes)
    return count


def _reached(model: Model, opset: int) -> bool:
    if model.opset < opset:
        try:
            model.become(convert_opset(model, opset))
        except InputError:
            return False  # TensorRT's refusal will name the node
    return model.opset >= OPSET


def _forget_declared_types(model: Model) -> None:
    """A custom operator's outputs had to be declared. Those of its equivalent are inferred."""
    exported = model.exported()
    for tensor in (each for node in model.nodes() if not node.is_custom for each in node.outputs):
        tensor.declared = tensor.declared if tensor.name in exported else None


def _cost_notes(context: Context) -> list[str]:
    costly: dict[str, dict[str, float]] = {}
    for name, (cost, kind) in context.rewritten.costs.items():
        if cost >= _FAR_MORE:
            costly.setdefault(kind, {})[name] = cost
    return [
        f"TensorRT cannot build {listed(costs, 3)} ({kind}) as it stands. Its exact equivalent does about "
        f"{max(costs.values()):,.0f} times the arithmetic."
        for kind, costs in costly.items()
    ]
