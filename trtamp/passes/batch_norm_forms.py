"""Other spellings of BatchNormalization: as a Mul and an Add, and fused with the Add and Relu after it."""

from __future__ import annotations

import onnx
from onnx import helper

from trtamp.graph.edit import detach, drop_detached, is_private, is_training
from trtamp.graph.model import Builder, Model, Node
from trtamp.numerics import along
from trtamp.passes.batch_norm import constant_norms
from trtamp.passes.context import Context

FUSED_DOMAIN = "trtamp.fused"

_FUSED = {5: "FusedBatchNormalization", 6: "FusedBatchNormalizationAdd"}
_FIRST_IR_WITH_FUNCTIONS = 8


def self_fold_batch_norms(model: Model, context: Context) -> int:
    """Each becomes Mul then Add; the Mul keeps its name. One stays if it is training or its input's rank is unknown."""
    builder, replaced = Builder(model), {}
    for norm, affine, _ in constant_norms(model, context.spare):
        x, result = norm.inputs[0], norm.outputs[0]
        if x.shape is None or x.dtype is None:
            continue
        a, c = (
            builder.constant(f"{norm.name}/{label}", along(values, 1, len(x.shape)).astype(x.dtype))
            for label, values in zip(("scale", "shift"), affine, strict=True)
        )
        detach(norm)
        builder.add(
            "Add", [builder.add("Mul", [x, a], builder.variable(f"{x.name}/scaled", x.dtype, x.shape)), c], result
        )
        replaced[norm] = builder.take()
    _put_in_place(model, replaced)
    return len(replaced)


def fuse_batch_norms(model: Model) -> int:
    """Relu(BatchNormalization(x) + z), with z optional, becomes one call of a function that the model then holds.

    ONNX Runtime runs such a model. Loading it into trtamp unfuses it, as TensorRT has fusions of its own.
    """
    exported, fused = model.exported(), 0
    for graph in model.graphs():
        members = set(graph.nodes)
        for relu in (node for node in graph.nodes if node.kind == "Relu"):
            if not is_private(relu.inputs[0], members, exported):
                continue
            last = relu.inputs[0].inputs[0]
            terms = last.inputs if last.kind == "Add" else relu.inputs
            made = [each.inputs[0] for each in terms if is_private(each, members, exported)]
            norm = next((each for each in made if each.kind == "BatchNormalization" and not is_training(each)), None)
            if norm is None:
                continue
            relu.inputs = [*norm.inputs, *(each for each in terms if each is not norm.outputs[0])]
            relu.op, relu.domain = _FUSED[len(relu.inputs)], FUSED_DOMAIN
            relu.attrs = {"epsilon": norm.attrs.get("epsilon", 1e-5)}
            relu.name, norm.name = norm.name, relu.name
            for part in dict.fromkeys((norm, last)):
                relu.inherit(part)
                detach(part)
            _declare(model, len(relu.inputs))
            fused += 1
    drop_detached(model)
    return fused


def unfuse_batch_norms(model: Model) -> int:
    """The inverse of `fuse_batch_norms`. The trained parameters are kept both ways."""
    builder, replaced = Builder(model), {}
    for node in (node for node in model.nodes() if node.domain == FUSED_DOMAIN):
        inputs, result = list(node.inputs), node.outputs[0]
        detach(node)
        normalized = builder.variable(f"{result.name}/normalized", inputs[0].dtype, inputs[0].shape)
        latest = builder.add("BatchNormalization", inputs[:5], normalized, **node.attrs)
        for term in inputs[5:]:
            latest = builder.add(
                "Add", [latest, term], builder.variable(f"{result.name}/sum", result.dtype, result.shape)
            )
        builder.add("Relu", [latest], result)
        replaced[node] = builder.take()
    _put_in_place(model, replaced)
    for entries in (model.header.functions, model.header.opset_import):
        for entry in [each for each in entries if each.domain == FUSED_DOMAIN]:
            entries.remove(entry)
    return len(replaced)


def _put_in_place(model: Model, replaced: dict[Node, list[Node]]) -> None:
    for old, new in replaced.items():
        new[0].name = old.name
        for node in new:
            node.inherit(old)
    for graph in model.graphs():
        graph.nodes = [each for node in graph.nodes for each in replaced.get(node, [node])]


def _declare(model: Model, count: int) -> None:
    """Add the function with that many inputs."""
    header, inputs = model.header, ["x", "gain", "offset", "mean", "variance", "z"][:count]
    if any(each.name == _FUSED[count] for each in header.functions):
        return
    norm = helper.make_node("BatchNormalization", inputs[:5], ["normalized"], "norm")
    norm.attribute.add(name="epsilon", ref_attr_name="epsilon", type=onnx.AttributeProto.FLOAT)
    body = [norm, *(helper.make_node("Add", ["normalized", each], ["sum"], "add") for each in inputs[5:])]
    body.append(helper.make_node("Relu", body[-1].output, ["y"], "relu"))
    opsets = [helper.make_opsetid("", model.opset)]
    header.functions.append(helper.make_function(FUSED_DOMAIN, _FUSED[count], inputs, ["y"], body, opsets, ["epsilon"]))
    if all(each.domain != FUSED_DOMAIN for each in header.opset_import):
        header.opset_import.add(domain=FUSED_DOMAIN, version=1)
    header.ir_version = max(header.ir_version, _FIRST_IR_WITH_FUNCTIONS)
