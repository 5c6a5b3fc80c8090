"""Checks that a stored or edited plan can be carried out, exactly, on a model."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtamp.artifacts.plan import Decision, Plan, Quantizer
from trtamp.errors import InputError, listed, suggestion
from trtamp.graph.model import Node
from trtamp.graph.type_counts import quantized_type
from trtamp.graph.weighted_layer import as_layer
from trtamp.numerics import FLOAT_NAMES, FORMATS, FP4_BLOCK, OPSET_WITH_16_BIT_SCALES, QUANTIZED
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.qdq.sites import why_unfit


def check_plan(plan: Plan, analysis: GraphAnalysis) -> None:
    nodes = {node.name: node for node in analysis.signatures}
    if unknown := [name for name in plan.nodes if name not in nodes]:
        raise InputError(
            f"The plan lists {listed(unknown)}, which the model does not have.{suggestion(unknown[0], nodes)}"
        )
    if missing := [name for name in nodes if name not in plan.nodes]:
        raise InputError(
            f"The plan gives no type for {listed(missing)}. Restore those entries, or compile without --plan."
        )
    for name, decision in plan.nodes.items():
        if problem := _problem(nodes[name], decision, analysis):
            raise InputError(f"The plan cannot make {name!r} {decision.type}: {problem}. Correct that entry.")
    for edit in plan.edits:
        operand = nodes[edit.node].operand(edit.input) if edit.node in nodes else None
        if edit.node not in nodes or isinstance(operand, gs.Variable) != (edit.role == "factors"):
            raise InputError(
                f"The plan edits input {edit.input} of {edit.node!r}, which does not fit the model. Compile again."
            )
        decision, layer = plan.nodes[edit.node], as_layer(nodes[edit.node])
        if edit.role == "scales" and edit.type == decision.format_at(edit.input) and layer:
            axis = 1 - layer.output_axis if FORMATS[edit.type].blocks else layer.output_axis
            if not any((each.input, each.scale, each.axis) == (edit.input, None, axis) for each in decision.quantizers):
                raise InputError(
                    f"The plan changes the quantizer of the weight of {edit.node!r}, which is stored already rounded. "
                    "Restore it, or edit a plan that was made with --calibrator mse."
                )


def _problem(node: Node, decision: Decision, analysis: GraphAnalysis) -> str | None:
    if obstacle := analysis.obstacle(node, decision.computes_in):
        return obstacle
    slots = analysis.signatures[node].inputs
    used = [
        *decision.fp32_inputs,
        *decision.mask_inputs,
        *decision.input_shifts,
        *(each.input for each in decision.quantizers),
    ]
    if strays := [slot for slot in used if slot not in slots]:
        return f"it has no float input {strays[0]}"
    if (kind := quantized_type(node)) or not decision.is_quantized:
        # Before there was w8a16, a plan gave such a layer its float type.
        fits = kind in (None, decision.type) or (kind == "w8a16" and not decision.is_quantized)
        return None if fits else f"the model's own Q/DQ nodes make it {kind}"
    for each in decision.quantizers:
        kind = decision.format_at(each.input)
        if kind not in QUANTIZED:
            return f"{kind} is no quantized format; remove that quantizer"
        to, is_weight = QUANTIZED[kind], node.constant(each.input) is not None
        if bool(to.blocks) != bool(each.block) or (to.weights_only and not is_weight):
            return f"its quantizers are for another type; compile with data and --keep NAME={kind} to get them"
        if analysis.model.opset < to.opset:
            return f"opset {analysis.model.opset} lacks {kind}"
    if decision.quantizers and "nvfp4" in (decision.type, *(each.format for each in decision.quantizers)):
        if unfit := why_unfit(layer := as_layer(node), "nvfp4"):
            return unfit
        found = {(each.input, each.axis, each.block, decision.format_at(each.input)) for each in decision.quantizers}
        wanted = {(0, None, FP4_BLOCK, "nvfp4"), (1, layer and 1 - layer.output_axis, FP4_BLOCK, "nvfp4")}
        if found != wanted or decision.type != "nvfp4" or any(each.per_token for each in decision.quantizers):
            return f"NVFP4 is for both of its inputs, in blocks of {FP4_BLOCK} along the axis that is summed"
    if not decision.quantizers:
        return f"it has no quantizers; compile with data and --keep NAME={decision.type} to get them"
    if decision.float_type != "fp32" and analysis.model.opset < OPSET_WITH_16_BIT_SCALES:
        return f'opset {analysis.model.opset} has only FP32 scales, so it needs "float_type": "fp32"'
    return next(
        filter(None, (_quantizer_problem(node, each, decision.format_at(each.input)) for each in decision.quantizers)),
        None,
    )


def _quantizer_problem(node: Node, quantizer: Quantizer, kind: str) -> str | None:
    tensor, layer = node.inputs[quantizer.input], as_layer(node)
    if quantizer.per_token and not (
        layer and layer.is_plain and not layer.kernel and not quantizer.input and quantizer.scale
    ):
        return "only the first input of a MatMul or Gemm with a weight is scaled per token, and it needs a scale"
    if not isinstance(tensor, gs.Constant) or tensor.dtype not in FLOAT_NAMES:
        measured = quantizer.scale is None and kind == "int8" and layer is not None
        single = (measured or isinstance(quantizer.scale, float)) and quantizer.axis is None
        return None if single else f"input {quantizer.input} is an activation, which takes one scale and no axis"
    if quantizer.axis is not None and quantizer.axis >= len(tensor.shape):
        return f"its weight has no axis {quantizer.axis}"
    if quantizer.block:
        whole = quantizer.axis is not None and tensor.shape[quantizer.axis] % quantizer.block == 0
        return None if whole and quantizer.scale is None else "its weight needs an axis with whole blocks, and no scale"
    count = len(quantizer.scale) if isinstance(quantizer.scale, tuple) else None
    if quantizer.scale is not None and count != (None if quantizer.axis is None else tensor.shape[quantizer.axis]):
        return "its weight needs one scale, or an axis and one scale for each index of it"
    return None
