"""Keeps uint8 at a graph's edges, where alone TensorRT allows it. Work on raw pixels is then in int32."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.graph.model import Builder, Model, Node
from trtamp.graph.op_table import Trait, has

_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
_WRAPS = {"Add", "Sub", "Mul"}
_STAYS_IN_RANGE = {"Div", "Mod", "Min", "Max", "Clip", "Pad", "ReduceMin", "ReduceMax"}
_TAKES_AN_INPUT = {"Cast", "Shape"}


def confine_uint8(model: Model) -> None:
    """Values and the interface stay. Weights and quantized tensors are left alone, as are operators with no int32."""
    given = {each.name for each in model.inputs if each.dtype == _UINT8}
    if not given and not any(map(_makes_bytes, model.graph.nodes)):
        return
    builder, nodes = Builder(model), []
    twins: dict[str, gs.Tensor] = {}
    computed: set[str] = set()

    def twin(tensor: gs.Tensor) -> gs.Tensor:
        if tensor.name not in twins:
            name = f"{tensor.name}/int32"
            twins[tensor.name] = (
                builder.constant(name, tensor.values.astype(_INT32))
                if isinstance(tensor, gs.Constant)
                else builder.cast(tensor, builder.variable(name, _INT32, tensor.shape))
            )
        return twins[tensor.name]

    for node in model.graph.nodes:
        reads = _has_int32(node) and any(
            each.name in computed or (each.name in given and node.op not in _TAKES_AN_INPUT) for each in node.inputs
        )
        wraps = node.op in _WRAPS or (node.op == "Cast" and node.inputs[0].dtype not in (_UINT8, np.dtype(bool)))
        if reads:
            node.inputs = [twin(each) if each.dtype == _UINT8 else each for each in node.inputs]
        nodes += [*builder.take(), node]
        if not (_makes_bytes(node) if node.op == "Cast" else reads):
            continue
        node.attrs |= {"to": onnx.TensorProto.INT32} if node.op == "Cast" else {}
        for slot, result in [(slot, each) for slot, each in enumerate(node.outputs) if each.dtype == _UINT8]:
            wide = node.outputs[slot] = builder.variable(f"{result.name}/int32", _INT32, result.shape)
            if wraps:
                modulus = builder.constant("byte_values", np.int32(256))
                wide = builder.add("Mod", [wide, modulus], builder.variable(f"{result.name}/low", _INT32, result.shape))
            twins[result.name] = wide
            computed.add(builder.cast(wide, result).name)
        nodes += builder.take()
    model.graph.nodes = nodes
    model.graph.cleanup()


def _has_int32(node: Node) -> bool:
    return has(node, Trait.MOVES | Trait.READS) or node.kind in _WRAPS | _STAYS_IN_RANGE


def _makes_bytes(node: Node) -> bool:
    """Whether it is a Cast to uint8 whose result is worked on."""
    return node.kind == "Cast" and node.outputs[0].dtype == _UINT8 and any(map(_has_int32, node.outputs[0].outputs))
