"""A graph as the steps that cost time: no views, conversions or arithmetic on shapes."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.attention_blocks import CONVERTING, AttentionBlock, attention_blocks
from trtamp.graph.concrete_shapes import ConcreteShapes
from trtamp.graph.fp4_ops import FP4_QUANTIZE
from trtamp.graph.macs import macs_of
from trtamp.graph.model import Model, Node
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.numerics import FLOAT_NAMES, FP32
from trtamp.speed.habits import Habits

_VIEWS = {*CONVERTING, FP4_QUANTIZE, "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout", "CastLike"}
_ROW_WISE = {
    "Softmax",
    "LogSoftmax",
    "ReduceMax",
    "ReduceMin",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "ArgMax",
    "ArgMin",
    "LpNormalization",
}
_APART = {
    *("MaxPool", "AveragePool", "LpPool", "TopK", "NonMaxSuppression", "NonZero", "CumSum", "GridSample", "RoiAlign"),
    *("ScatterND", "ScatterElements", "LRN", "DeformConv"),
}
_SELECTING = {"Gather", "GatherElements", "GatherND", "Slice"}


class Role(enum.Enum):
    CONV = enum.auto()
    GEMM = enum.auto()
    ATTENTION = enum.auto()
    POINTWISE = enum.auto()
    MOVE = enum.auto()
    ROW_WISE = enum.auto()
    """It needs whole rows, which the epilogue of a tiled kernel does not see."""
    APART = enum.auto()


class Operand(NamedTuple):
    node: str
    slot: int
    tensor: str
    elements: int
    """How many are read."""
    bits: int | None
    """None for a float, whose width the formats give."""


@dataclass(eq=False)
class Step:
    node: str
    op: str
    role: Role
    reads: list[Operand]
    weights: list[Operand]
    writes: dict[str, tuple[int, int | None]]
    """By tensor: its elements, and their bits unless they are floats."""
    macs: float = 0.0
    groups: int = 1
    group_inputs: int = 0
    scores: int = 0
    """For attention: the elements of its matrix of probabilities."""
    head: int = 0
    length: int = 0

    @property
    def is_heavy(self) -> bool:
        return self.role in (Role.CONV, Role.GEMM, Role.ATTENTION)

    @property
    def keeps_values(self) -> bool:
        """TensorRT moves a quantizer up through such a step."""
        return self.role is Role.MOVE or self.op == "MaxPool"

    @property
    def is_generated(self) -> bool:
        return self.role in (Role.POINTWISE, Role.MOVE, Role.ROW_WISE)


class Steps(NamedTuple):
    steps: list[Step]
    inputs: dict[str, tuple[int, int]]
    """By tensor: its elements and their bits."""
    outputs: dict[str, tuple[int, int]]


def steps_of(model: Model, shapes: ConcreteShapes, habits: Habits) -> Steps:
    """The body of an If or a Loop counts once."""
    blocks = {
        each.context: each
        for graph in model.graphs()
        for each in attention_blocks(graph)
        if each.scores.inputs[1].name not in shapes.fixed
    }
    inner = {node for each in blocks.values() for node in (each.scores, *each.between)}
    parts: dict[str, list[tuple[str, int]]] = {}

    def stored(tensor: gs.Tensor) -> list[tuple[str, int]]:
        return parts.get(tensor.name) or [(tensor.name, shapes.size(tensor))]

    def operands(nodes: Sequence[Node], fixed: bool) -> list[Operand]:
        made = {each.name for node in nodes for each in node.outputs}
        return [
            Operand(
                node.name,
                slot,
                name,
                min(size, shapes.size(node.outputs[0])) if node.op in _SELECTING else size,
                _bits(each),
            )
            for node in nodes
            for slot, each in enumerate(node.inputs[:1] if node.op in _VIEWS else node.inputs)
            if each.name and each.name not in made and (each.name in shapes.fixed) == fixed
            for name, size in stored(each)
        ]

    steps = []
    for node in model.nodes():
        if node in inner or node.bodies or node.outputs[0].name in shapes.fixed:
            continue
        if node.kind in _VIEWS:
            parts[node.outputs[0].name] = stored(node.inputs[0])
        elif habits.joins_in_place and _is_cut_or_join_of_channels(node, shapes):
            whole = [
                part for each in (node.inputs if node.op == "Concat" else node.inputs[:1]) for part in stored(each)
            ]
            total = sum(size for _, size in whole) or 1
            for each in node.outputs:
                parts[each.name] = [(name, size * shapes.size(each) // total) for name, size in whole]
        else:
            nodes = [blocks[node].scores, *blocks[node].between, node] if node in blocks else [node]
            writes = {each.name: (shapes.size(each), _bits(each)) for each in node.outputs if each.name}
            step = Step(node.name, node.op, _role(node), operands(nodes, False), operands(nodes, True), writes)
            steps.append(_with_arithmetic(step, node, blocks.get(node), shapes))

    def edge(tensors: Sequence[gs.Tensor]) -> dict[str, tuple[int, int]]:
        return {
            name: (size, 8 * np.dtype(each.dtype or FP32).itemsize) for each in tensors for name, size in stored(each)
        }

    return Steps(steps, edge(model.inputs), edge(model.outputs))


def _bits(tensor: gs.Tensor) -> int | None:
    return None if tensor.dtype is None or tensor.dtype in FLOAT_NAMES else 8 * np.dtype(tensor.dtype).itemsize


def _is_cut_or_join_of_channels(node: Node, shapes: ConcreteShapes) -> bool:
    return node.kind in ("Concat", "Split") and node.attrs.get("axis") == 1 and len(shapes.of[node.outputs[0].name]) > 3


def _role(node: Node) -> Role:
    if is_heavy(node):
        return Role.CONV if node.op.startswith("Conv") else Role.ATTENTION if node.op == "Attention" else Role.GEMM
    if node.is_custom or node.op in _APART:
        return Role.APART
    if node.op in _ROW_WISE or has(node, Trait.REDUCES | Trait.STABLE):
        return Role.ROW_WISE
    return Role.MOVE if has(node, Trait.MOVES) and node.op != "Where" else Role.POINTWISE


def _with_arithmetic(step: Step, node: Node, block: AttentionBlock | None, shapes: ConcreteShapes) -> Step:
    if not step.is_heavy:
        return step
    first, second = (shapes.of[each.name] or (1,) for each in (node.inputs[0], node.inputs[:2][-1]))
    result = shapes.of[next(iter(step.writes))] or (1,)
    if block:
        head = (shapes.of[block.scores.inputs[0].name] or (1,))[-1]
        step.role, step.scores, step.head, step.length = Role.ATTENTION, math.prod(first), head, first[-1]
        step.macs = step.scores * (head + result[-1])
        return step
    weights = sum(each.elements for each in step.weights)
    keys = second[-2:][0]
    step.macs = macs_of(
        node.op, math.prod(first), math.prod(second), math.prod(result), first[-1], second[0], keys, weights
    )
    if step.role is Role.CONV and len(second) > 2:
        step.groups = node.attrs.get("group", 1)
        step.group_inputs = first[1] // step.groups
    return step
