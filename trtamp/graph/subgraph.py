"""Takes parts out of a model's main graph."""

from __future__ import annotations

import graphlib
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import onnx_graphsurgeon as gs

from trtamp.errors import InputError, suggestion
from trtamp.graph.model import Builder, Model, Node, Variable, producer, redirect, walk

_QUANTIZERS = {"QuantizeLinear", "DequantizeLinear"}


def reads(node: Node) -> list[gs.Tensor]:
    """Its inputs, and what its bodies take from the graph around them."""
    found = list(node.inputs)
    for body in node.bodies:
        inner = list(walk(body))
        local = {each.name for other in inner for each in other.outputs}
        local |= {each.name for graph in (body, *(b for other in inner for b in other.bodies)) for each in graph.inputs}
        found += [each for other in inner for each in other.inputs if each.name not in local]
    return [each for each in found if each.name]


def upstream(tensors: Iterable[gs.Tensor], stops: Container[str]) -> tuple[list[Node], list[Variable]]:
    """The nodes that make `tensors` out of `stops` and the model's inputs, in order, and which of those they read."""
    nodes: dict[Node, bool] = {}
    frontier: dict[str, Variable] = {}
    pending = [(maker, False) for maker in map(producer, tensors) if maker]
    while pending:
        node, ready = pending.pop()
        if ready:
            nodes[node] = nodes.pop(node)  # it moves behind all that it needs
        elif node not in nodes:
            nodes[node] = True
            pending.append((node, True))
            for each in (each for each in reads(node) if isinstance(each, gs.Variable)):
                if each.name in stops or not (maker := producer(each)):
                    frontier[each.name] = each
                else:
                    pending.append((maker, False))
    return list(nodes), list(frontier.values())


def part_of(source: Model, outputs: Sequence[gs.Tensor], stops: Container[str]) -> Model:
    """A copy of only the nodes that make `outputs`. It takes the `stops` and the model's inputs that they read."""
    nodes, frontier = upstream(outputs, stops)
    places = {node: index for index, node in enumerate(source.graph.nodes)}
    graph = gs.Graph(sorted(nodes, key=places.__getitem__), frontier, list(outputs), source.graph.name)
    return replace(source, graph=graph).copy()


def excerpt(source: Model, outputs: Sequence[str], stops: Container[str] = ()) -> tuple[Model, dict[str, str]]:
    """The part that computes `outputs`, and the tensor that each of its inputs stands for.

    Each of `stops` that it needs becomes an input, even if it is also an output.
    """
    tensors = source.tensors()
    model = part_of(source, [tensors[name] for name in outputs], stops)
    builder, inputs, origins = Builder(model), [], {}
    for tensor in model.inputs:
        given = builder.variable(f"{tensor.name}/given", tensor.dtype, tensor.shape) if tensor.inputs else tensor
        redirect(tensor, given)
        inputs.append(given)
        origins[given.name] = tensor.name
    model.graph.inputs = inputs
    return model, origins


def sort_nodes(model: Model) -> None:
    """Put the main graph back in topological order."""
    needs = {node: filter(None, map(producer, reads(node))) for node in model.graph.nodes}
    model.graph.nodes = list(graphlib.TopologicalSorter(needs).static_order())


def prefix_ends(model: Model) -> list[int]:
    """The positions of the nodes at which a prefix of the graph may end: never inside a Q/DQ pair."""
    return [index for index, node in enumerate(model.graph.nodes) if node.op not in _QUANTIZERS]


def prefix(source: Model, end: int) -> Model:
    """The nodes up to that position. What the rest would read of them leaves as outputs."""
    part = source.copy()
    kept = part.graph.nodes[: end + 1]
    inside, exported = set(kept), part.exported()
    part.graph.outputs = [
        each
        for node in kept
        for each in node.outputs
        if each.dtype is not None and node.op not in _QUANTIZERS
        if node is kept[-1] or each.name in exported or not inside.issuperset(each.outputs)
    ]
    part.graph.cleanup()
    return part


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
