"""Ends a graph at tensors of the user's choice."""

from __future__ import annotations

from collections.abc import Sequence

from trtamp.errors import InputError, suggestion
from trtamp.graph.model import Model


def cut_at(model: Model, names: Sequence[str]) -> None:
    """Make these tensors the outputs, and drop the nodes and inputs that they do not need."""
    made = {tensor.name: tensor for node in model.graph.nodes for tensor in node.outputs if tensor.name}
    for name in names:
        if name not in made:
            raise InputError(
                f"--outputs names {name!r}, which no node of the main graph computes.{suggestion(name, made)} "
                "`trtamp inspect MODEL --nodes` lists the tensors."
            )
        if made[name].dtype is None:
            raise InputError(
                f"--outputs names {name!r}, whose type is unknown. Cut at a tensor of a standard operator."
            )
    model.graph.outputs = [made[name] for name in dict.fromkeys(names)]
    model.graph.cleanup()
    model.graph.inputs = [each for each in model.inputs if each.outputs]
