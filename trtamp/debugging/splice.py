"""Puts some layers of one model into the other."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from trtamp.graph.model import Builder, Model, redirect
from trtamp.graph.subgraph import part_of, sort_nodes


def splice(host: Model, donor: Model, twins: Mapping[str, str], chosen: Collection[str]) -> Model:
    """`twins` has the donor's name for each of the host's paired tensors. The `chosen` ones get the donor's layers.

    Values pass from one such layer to the next in the donor's types, and are cast wherever the two models meet.
    """
    model, offered = host.copy(), donor.tensors()
    kept = {twin: name for name, twin in twins.items() if name not in chosen}
    spare = part_of(donor, [offered[twins[name]] for name in chosen], kept)
    ours, theirs, builder = model.tensors(), spare.tensors(), Builder(model)
    nodes, frontier = spare.graph.nodes, spare.inputs
    edges = [(each, ours[kept.get(each.name) or each.name]) for each in frontier]
    for tensor in (each for each in theirs.values() if each.name):
        tensor.name = builder.tensor_names.fresh(tensor.name)
    for node in spare.nodes():
        node.name = builder.node_names.fresh(node.name)
    for wanted, given in edges:
        if given.dtype != wanted.dtype:
            given = builder.cast(given, builder.variable(f"{given.name}/lent", wanted.dtype))
        redirect(wanted, given)
    for name in chosen:
        maker = ours[name].inputs[0]
        slot = next(slot for slot, each in enumerate(maker.outputs) if each is ours[name])
        maker.outputs[slot] = builder.variable(f"{name}/replaced", ours[name].dtype)
        builder.cast(theirs[twins[name]], ours[name])
    model.graph.nodes += [*nodes, *builder.take()]
    domains = {entry.domain for entry in model.header.opset_import}
    model.header.opset_import.extend(entry for entry in donor.header.opset_import if entry.domain not in domains)
    sort_nodes(model)
    model.graph.cleanup()
    return model
