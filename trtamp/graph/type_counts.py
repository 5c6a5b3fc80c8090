"""Counts a model's nodes by operator and type."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import onnx_graphsurgeon as gs

from trtamp.graph.model import Model, Node, producer
from trtamp.graph.op_table import is_heavy
from trtamp.numerics import CALIBRATED, FLOAT_NAMES, FORMATS, FP16, PRECISIONS, QUANTIZED, QUANTIZED_NAMES, Precision

Census = dict[str, dict[str, int]]

SUMMING = ("MatMul", "Gemm", "Einsum", "Attention")
_QUANTIZED_OPERATORS = {
    "MatMulNBits",
    "GatherBlockQuantized",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "MatMulInteger",
    "ConvInteger",
    "QGemm",
}


def has_quantizers(model: Model) -> bool:
    return any(node.op in _QUANTIZED_OPERATORS or node.op.startswith("QLinear") for node in model.nodes())


def dequantizer_of(operand: gs.Tensor) -> Node | None:
    """The DequantizeLinear that makes it, but for steps that TensorRT moves one across."""
    while (maker := producer(operand)) and maker.kind in ("Cast", "Transpose", "Reshape", "Flatten", "Identity"):
        operand = maker.inputs[0]
    return maker if maker and maker.kind == "DequantizeLinear" else None


def quantized_type(node: Node) -> Precision | None:
    """The type in which a heavy node multiplies, if its operands come from DequantizeLinear nodes."""
    makers = [dequantizer_of(each) for each in (node.inputs[:2] if is_heavy(node) else ())]
    stored = [maker and maker.inputs[0].dtype for maker in makers]
    if len(set(stored)) == 1:
        return QUANTIZED_NAMES.get(stored[0])
    weights = {each.inputs[0].dtype for each in makers if each and each.constant(0) is not None}
    alone = (name for name, each in FORMATS.items() if each.weights_only and each.dtype in weights)
    return next(
        (name for name in alone if FORMATS[name].blocks or (None in makers and node.op in ("MatMul", "Gemm"))), None
    )


def type_of(node: Node) -> str:
    """The type of a node's first float input, or of its output if it has no input; else "other"."""
    if quantized := quantized_type(node):
        return quantized
    tensors = node.inputs or node.outputs
    return next((FLOAT_NAMES[tensor.dtype] for tensor in tensors if tensor.dtype in FLOAT_NAMES), "other")


def types_in(model: Model) -> list[Precision]:
    """Those that its tensors have, widest first."""
    found = {FLOAT_NAMES.get(each.dtype) or QUANTIZED_NAMES.get(each.dtype) for each in model.tensors().values()}
    return [name for name in PRECISIONS if name in found]


def narrowest_type(model: Model) -> Precision:
    quantized = has_quantizers(model)
    unnamed: Precision = "int8" if quantized else "fp32"  # uint8, or no floats at all
    return next((name for name in reversed(types_in(model)) if (name in QUANTIZED) == quantized), unnamed)


def census(nodes: Iterable[Node]) -> Census:
    counts: dict[str, Counter[str]] = {}
    for node in nodes:
        counts.setdefault(node.kind, Counter())[type_of(node)] += 1
    return {kind: dict(sorted(counts[kind].items())) for kind in sorted(counts)}


def census_by_graph(model: Model) -> dict[str, Census]:
    """The main graph under "", and each subgraph under `node/attribute`."""
    bodies = {
        f"{node.name}/{key}": census(value.nodes)
        for node in model.nodes()
        for key, value in node.attrs.items()
        if isinstance(value, gs.Graph)
    }
    return {"": census(model.graph.nodes)} | bodies


def may_sum_in_fp16(node: Node) -> bool:
    """Whether TensorRT is free to keep the node's running sums in FP16. Fused attention does."""
    return node.kind in SUMMING and node.inputs[0].dtype == FP16 and quantized_type(node) not in CALIBRATED
