"""Takes nodes out of a graph: those of chosen operators, or those that only training needs."""

from __future__ import annotations

from collections.abc import Collection

import onnx_graphsurgeon as gs

from trtamp.errors import InputError, suggestion
from trtamp.graph.edit import bypass, drop_detached, hand_result_to_producer, is_left_in_training, is_private
from trtamp.graph.model import Model, Node
from trtamp.graph.op_table import Trait, has, is_heavy

_RESIZING = {"Pad", "Resize", "Upsample", "ReduceMax", "ReduceMin", "TopK", "GridSample", "RoiAlign", "CenterCropPad"}


def remove_operators(model: Model, operators: Collection[str]) -> int:
    """Each node gives way to its first input that is not constant. It is an error if a shape or type would change."""
    nodes = [node for node in model.nodes() if node.op in operators or node.kind in operators]
    for name in operators:
        if not any(name in (node.op, node.kind) for node in nodes):
            hint = suggestion(name, {node.op for node in model.nodes()})
            raise InputError(f"--remove {name!r} matches no node.{hint} `trtamp inspect MODEL` lists the operators.")
    exported = model.exported()
    for node in nodes:
        if obstacle := _obstacle(node, exported):
            raise InputError(f"The {node.op} {node.name!r} cannot be removed: {obstacle}. Drop it from --remove.")
    _remove(model, nodes)
    return len(nodes)


def switch_to_test_mode(model: Model) -> int:
    """BatchNormalization uses its stored statistics, and Dropout goes. Outputs that were running statistics go too."""
    norms = [node for node in model.nodes() if node.kind == "BatchNormalization" and is_left_in_training(node)]
    inner = {each.name for graph in model.graphs()[1:] for each in graph.outputs}
    for norm in norms:
        statistics = [each for each in norm.outputs[1:] if each.name]
        if read := [each.name for each in statistics if each.outputs or each.name in inner]:
            raise InputError(
                f"The graph reads {read[0]!r}, a statistic that {norm.name!r} makes only in training. Export the model "
                "for inference."
            )
        model.graph.outputs = [each for each in model.outputs if each.name not in {made.name for made in statistics}]
        norm.outputs = norm.outputs[:1]
        norm.attrs.pop("training_mode", None)
    exported = model.exported()
    dropouts = [node for node in model.nodes() if node.kind == "Dropout"]
    masked = [node for node in dropouts if _has_other_results(node, exported)]
    switched = [node for node in masked if is_left_in_training(node)]
    switches = {each.name for node in dropouts for each in node.inputs[1:]}
    for node in switched:  # its mask is then all true
        node.inputs = node.inputs[:1]
    _remove(model, [node for node in dropouts if node not in masked])
    model.graph.inputs = [each for each in model.inputs if each.outputs or each.name not in switches]
    return len(norms) + len(dropouts) - len(masked) + len(switched)


def _remove(model: Model, nodes: list[Node]) -> None:
    exported = model.exported()
    neighbours = {node: members for graph in model.graphs() for members in [set(graph.nodes)] for node in members}
    for node in nodes:
        bypass(node, _data_slot(node), exported)
        if node.outputs and is_private(node.inputs[0], neighbours[node], exported):
            hand_result_to_producer(node)
    drop_detached(model)
    if nodes:
        model.graph.cleanup()


def _data_slot(node: Node) -> int:
    operands = node.inputs[:1] if node.op == "Dropout" else node.inputs
    usable = (slot for slot, each in enumerate(operands) if each.name and isinstance(each, gs.Variable))
    return next((slot for slot in usable if node.inputs[slot].dtype == node.outputs[0].dtype), 0)


def _has_other_results(node: Node, exported: set[str]) -> bool:
    return any(each.name and (each.outputs or each.name in exported) for each in node.outputs[1:])


def _obstacle(node: Node, exported: set[str]) -> str | None:
    if not node.inputs or _has_other_results(node, exported):
        return "it has no input" if not node.inputs else "more than one of its outputs is used"
    source, result = node.inputs[_data_slot(node)], node.outputs[0]
    if source.dtype != result.dtype:
        return f"it turns {source.dtype} into {result.dtype}"
    before, after = (None if each.shape is None else list(each.shape) for each in (source, result))
    if before is not None and after is not None and None not in (*before, *after):
        return None if before == after else f"it turns the shape {before} into {after}"
    reshapes = is_heavy(node) or has(node, Trait.MOVES | Trait.REDUCES) or "Pool" in node.op or node.op in _RESIZING
    pairs = zip(before or (), after or (), strict=False)
    differs = any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in pairs)
    return "it may change the shape" if differs or (reshapes and node.op != "Identity") else None
