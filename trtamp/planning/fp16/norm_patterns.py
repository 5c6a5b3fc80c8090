"""Finds spelled-out normalisations and softmaxes, and cancellation.

Whatever an exporter makes of one, it divides by a statistic (or takes its root or logarithm). Squares and sums
overflow FP16, and the epsilon that guards an all-zero row underflows, on inputs that calibration may never show.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, producer
from trtamp.graph.op_table import Trait, has
from trtamp.numerics import FloatType
from trtamp.planning.analysis import GraphAnalysis, is_light
from trtamp.planning.fp16.intervals import small_power

_LONGEST_FORMULA = 16
_WORST_LOSS = {"fp16": 64.0, "bf16": 16.0}  # operands over result: 5 of FP16's 11 bits would be left
_SMALLEST_OFFSET = 16.0


def statistic_nodes(analysis: GraphAnalysis) -> dict[Node, str]:
    from_shapes = _from_shapes(analysis)
    found: dict[Node, str] = {}
    for node in analysis.signatures:
        divisor = _divisor(node)
        if divisor is None or isinstance(divisor, gs.Constant) or divisor.name in from_shapes:
            continue
        reason = f"part of the division or root at {node.name!r}"
        found[node] = "divides by, or takes the root of, a computed value"
        for member in _formula(divisor, analysis):
            found.setdefault(member, reason)
        if node.op in ("Reciprocal", "Pow") or (node.op == "Div" and node.constant(0) is not None):
            for member in _users_of_inverse(node):
                found.setdefault(member, reason)
    return {node: reason for node, reason in found.items() if node in analysis.signatures}


def cancelling_nodes(analysis: GraphAnalysis, low: FloatType) -> dict[Node, str]:
    """Nodes around values whose differences matter and are small beside them."""
    loss = _WORST_LOSS[low]
    found: dict[Node, str] = {}
    pending: list[gs.Tensor] = []
    for node in analysis.signatures:
        operands = [
            each for each in analysis.operands(node) if isinstance(each, gs.Variable) and each.name in analysis.ranges
        ]
        result = analysis.peak(node.outputs[0]) if node.kind in ("Add", "Sub", "Sum") else None
        for operand in operands:
            span = analysis.ranges[operand.name]
            swamped = span.peak >= _SMALLEST_OFFSET and 0 < (span.hi - span.lo) * loss < span.peak
            cancels = (
                result
                and operand.name not in analysis.loose
                and len(operands) > 1
                and result * loss < span.peak < float("inf")
            )
            if swamped or cancels:
                found[node] = f"{operand.name!r} holds small differences of values near {span.peak:.3g}"
                pending.append(operand)
    while pending:
        tensor = pending.pop()
        maker = producer(tensor)
        if maker is not None and maker in analysis.signatures:
            fresh = maker not in found
            found.setdefault(maker, f"{tensor.name!r} holds small differences of large values")
            large = (
                each
                for each in analysis.operands(maker)
                if (analysis.peak(each) or 0) * 4 >= (analysis.peak(tensor) or 0)
            )
            pending += large if fresh and is_light(maker) else ()
    return found


def _divisor(node: Node) -> gs.Tensor | None:
    if node.kind == "Div":
        return node.inputs[1]
    if node.kind in ("Reciprocal", "Log", "Sqrt") or (node.kind == "Pow" and not small_power(node)):
        return node.inputs[0]
    return None


def _from_shapes(analysis: GraphAnalysis) -> set[str]:
    names: set[str] = set()
    for node in analysis.model.nodes():
        variables = [each.name for each in node.inputs if each.name and isinstance(each, gs.Variable)]
        if node.reads_only_shape or (variables and names.issuperset(variables)):
            names.update(each.name for each in node.outputs)
    return names


def _formula(divisor: gs.Tensor, analysis: GraphAnalysis) -> set[Node]:
    """Back from a divisor to its reductions, and past those through squares, exponentials and centring."""
    members: set[Node] = set()
    pending = [(divisor, False)]
    while pending and len(members) < _LONGEST_FORMULA:
        tensor, reduced = pending.pop(0)
        node = producer(tensor)
        if node is None or node in members or node not in analysis.signatures:
            continue
        if not is_light(node) or (reduced and not _prepares_a_sum(node)):
            continue
        members.add(node)
        reduces = has(node, Trait.REDUCES) or node.op in ("GlobalAveragePool", "AveragePool", "ReduceMax")
        pending += [(each, reduced or reduces) for each in analysis.operands(node)]
    return members


def _prepares_a_sum(node: Node) -> bool:
    if node.op == "Sub":
        centre = producer(node.inputs[1])
        return centre is not None and centre.op in ("ReduceMean", "GlobalAveragePool")
    square = node.op == "Mul" and node.inputs[0] is node.inputs[1]
    return square or node.op in ("Pow", "Abs", "Exp") or has(node, Trait.REDUCES)


def _users_of_inverse(node: Node) -> list[Node]:
    """The products with 1/x, which is huge on an all-zero row. A gain may be multiplied in first."""
    users: list[Node] = []
    pending = list(node.outputs[0].outputs)
    while pending and len(users) < _LONGEST_FORMULA:
        user = pending.pop()
        if user.kind == "Mul" or has(user, Trait.MOVES):
            users.append(user)
            with_gain = user.kind != "Mul" or any(isinstance(each, gs.Constant) for each in user.inputs)
            pending += user.outputs[0].outputs if with_gain else ()
    return users
