"""Nodes that a quantized layer needs after it, added before types are applied."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from trtamp.artifacts.plan import Decision, Plan
from trtamp.graph.model import Builder, Model, Node, Variable
from trtamp.lowering.tensor_variants import Form
from trtamp.numerics import DTYPES, FP16, FP16_MAX


@dataclass
class Extras:
    decisions: dict[str, Decision] = field(default_factory=dict)
    reads: dict[tuple[str, int], Form] = field(default_factory=dict)
    """Inputs that are read in another form than their node's type."""


def add_extras(model: Model, plan: Plan, builder: Builder) -> Extras:
    extras, nodes = Extras(), []
    for node in model.graph.nodes:
        nodes.append(node)
        decision = plan.nodes.get(node.name)
        if decision is None or not decision.is_quantized:
            continue
        measured = [
            each.input
            for each in decision.quantizers
            if each.scale is None and isinstance(node.inputs[each.input], Variable)
        ]
        if not (measured or decision.fenced):
            continue
        result = node.outputs[0]
        latest = node.outputs[0] = builder.variable(f"{result.name}/raw", result.dtype, result.shape)
        for slot in measured:
            latest = builder.add("Mul", [latest, node.inputs[slot]], _like(result, builder))
            extras.reads[latest.inputs[0].name, 1] = Form(decision.float_type, measure=True)
        if measured and node.operand(2) is not None:
            latest = _moved_bias(node, latest, builder)
        if decision.fenced:
            least = -FP16_MAX if FP16 in (result.dtype, DTYPES[decision.float_type]) else -(2.0**127)
            builder.add(
                "Max", [latest, builder.constant("least", np.asarray(least, result.dtype))], _like(result, builder)
            )
        made = builder.take()
        made[-1].outputs[0] = result
        nodes += made
        extras.decisions |= dict.fromkeys((each.name for each in made), Decision(type=decision.float_type))
    model.graph.nodes = nodes
    return extras


def _like(tensor: Variable, builder: Builder) -> Variable:
    return builder.variable(f"{tensor.name}/step", tensor.dtype, tensor.shape)


def _moved_bias(node: Node, scaled: Variable, builder: Builder) -> Variable:
    """The bias must not be multiplied by the measured scale."""
    bias, beta = node.inputs.pop(2), node.attrs.pop("beta", 1.0)
    if beta != 1:
        factor = builder.constant("beta", np.asarray(beta, bias.dtype))
        bias = builder.add("Mul", [bias, factor], builder.variable(f"{bias.name}/scaled", bias.dtype))
    if node.op == "Conv":
        shape = builder.constant("channels", np.array([-1, *[1] * (len(node.inputs[1].shape) - 2)]))
        bias = builder.add("Reshape", [bias, shape], builder.variable(f"{bias.name}/channels", bias.dtype))
    return builder.add("Add", [scaled, bias], _like(scaled, builder))
