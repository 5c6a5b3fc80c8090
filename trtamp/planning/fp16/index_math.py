"""Finds arithmetic on shapes, indices and coordinates, where one rounding step changes the answer."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, producer
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.numerics import FLOAT_NAMES
from trtamp.planning.analysis import GraphAnalysis, is_light

_PIXELS = 256.0  # from here on, an FP16 step is a quarter of a pixel
_PHASE = 16.0  # from here on, an FP16 step is a degree


def exact_nodes(analysis: GraphAnalysis) -> dict[Node, str]:
    found = _from_integers(analysis)
    pending = [(tensor, node) for node in analysis.signatures for tensor in _positions(node, analysis)]
    found |= {node: "its inputs are positions" for _, node in pending}
    # A Resize may itself be narrow: its roi and scales keep their types.
    pending += [(tensor, node) for node in analysis.signatures if node.kind == "Resize" for tensor in node.inputs[1:3]]
    seen = set()
    while pending:
        tensor, user = pending.pop()
        node = producer(tensor)
        if node is None or node in seen or node not in analysis.signatures:
            continue
        seen.add(node)
        # A learned layer's output is an estimate anyway. A MatMul of positions and frequencies is not.
        if not is_light(node) and (not is_heavy(node) or not all(_is_counted(each, found) for each in node.inputs)):
            continue
        found.setdefault(node, f"computes positions for {user.name!r}")
        for operand in analysis.operands(node):
            if not (operand.name in analysis.learned and any(map(is_heavy, operand.outputs))):
                pending.append((operand, user))
    return _coordinates(analysis) | found


def _is_counted(tensor: gs.Tensor, found: dict[Node, str]) -> bool:
    maker = producer(tensor)
    return isinstance(tensor, gs.Constant) or maker in found or _makes_counts(maker)


def _makes_counts(node: Node | None) -> bool:
    """Whether it makes floats from numbers that 16 bits may not hold. Bytes and booleans fit."""
    if node is not None and node.kind in ("Cast", "CastLike"):
        source = node.inputs[0].dtype
        return source is not None and source not in FLOAT_NAMES and source.itemsize > 1
    return node is not None and node.kind == "Range"


def _from_integers(analysis: GraphAnalysis) -> dict[Node, str]:
    found: dict[Node, str] = {}
    for node in analysis.signatures:
        operands = analysis.operands(node)
        counted = all(_is_counted(each, found) for each in operands)
        if is_light(node) and counted and any(isinstance(each, gs.Variable) for each in operands):
            found[node] = "computes on whole numbers or shapes"
    return found


def _positions(node: Node, analysis: GraphAnalysis) -> Iterator[gs.Tensor]:
    """The node's float inputs that it reads as positions."""
    floats = [each for each in node.inputs if each.dtype in FLOAT_NAMES]
    to_integer = node.kind == "Cast" and node.outputs[0].dtype is not None and node.outputs[0].dtype.kind in "iu"
    phase = node.kind in ("Sin", "Cos") and (analysis.peak(floats[0]) or _PHASE) >= _PHASE
    if node.kind in ("GridSample", "RoiAlign", "MaxRoiPool"):
        yield node.inputs[1]
    elif to_integer or phase or has(node, Trait.INDEXES):
        yield from floats


def _coordinates(analysis: GraphAnalysis) -> dict[Node, str]:
    """Large values on their way out of the model, such as boxes in pixels, past the last layer that could be fast."""
    tail: set[Node] = set()
    for node in reversed(analysis.model.graph.nodes):
        readers = [reader for each in node.outputs for reader in each.outputs if not reader.reads_only_shape]
        if (is_light(node) or node.is_custom) and tail.issuperset(readers):
            tail.add(node)
    found: dict[Node, str] = {}
    for node in (node for node in analysis.signatures if node in tail):
        operands = analysis.operands(node)
        scaled = any(isinstance(each, gs.Constant) and (analysis.peak(each) or 0) > 1 for each in operands)
        large = any((analysis.peak(each) or 0) > _PIXELS for each in analysis.results(node))
        if any(producer(each) in found for each in operands) or (scaled and large and node.op in ("Mul", "Add", "Sub")):
            found[node] = "computes large output values, such as coordinates"
    return found
