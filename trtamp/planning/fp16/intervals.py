"""Ranges that follow from other ranges.

Measuring every tensor would double the time of calibration, mostly by undoing the runtime's fusions. So a tensor is
measured only where interval arithmetic would say too little, and the rest are bounded from their neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.artifacts.calibration import Range, Ranges
from trtamp.graph.model import Model, Node
from trtamp.graph.op_table import Trait, has
from trtamp.numerics import FLOAT_NAMES, FP32, amp_cast

ANY = Range(-math.inf, math.inf)
_UNIT, _SIGNED_UNIT = Range(0.0, 1.0), Range(-1.0, 1.0)

Rule = Callable[[Node, Sequence[Range]], Range]


def _hull(*values: float) -> Range:
    numbers = [0.0 if math.isnan(value) else value for value in values]  # only 0 * inf, where 0 is the limit
    return Range(min(numbers), max(numbers))


def _product(node: Node, spans: Sequence[Range]) -> Range:
    if node.inputs[0] is node.inputs[1]:
        return _squared(spans[0])
    return _hull(*(a * b for a in spans[0] for b in spans[1]))


def _squared(span: Range) -> Range:
    return _hull(span.lo * span.lo, span.hi * span.hi, *([0.0] if span.lo < 0 < span.hi else []))


def _quotient(_: Node, spans: Sequence[Range]) -> Range:
    return ANY if spans[1].lo <= 0 <= spans[1].hi else _hull(*(a / b for a in spans[0] for b in spans[1]))


def _power(node: Node, spans: Sequence[Range]) -> Range:
    return _squared(spans[0]) if small_power(node) == 2 else _hull(*(end * end * end for end in spans[0]))


def _clipped(node: Node, spans: Sequence[Range]) -> Range:
    floor = spans[1] if node.operand(1) is not None else Range(-math.inf, -math.inf)
    ceiling = spans[2] if node.operand(2) is not None else Range(math.inf, math.inf)
    return _hull(*(min(max(value, low), high) for value, low, high in zip(spans[0], floor, ceiling, strict=True)))


def _convolved(node: Node, spans: Sequence[Range]) -> Range:
    weight = amp_cast(node.inputs[1].values, FP32)
    gain = float(np.abs(weight).reshape(len(weight), -1).sum(1).max(initial=0))
    peak = gain * spans[0].peak + (spans[2].peak if node.operand(2) is not None else 0)
    return _hull(-peak, peak)


def _joined(node: Node, spans: Sequence[Range]) -> Range:
    floats = [span for span, tensor in zip(spans, node.inputs, strict=True) if tensor.dtype in FLOAT_NAMES]
    zero = [] if has(node, Trait.MOVES) or node.op in ("MaxPool", "Cast") else [0.0]
    return _hull(*(end for span in floats or [ANY] for end in span), *zero)


def _gated(_: Node, spans: Sequence[Range]) -> Range:
    """x times a gate in [0, 1] that closes for negative x."""
    return Range(max(min(spans[0].lo, 0.0), -0.5), max(spans[0].hi, 0.0))


RULES: dict[str, Rule] = {
    "Add": lambda _, spans: _hull(spans[0].lo + spans[1].lo, spans[0].hi + spans[1].hi),
    "Sub": lambda _, spans: _hull(spans[0].lo - spans[1].hi, spans[0].hi - spans[1].lo),
    "Mul": _product,
    "Div": _quotient,
    "Pow": _power,
    "Neg": lambda _, spans: Range(-spans[0].hi, -spans[0].lo),
    "Relu": lambda _, spans: Range(max(spans[0].lo, 0.0), max(spans[0].hi, 0.0)),
    "Clip": _clipped,
    "Conv": _convolved,
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), lambda *_: _UNIT),
    **dict.fromkeys(("Tanh", "Erf", "Sin", "Cos", "Softsign"), lambda *_: _SIGNED_UNIT),
    **dict.fromkeys(("Gelu", "HardSwish", "Mish"), _gated),
    **dict.fromkeys(("MaxPool", "AveragePool", "LeakyRelu", "Pad", "Cast"), _joined),
}
_ALWAYS_BOUNDED = {"Sigmoid", "HardSigmoid", "Softmax", "Tanh", "Erf", "Sin", "Cos", "Softsign"}


def small_power(node: Node) -> int | None:
    """2 or 3 for a Pow with that constant exponent."""
    exponent = node.constant(1) if node.kind == "Pow" else None
    return int(exponent.flat[0]) if exponent is not None and exponent.size == 1 and exponent.flat[0] in (2, 3) else None


def _rule_for(node: Node) -> Rule | None:
    if any(each.name and each.dtype is None for each in node.inputs) or (node.kind == "Pow" and not small_power(node)):
        return None
    if (node.kind == "Conv" and node.constant(1) is None) or (
        node.kind == "Cast" and node.inputs[0].dtype not in FLOAT_NAMES
    ):
        return None
    return _joined if has(node, Trait.MOVES) else RULES.get(node.kind)


def _variables(node: Node) -> list[gs.Tensor]:
    """Its distinct float operands that are not constant."""
    found = {each.name: each for each in node.inputs if each.dtype in FLOAT_NAMES and isinstance(each, gs.Variable)}
    return list(found.values())


def tensors_to_measure(model: Model) -> list[str]:
    wanted = [each for graph in model.graphs() for each in graph.inputs] + model.outputs
    gates: set[str] = set()  # bounded whatever the data
    convolved: set[str] = set()  # bounded only through a Conv's weights
    for node in model.nodes():
        operands, outputs = _variables(node), [each.name for each in node.outputs]
        free = [each for each in operands if each.name not in gates]
        loose = [each for each in operands if each.name in convolved]
        if node.op == "Conv":
            wanted.append(node.inputs[0])  # so that loose bounds never build on each other
        if _rule_for(node) is None or (node.op == "Div" and node.constant(1) is None):
            wanted += [*node.outputs, *(each for each in loose if each.inputs[0].op != "Conv")]
        elif node.op in _ALWAYS_BOUNDED or not free:
            gates.update(outputs)
        elif node.op == "Conv" or (loose and node.op != "Sub"):
            convolved.update(outputs)
        elif node.op in ("Add", "Sub", "Mul") and len(free if node.op == "Mul" else operands) > 1:
            wanted += node.outputs
        convolved.difference_update(each.name for each in operands if node.op == "Conv")
    floats = (each for each in wanted if each.dtype in FLOAT_NAMES and isinstance(each, gs.Variable))
    return list(dict.fromkeys(each.name for each in floats))


def infer_ranges(model: Model, measured: Ranges) -> tuple[dict[str, Range], set[str]]:
    """A range for every float tensor that has one, and the names of those that may be far too wide."""
    ranges = dict(measured)
    loose: set[str] = set()
    for constant in model.constants():
        if constant.dtype in FLOAT_NAMES and constant.values.size:
            values = amp_cast(constant.values, FP32)
            ranges[constant.name] = _hull(float(values.min()), float(values.max()))
    for node in model.nodes():
        rule = _rule_for(node)
        outputs = [each.name for each in node.outputs if each.dtype in FLOAT_NAMES and each.name not in ranges]
        operands = _variables(node)
        known = node.op in _ALWAYS_BOUNDED or all(each.name in ranges for each in operands)
        if rule and outputs and known:
            span = rule(node, [ranges.get(each.name, Range(0.0, 0.0)) for each in node.inputs])
            ranges |= dict.fromkeys(outputs, span)
            combines = len(operands) > 1 and not has(node, Trait.MOVES)
            if node.op == "Conv" or combines or any(each.name in loose for each in operands):
                loose.update(() if node.op in _ALWAYS_BOUNDED else outputs)
    _tighten(model, ranges, loose)
    return ranges, loose


def _tighten(model: Model, ranges: dict[str, Range], loose: set[str]) -> None:
    """Work back from a measured Relu or Add to the Conv before it."""
    exported, tightened = model.exported(), set()
    for node in reversed(model.nodes()):
        result = node.outputs[0].name if node.kind in ("Relu", "Add") else ""
        vague = [each for each in node.inputs if each.name in loose]
        if result not in ranges or (result in loose and result not in tightened) or len(vague) != 1:
            continue
        (operand,), span = vague, ranges[result]
        if node.op == "Add":
            other = ranges.get(node.inputs[node.inputs[0] is operand].name, ANY)
            implied = Range(span.lo - other.hi, span.hi - other.lo)
        elif len(operand.outputs) == 1 and operand.name not in exported and span.hi > 0:
            implied = Range(-span.hi, span.hi)  # the Relu turns even an overflow to -inf into the right 0
        else:
            continue
        known = ranges[operand.name]
        ranges[operand.name] = _hull(max(known.lo, implied.lo), min(known.hi, implied.hi))
        tightened.add(operand.name)
    loose -= tightened
