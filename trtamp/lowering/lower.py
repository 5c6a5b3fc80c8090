"""Applies a plan to a copy of the model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.artifacts.plan import Decision, Plan
from trtamp.graph.fp4_ops import import_fp4_domain
from trtamp.graph.model import Builder, Model, Node, producer
from trtamp.graph.plugin_ops import address_plugin_nodes, expand_plugin_nodes
from trtamp.graph.split_scales import split_weight_scales
from trtamp.graph.type_constraints import signature_of
from trtamp.lowering.block_scales import narrow_block_scales
from trtamp.lowering.epilogues import add_extras
from trtamp.lowering.fp4_rows import as_rows
from trtamp.lowering.multicasts import join_casts
from trtamp.lowering.sums import widen_sums
from trtamp.lowering.tables import share_tied_tables, split_table_scales
from trtamp.lowering.tensor_variants import Form, Refined, Variants, form_of
from trtamp.lowering.uint8 import confine_uint8
from trtamp.numerics import FLOAT_NAMES, NARROW, QUANTIZED, amp_cast
from trtamp.rewrites.apply import Outcome, rewrite_nodes
from trtamp.rewrites.table import OPSET, Parser, Row, row_for


def lower(source: Model, plan: Plan) -> Model:
    """The typed model. Inputs and outputs keep their names, and so does each tensor's copy in its source type."""
    model = source.copy()
    builder = Builder(model)
    refined = _apply_edits(model, plan, builder)
    extras = add_extras(model, plan, builder)
    decisions = plan.nodes | extras.decisions | as_rows(model, plan, builder)
    tensors = {name: tensor for name, tensor in model.tensors().items() if tensor.dtype in FLOAT_NAMES}
    interface = {each.name: Form(plan.io_type) for each in (*model.inputs, *model.outputs) if plan.io_type}
    made = {name: form_of(tensor) for name, tensor in tensors.items()}
    made |= {each.name: interface[each.name] for each in model.inputs if each.name in interface}
    reads: dict[str, list[tuple[Node, int, Form]]] = {name: [] for name in tensors}
    for node in model.nodes():
        forms = {slot: form_of(each) for slot, each in enumerate(node.inputs) if each.name in tensors}
        if (decision := decisions.get(node.name)) and (signature := signature_of(node, model.opset)):
            forms |= {slot: _read_form(decision, slot, refined.get((node.name, slot))) for slot in signature.inputs}
            if place := extras.measures.get(node.name):
                forms[1] = replace(_read_form(decisions[place[0]], place[1], refined.get(place)), measure=True)
            result = Form(decision.computes_in, decision.output_shift if decision.type == "fp16" else 0)
            made |= {node.outputs[slot].name: result for slot in signature.outputs}
        for slot, form in forms.items():
            reads[node.inputs[slot].name].append((node, slot, form))

    graphs = model.graphs()
    owners = {each.name: graph for graph in graphs for each in graph.inputs}
    exports: dict[str, list[tuple[gs.Graph, int]]] = {}
    for graph in graphs:
        for index, output in enumerate(graph.outputs):
            exports.setdefault(output.name, []).append((graph, index))
    # Conversions follow the node that makes their tensor, or open the graph that owns it.
    inserted: dict[int, list[Node]] = {}
    for name, tensor in tensors.items():
        named = interface.get(name, form_of(tensor))
        if isinstance(tensor, gs.Variable):
            tensor.dtype = made[name].dtype
        variants = Variants(name, tensor, made[name], builder)
        # A weight that is read in its own type stays so, and is never rounded and widened again.
        fold = plan.narrow_weights and not any(form == made[name] for _, _, form in reads[name])
        for node, slot, form in reads[name]:
            if (variant := variants.get(form, fold)) is not tensor:
                node.inputs[slot] = variant
        for graph, index in exports.get(name, ()):
            graph.outputs[index] = variants.get(named)
        _hand_over_name(tensor, made[name], variants, named, builder)
        anchor = producer(tensor) or owners.get(name, model.graph)
        inserted.setdefault(id(anchor), []).extend(builder.take())
    for graph in graphs:
        following = (each for node in graph.nodes for each in (node, *inserted.get(id(node), ())))
        graph.nodes = [*inserted.get(id(graph), ()), *following]
    narrow_block_scales(model, builder)
    import_fp4_domain(model)
    if wide := {name for name, each in plan.nodes.items() if each.fp32_sums}:
        widen_sums(model, wide)
    if plan.plugins:
        join_casts(model, {node.name for node in source.nodes()}, builder)
    fit_for_tensorrt(model, plan.plugins)
    split_table_scales(model, {name for name, each in plan.nodes.items() if each.is_quantized and each.quantizers})
    share_tied_tables(model)
    return model


