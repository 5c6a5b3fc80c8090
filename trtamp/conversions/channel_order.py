"""Moves the channel axis of a model's images. ONNX's Conv is channel-first only, so Transposes go at the interface."""

from __future__ import annotations

from collections.abc import Collection

import onnx_graphsurgeon as gs

from trtamp.errors import InputError, listed
from trtamp.graph.edit import detach, drop_detached, hand_result_to_producer
from trtamp.graph.model import Builder, Model, Node, Variable, producer, redirect
from trtamp.graph.op_table import Trait, has, is_heavy

_CHANNEL_FIRST = {
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "LRN"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "DepthToSpace", "SpaceToDepth"),
}
_KEEP_AXES = {"Identity", "Concat", "Slice", "Split", "Where", "Tile"}


def permutation(rank: int, last: bool) -> list[int]:
    """Of the Transpose that puts the channels last, or first."""
    return [0, *range(2, rank), 1] if last else [0, rank - 1, *range(1, rank - 1)]


def images_to_move(model: Model, last: bool, names: Collection[str] = ()) -> list[str]:
    """`names`, or else the inputs and outputs that the layers next to them show to have the other layout.

    Where no layer shows anything, they are all those with four axes.
    """
    ranked = {each.name: each for each in (*model.inputs, *model.outputs) if len(each.shape or ()) > 2}
    if wrong := [name for name in names if name not in ranked]:
        raise InputError(
            f"{listed(wrong)} is not an input or output with three or more axes. Those are: {listed(ranked) or 'none'}."
        )
    if names:
        return list(dict.fromkeys(names))
    layouts = {name: is_channels_last(each, forward=not each.inputs) for name, each in ranked.items()}
    if any(each is not None for each in layouts.values()):
        return [name for name, is_last in layouts.items() if is_last is (not last)]
    if not (found := [name for name, each in ranked.items() if len(each.shape) == 4]):
        raise InputError("No input or output looks like an image. Name those to transpose with --layout-of.")
    return found


def move_channels(model: Model, last: bool, names: Collection[str] = ()) -> int:
    """Names and order stay. A Transpose that is already there and does the opposite goes."""
    chosen, builder, exported = images_to_move(model, last, names), Builder(model), model.exported()
    if through := [each.name for each in model.inputs if each.name in chosen and each.name in exported]:
        raise InputError(f"{listed(through)} is both an input and an output. Name the others with --layout-of.")
    for outer in [each for each in model.inputs if each.name in chosen]:
        wanted = permutation(len(outer.shape), last)
        inner = _turned(outer, wanted, builder)
        redirect(outer, inner)
        for reader in [
            each for each in inner.outputs if _permutes(each, wanted) and each.outputs[0].name not in exported
        ]:
            redirect(reader.outputs[0], outer)
            detach(reader)
        if inner.outputs:
            builder.add("Transpose", [outer], inner, perm=permutation(len(wanted), not last))
    model.graph.nodes = [*builder.take(), *model.graph.nodes]
    for outer in {each.name: each for each in model.outputs if each.name in chosen}.values():
        maker, wanted = outer.inputs[0], permutation(len(outer.shape), last)
        inner = _turned(outer, wanted, builder)
        undoes = _permutes(maker, permutation(len(wanted), not last)) and not outer.outputs
        if undoes and maker.inputs[0].inputs and maker.inputs[0].name not in exported:
            hand_result_to_producer(maker)
        else:
            redirect(outer, inner)
            maker.outputs = [inner if each is outer else each for each in maker.outputs]
            builder.add("Transpose", [inner], outer, perm=wanted)
    model.graph.nodes = [*model.graph.nodes, *builder.take()]
    drop_detached(model)
    return len(chosen)


def _turned(outer: Variable, wanted: list[int], builder: Builder) -> Variable:
    """Gives `outer` its new shape, and returns a tensor with the old one."""
    inner = builder.variable(f"{outer.name}/inner", outer.dtype, outer.shape)
    outer.shape = [outer.shape[axis] for axis in wanted]
    return inner


def _permutes(node: Node, order: list[int]) -> bool:
    return node.kind == "Transpose" and node.attrs.get("perm") == order


def is_channels_last(start: Variable, forward: bool) -> bool | None:
    """Follows the tensor into the graph, through nodes that keep its axes, to a layer that needs channels first."""
    rank = len(start.shape)
    pending: list[tuple[gs.Tensor, bool]] = [(start, False)]
    seen: set[Node] = set()
    for tensor, transposed in pending:
        for node in tensor.outputs if forward else filter(None, [producer(tensor)]):
            if node.kind in _CHANNEL_FIRST:
                return transposed
            turns = not transposed and _permutes(node, permutation(rank, not forward))
            keeps = node.kind in _KEEP_AXES or not (is_heavy(node) or has(node, Trait.MOVES))
            if node not in seen and (turns or keeps):
                seen.add(node)
                further = node.outputs if forward else node.inputs
                pending += [(each, transposed or turns) for each in further if len(each.shape or ()) == rank]
    return None
