"""How large a model may claim to be. A file of a few kilobytes can declare more than any machine holds."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx

from trtamp.errors import InputError
from trtamp.graph.model import Model

MAX_SUBGRAPH_DEPTH = 28
"""protobuf itself gives up at about 32."""
MAX_NESTING = 64
MAX_NODES = 1_000_000
MAX_ELEMENTS = 2**33

TOO_DEEP = f"The model is past the limit of {MAX_SUBGRAPH_DEPTH} nested subgraphs. Flatten its If and Loop nodes."


def require_bounded(depth: int, nodes: int) -> None:
    if depth > MAX_NESTING or nodes > MAX_NODES:
        raise InputError(
            f"The model is past the limit of {MAX_NESTING} nested functions and subgraphs, or of {MAX_NODES:,} nodes "
            "once its functions are inlined. Check for a function that calls itself."
        )


def check_structure(proto: onnx.ModelProto) -> None:
    """Measure the model as it would be with its functions inlined, without inlining them."""
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], depth: int, subgraphs: int) -> tuple[int, int]:
        """The number of nodes, and how deep the subgraphs below them go."""
        require_bounded(depth, 0)
        count = deepest = 0
        for node in nodes if subgraphs <= MAX_SUBGRAPH_DEPTH else ():
            count += 1
            for graph in (each.g for each in node.attribute if each.HasField("g")):
                inner, levels = measure(graph.node, depth + 1, subgraphs + 1)
                count, deepest = count + inner, max(deepest, levels + 1)
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in measured:
                    measured[key] = measure(functions[key].node, depth + 1, subgraphs)
                count, deepest = count + measured[key][0], max(deepest, measured[key][1])
        if subgraphs + deepest > MAX_SUBGRAPH_DEPTH:
            raise InputError(TOO_DEEP)
        require_bounded(depth, count)
        return count, deepest

    measure(proto.graph.node, 0, 0)


def check_tensor_sizes(model: Model) -> None:
    """Free axes count as 1."""
    for name, tensor in model.tensors().items():
        if math.prod(size for size in tensor.shape or () if isinstance(size, int) and size) > MAX_ELEMENTS:
            raise InputError(
                f"The tensor {name!r} has the shape {list(tensor.shape)}, past the limit of 2^33 elements. Export the "
                "model with smaller or dynamic sizes."
            )
