"""Removes what TensorRT would refuse, or has no use for."""

from __future__ import annotations

from trtamp.graph.model import Model
from trtamp.graph.plugin_ops import expand_plugin_nodes, plugin_nodes
from trtamp.passes.context import Context


def drop_unread(model: Model, context: Context) -> int:
    """Dead nodes, and the optional outputs that exporters declare and TensorRT refuses."""
    changes = len(model.nodes())
    model.graph.cleanup()
    nodes, exported = model.nodes(), model.exported()
    for node in (node for node in nodes if node.kind in ("LayerNormalization", "MaxPool")):
        while len(node.outputs) > 1 and not (node.outputs[-1].outputs or node.outputs[-1].name in exported):
            node.outputs.pop()
            changes += 1
    return changes - len(nodes)


def expand_plugins(model: Model, context: Context) -> int:
    """Multicast and Requantize become standard operators, unless the engine gets their library."""
    count = 0 if context.keep_plugins else len(plugin_nodes(model))
    if count:
        expand_plugin_nodes(model)
    return count
