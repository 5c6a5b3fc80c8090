"""Finds the tensors that mean the same in the FP32 model and in a candidate from any tool."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property

import onnx_graphsurgeon as gs

from trtamp.graph.model import Model, Node, producer
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.graph.subgraph import reads, upstream
from trtamp.numerics import FLOAT_NAMES


@dataclass(frozen=True, eq=False)
class Pairing:
    """A layer is the nodes between one paired tensor and the paired tensors before it."""

    reference: Model
    candidate: Model
    twins: dict[str, str]
    """The candidate's name for each of the reference's tensors, in the reference's order."""

    @cached_property
    def reference_tensors(self) -> dict[str, gs.Tensor]:
        return self.reference.tensors()

    @cached_property
    def candidate_tensors(self) -> dict[str, gs.Tensor]:
        return self.candidate.tensors()

    @cached_property
    def originals(self) -> dict[str, str]:
        return {twin: name for name, twin in self.twins.items()}

    def node(self, name: str) -> Node:
        """The reference's node that makes a paired tensor, and gives the layer its name."""
        return self.reference_tensors[name].inputs[0]

    def reference_nodes(self, name: str) -> list[Node]:
        return upstream([self.reference_tensors[name]], self.twins)[0]

    def candidate_nodes(self, name: str) -> list[Node]:
        return upstream([self.candidate_tensors[self.twins[name]]], self.originals)[0]

    def before(self, name: str) -> list[str]:
        """The paired tensors that the candidate's layer reads."""
        frontier = upstream([self.candidate_tensors[self.twins[name]]], self.originals)[1]
        return [self.originals[each.name] for each in frontier if each.name in self.originals]

    def without(self, names: Iterable[str]) -> Pairing:
        gone = set(names)
        return replace(self, twins={name: twin for name, twin in self.twins.items() if name not in gone})


def pair_tensors(reference: Model, candidate: Model) -> Pairing:
    """By name; and where a tool has renamed most of them, by the order of the operators."""
    ours, theirs, exported = varying(reference), varying(candidate), reference.exported()
    # A tensor that is only rearranged adds no error, and a quantizer before it belongs to the layer after it.
    wanted = [
        name
        for name, each in ours.items()
        if (name in exported and each.dtype is not None and each.dtype.kind in "fiubV")
        or (each.dtype in FLOAT_NAMES and not has(each.inputs[0], Trait.MOVES) and each.inputs[0].op != "Cast")
    ]
    found = {name: theirs[name] for name in wanted if name in theirs}
    if 2 * len(found) < len(wanted) or 2 * sum(is_heavy(ours[name].inputs[0]) for name in found) < sum(
        is_heavy(ours[name].inputs[0]) for name in wanted
    ):
        found = _in_order(ours, theirs) | found
    twins: dict[str, str] = {}
    for name in (name for name in wanted if name in found):
        twin = found[name]
        # Narrow readers may take it before the Cast that has its name.
        while (maker := producer(twin)) and maker.op == "Cast" and maker.inputs[0].name in theirs:
            if maker.inputs[0].dtype not in FLOAT_NAMES or maker.inputs[0].name in ours or name in exported:
                break
            twin = maker.inputs[0]
        if twin.dtype is not None and (twin.dtype in FLOAT_NAMES) == (ours[name].dtype in FLOAT_NAMES):
            twins[twin.name] = name
    return Pairing(reference, candidate, {name: twin for twin, name in twins.items()})


def varying(model: Model) -> dict[str, gs.Variable]:
    """The tensors of the main graph whose values depend on those of the inputs."""
    inputs = {each.name for each in model.inputs}
    found: dict[str, gs.Variable] = {}
    for node in model.graph.nodes:
        if not node.reads_only_shape and any(each.name in found or each.name in inputs for each in reads(node)):
            found |= {each.name: each for each in node.outputs if each.name}
    return found


def _in_order(ours: dict[str, gs.Variable], theirs: dict[str, gs.Variable]) -> dict[str, gs.Variable]:
    added = ("Cast", "QuantizeLinear", "DequantizeLinear")
    sides = [[each for each in side.values() if each.inputs[0].op not in added] for side in (ours, theirs)]
    keys = [[(each.inputs[0].op, _last_sizes(each)) for each in side] for side in sides]
    blocks = SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_matching_blocks()
    return {sides[0][a + step].name: sides[1][b + step] for a, b, size in blocks for step in range(size)}


def _last_sizes(tensor: gs.Variable) -> tuple[int, ...]:
    weight = tensor.inputs[0].operand(1) if is_heavy(tensor.inputs[0]) else None
    shape = (weight.shape or ()) if weight is not None else ()
    return tuple(shape) if all(isinstance(size, int) for size in shape) else ()
