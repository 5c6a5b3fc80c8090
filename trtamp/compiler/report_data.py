"""Gathers what the report draws: the error along the graph, and what each quantizer sees."""

from __future__ import annotations

import numpy as np

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.plan import Plan
from trtamp.artifacts.refinement import RefinementFindings, Sketch
from trtamp.artifacts.verification import decibels
from trtamp.compiler.setup import Setup
from trtamp.data.catalog import evenly
from trtamp.errors import InputError
from trtamp.graph.model import Model, Variable
from trtamp.graph.op_table import is_heavy
from trtamp.numerics import QUANTIZED
from trtamp.reporting.figures import Figures, QuantizedTensor
from trtamp.verification.layerwise.error_jumps import tracer_for
from trtamp.verification.layerwise.trace import FEW_TENSORS


def illustrate(
    setup: Setup, typed: Model, plan: Plan, calibration: Calibration | None, refinement: RefinementFindings | None
) -> Figures:
    with setup.progress.stage("report"):
        # Without refinement's own sketches, a calibration does not show what the plan's edits have rescaled.
        stale = bool(plan.edits) and refinement is None
        tensors = _quantized_tensors(setup.model, plan, None if stale else calibration, refinement)
        return Figures(setup.macs, _error_by_node(setup, typed, plan), tensors)


def _error_by_node(setup: Setup, typed: Model, plan: Plan) -> dict[str, float]:
    """On one sample."""
    if setup.data_split.validation is None:
        return {}
    tracer = tracer_for(setup.model, plan, typed, [setup.data_split.validation.one()])
    pairing, exported = tracer.pairing, setup.model.exported()
    reordered = _reordered(setup.model)
    names = [name for name in pairing.twins if name not in reordered]
    heavy = [name for name in names if is_heavy(pairing.node(name)) or name in exported]
    names = heavy if len(names) > FEW_TENSORS and len(heavy) > FEW_TENSORS // 8 else names
    try:
        found = tracer.totals([names[-1 - index] for index in evenly(len(names), FEW_TENSORS)])
    except InputError:  # a drawing must not fail a compile
        return {}
    return {pairing.node(name).name: decibels(1.0, found[name]) for name in names if name in found}


def _reordered(model: Model) -> set[str]:
    """The tensors after a final selection by score. A near tie swaps their rows, so their SQNR means nothing."""
    picked = model.downstream_of(("TopK", "NonMaxSuppression", "NonZero"))
    is_final = not any(is_heavy(node) and node.outputs[0].name in picked for node in model.nodes())
    return picked if is_final else set()


def _quantized_tensors(
    model: Model, plan: Plan, calibration: Calibration | None, refinement: RefinementFindings | None
) -> list[QuantizedTensor]:
    found: dict[tuple[str, float], QuantizedTensor] = {}
    for node in model.graph.nodes:
        decision = plan.nodes.get(node.name)
        for quantizer in decision.quantizers if decision and decision.is_quantized else ():
            tensor = node.inputs[quantizer.input]
            if not (decision and isinstance(tensor, Variable) and isinstance(quantizer.scale, float)):
                continue
            sketch = refinement.balanced.get(tensor.name) if refinement else None
            smoothed, key = sketch is not None, (tensor.name, quantizer.scale)
            if sketch is None and key not in found and calibration and tensor.name in calibration.histograms:
                histogram = calibration.histograms[tensor.name]
                sketch = Sketch.of(np.abs(histogram.edges[:-1] + histogram.edges[1:]) / 2, histogram.counts)
            if sketch and key not in found:
                threshold = quantizer.scale * QUANTIZED[decision.format_at(quantizer.input)].limit
                found[key] = QuantizedTensor(tensor.name, node.name, threshold, sketch, smoothed)
    return list(found.values())
