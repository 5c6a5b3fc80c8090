"""Which inputs and outputs of a node change type together, and to which types, as ONNX's schemas say."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import onnx

from trtamp.graph.model import Node
from trtamp.numerics import FLOAT_NAMES, FloatType

_SCHEMA_TYPES: dict[str, FloatType] = {"tensor(float)": "fp32", "tensor(float16)": "fp16", "tensor(bfloat16)": "bf16"}

# ONNX lets these operators' float inputs differ in type. TensorRT 10.3 does not.
_ONE_TYPE = {"Pow", "BatchNormalization", "Attention", "RMSNormalization"}
_OUTPUT_TYPE_IS_AN_ATTRIBUTE = {"Cast", "LayerNormalization"}


@dataclass(frozen=True)
class Signature:
    source_type: FloatType
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    allowed: frozenset[FloatType]


def signature_of(node: Node, opset: int) -> Signature | None:
    """None for a node that reads no FP32, FP16 or BF16 tensor."""
    floats = [slot for slot, tensor in enumerate(node.inputs) if tensor.dtype in FLOAT_NAMES]
    if not floats:
        return None
    source_type = FLOAT_NAMES[node.inputs[floats[0]].dtype]
    formal = None if node.domain or node.bodies else _formal_types(node.op, opset)
    if formal is None or any(tensor.name and tensor.dtype is None for tensor in (*node.inputs, *node.outputs)):
        return Signature(source_type, (), (), frozenset({source_type}))
    input_types, output_types, constraints = formal
    leading = {_at(input_types, slot) for slot in (floats if node.op in _ONE_TYPE else floats[:1])}
    allowed = frozenset.intersection(*(constraints.get(name, frozenset()) for name in leading))
    results = [slot for slot, tensor in enumerate(node.outputs) if tensor.dtype in FLOAT_NAMES]
    outputs = [slot for slot in results if _at(output_types, slot) in leading or (node.op in _ONE_TYPE and slot == 0)]
    if outputs != results and node.op not in _OUTPUT_TYPE_IS_AN_ATTRIBUTE:
        return Signature(source_type, (), (), frozenset({source_type}))
    inputs = tuple(slot for slot in floats if _at(input_types, slot) in leading)
    return Signature(source_type, inputs, tuple(outputs), allowed | {source_type})


def default_attribute(op: str, name: str, opset: int) -> object:
    """None if it has no default. Raises KeyError if the operator has no such attribute."""
    value = onnx.helper.get_attribute_value(onnx.defs.get_schema(op, opset).attributes[name].default_value)
    return value.decode() if isinstance(value, bytes) else value


def _at(types: list[str], slot: int) -> str:
    return types[min(slot, len(types) - 1)] if types else ""  # the last one may be variadic


@cache
def _formal_types(op: str, opset: int) -> tuple[list[str], list[str], dict[str, frozenset[FloatType]]] | None:
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    constraints = {
        each.type_param_str: frozenset(_SCHEMA_TYPES[name] for name in each.allowed_type_strs if name in _SCHEMA_TYPES)
        for each in schema.type_constraints
    }
    return [each.type_str for each in schema.inputs], [each.type_str for each in schema.outputs], constraints
