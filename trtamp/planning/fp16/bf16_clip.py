"""Keeps FP32's extremes finite in BF16.

Masks are filled with them, and they round to infinities. A product with zero, or a wholly masked row, would be NaN.
"""

from __future__ import annotations

import math

from trtamp.artifacts.plan import Decision
from trtamp.graph.model import Node
from trtamp.numerics import BF16_MAX
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.fp16.range_policy import made_as


def saturate_extremes(decisions: dict[Node, Decision], analysis: GraphAnalysis) -> None:
    for node, decision in decisions.items():
        slots = tuple(
            slot
            for slot in (analysis.signatures[node].inputs if decision.type == "bf16" else ())
            if BF16_MAX < analysis.finite_peak(node.inputs[slot]) < math.inf
            and made_as(node.inputs[slot], decisions, analysis)[0] == "fp32"
        )
        if slots:
            decisions[node] = decision.replace(mask_inputs=slots)
