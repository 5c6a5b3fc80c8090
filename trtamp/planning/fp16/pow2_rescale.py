"""Brings values that FP16 cannot hold into its range with powers of two, which change no bit of a mantissa.

A tensor with shift k is held divided by 2**k. Tensors that linear nodes join form a region with one shift. A Conv or
MatMul enters and leaves a region through its weights, at no cost.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from trtamp.graph.model import Node
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.planning.analysis import GraphAnalysis

# A peak this far out is likely an outlier or a sentinel, and the ordinary values beside it would underflow.
_LARGEST_SHIFT = 12
_SMALLEST_SHIFT = -60
_SMALLEST_SHIFTED_PEAK = 2.0**-8


@dataclass(frozen=True)
class Shifts:
    inputs: dict[int, int]
    output: int


def rescale(
    analysis: GraphAnalysis, troubled: Mapping[Node, list[gs.Tensor]], wide: Container[Node]
) -> dict[Node, Shifts]:
    """Shifts for as many of the `troubled` nodes as they cure. Each is given with its out-of-range tensors."""
    regions = _region_shifts(analysis, troubled, wide)
    cured = {}
    for node, tensors in troubled.items():
        if node in wide or not all(each.name in regions or isinstance(each, gs.Constant) for each in tensors):
            continue
        solve = _bilinear if has(node, Trait.BILINEAR) else _linear if has(node, Trait.LINEAR) else None
        if solve and (shifts := solve(node, analysis, regions)):
            cured[node] = shifts
    return cured


def _needed(tensor: gs.Tensor, analysis: GraphAnalysis) -> float:
    peak = analysis.peak(tensor) or 0
    if analysis.overflows(tensor):
        return math.ceil(math.log2(peak / analysis.limit_for(tensor))) if math.isfinite(peak) else math.inf
    return math.floor(math.log2(peak)) if analysis.underflows(tensor) else 0


def _region_shifts(
    analysis: GraphAnalysis, troubled: Mapping[Node, list[gs.Tensor]], wide: Container[Node]
) -> dict[str, int]:
    """A shift for each out-of-range variable, if its region lets a heavy node stay in FP16."""
    tensors = {each.name: each for found in troubled.values() for each in found if isinstance(each, gs.Variable)}
    shifts: dict[str, int] = {}
    seen: set[str] = set()
    for start in tensors:
        if start in seen:
            continue
        seen.add(start)
        region, worthwhile = [start], False
        for name in region:
            for node in (*tensors[name].inputs, *tensors[name].outputs):
                if node in troubled and node not in wide:
                    worthwhile |= is_heavy(node)
                    joined = [each.name for each in troubled[node] if each.name in tensors and has(node, Trait.LINEAR)]
                    region += [other for other in dict.fromkeys(joined) if other not in seen]
                    seen.update(joined)
        shift = max(_needed(tensors[name], analysis) for name in region)
        if worthwhile and _SMALLEST_SHIFT <= shift <= _LARGEST_SHIFT:
            shifts |= dict.fromkeys(region, int(shift))
    return shifts


def _holds(tensor: gs.Tensor, shift: int, analysis: GraphAnalysis, *, additive: bool = False) -> bool:
    """An additive term may vanish beside a larger one; a factor may not."""
    peak = analysis.peak(tensor)
    if not shift:
        return not analysis.overflows(tensor) and (additive or not analysis.underflows(tensor))
    if peak is None:
        return False
    shifted = peak / 2.0**shift
    return shifted <= analysis.limit_for(tensor) and (additive or not peak or shifted >= _SMALLEST_SHIFTED_PEAK)


def _linear(node: Node, analysis: GraphAnalysis, regions: Mapping[str, int]) -> Shifts | None:
    operands, results = analysis.operands(node), analysis.results(node)
    shift = max((regions[each.name] for each in (*operands, *results) if each.name in regions), default=0)
    shift = shift or int(min(max(_needed(each, analysis) for each in operands), _LARGEST_SHIFT))
    if all(_holds(each, shift, analysis, additive=True) for each in operands) and all(
        _holds(each, shift, analysis) for each in results
    ):
        return Shifts(dict.fromkeys(analysis.signatures[node].inputs, shift), shift)
    return None


def _bilinear(node: Node, analysis: GraphAnalysis, regions: Mapping[str, int]) -> Shifts | None:
    first, second, result = node.inputs[0], node.inputs[1], node.outputs[0]
    own = [
        regions.get(each.name, 0) if isinstance(each, gs.Variable) else _needed(each, analysis)
        for each in (first, second)
    ]
    if max(own) > -_SMALLEST_SHIFT:
        return None
    a, b, out = int(own[0]), int(own[1]), regions.get(result.name, 0)
    # Best first: a constant takes up the difference for free, and a variable at the cost of one Mul.
    options = [(a, out - a), (out - b, b)]
    if isinstance(first, gs.Constant):
        options.reverse()
    for a_shift, b_shift in [*options, (a, b)]:
        total = a_shift + b_shift
        bias = node.operand(2)
        if (
            _holds(first, a_shift, analysis)
            and _holds(second, b_shift, analysis)
            and _holds(result, total, analysis)
            and (bias is None or _holds(bias, total, analysis, additive=True))
        ):
            return Shifts({0: a_shift, 1: b_shift} | ({} if bias is None else {2: total}), total)
    return None