def lower_untyped(source: Model, plan: Plan) -> Model:
    """In the source's types, with the plan's edits that keep values, so that its tensors are the typed model's."""
    return lower(source, plan.retyped({}).replace(io_type=None))


def fit_for_tensorrt(model: Model, plugins: bool) -> None:
    """The last edits that any typed graph needs before it is built. They keep its values."""
    (address_plugin_nodes if plugins else expand_plugin_nodes)(model)
    if model.opset >= OPSET:
        rewrite_nodes(model, _needed_once_typed, Outcome())
    for node in (node for node in model.nodes() if node.kind == "Trilu"):
        node.attrs.setdefault("upper", 1)  # TensorRT's default is the other triangle
    split_weight_scales(model)
    confine_uint8(model)


def _needed_once_typed(node: Node) -> Row | None:
    """TensorRT's Attention layer has only 16 bits. And an old plan may keep a node that TensorRT gets wrong."""
    row = row_for(node, Parser(is_old=node.kind == "Attention" and node.inputs[0].dtype not in NARROW))
    return row if row and row.mistranslated else None


def _read_form(decision: Decision, slot: int, refined: Refined | None) -> Form:
    if slot in decision.fp32_inputs:
        return Form("fp32")
    if decision.type == "fp16":
        return Form("fp16", decision.input_shifts.get(slot, 0), slot in decision.mask_inputs)
    if decision.type == "bf16":
        return Form("bf16", floored=slot in decision.mask_inputs)
    quantizers = decision.quantizers if decision.is_quantized else ()
    quantizer = next((each.replace(input=0, format=None) for each in quantizers if each.input == slot), None)
    through = QUANTIZED[decision.format_at(slot)] if quantizer else None
    return Form(decision.computes_in, quantizer=quantizer, through=through, refined=refined)


def _hand_over_name(tensor: gs.Tensor, made: Form, variants: Variants, named: Form, builder: Builder) -> None:
    """Give the tensor's name to the variant that means what the name meant."""
    heir = variants.forms.get(named, tensor)
    if isinstance(tensor, gs.Constant) and not tensor.outputs:
        stored = [each for form, each in variants.forms.items() if form == Form(form.type) and each is not tensor]
        if stored and isinstance(stored[0], gs.Constant):
            stored[0].name = tensor.name
    elif heir is not tensor or made.shift:
        name, tensor.name = tensor.name, builder.tensor_names.fresh(f"{tensor.name}/{made.label}")
        if heir is not tensor:
            heir.name, heir.declared, tensor.declared = name, tensor.declared, None


def _apply_edits(model: Model, plan: Plan, builder: Builder) -> dict[tuple[str, int], Refined]:
    """Replace constants now, and return what the quantized forms need."""
    nodes = {node.name: node for node in model.nodes()} if plan.edits else {}
    arrays: dict[tuple[str, int], dict[str, np.ndarray]] = {}
    for edit, values in plan.edits_in_force():
        node = nodes[edit.node]
        if edit.role not in ("values", "correction"):
            arrays.setdefault((edit.node, edit.input), {})[edit.role] = values
            continue
        old = node.operand(edit.input)
        values = amp_cast(values, (node.inputs[0] if old is None else old).dtype)
        if old is not None and len(old.outputs) == 1:
            old.values = values
        else:
            node.set_operand(edit.input, builder.constant(f"{node.name}/input{edit.input}", values))
    return {place: Refined(**found) for place, found in arrays.items()}
