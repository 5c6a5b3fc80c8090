"""2:4 structured sparsity: of every four neighbouring input channels of a weight, at least two are zero."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Model, Node, producer
from trtamp.graph.op_table import output_axis
from trtamp.graph.weighted_layer import WeightedLayer
from trtamp.numerics import FP32

GROUP, KEPT = 4, 2

_KEEP_ZEROS = ("Cast", "Identity", "Transpose", "QuantizeLinear", "DequantizeLinear")
_FIRST_LOOK = 16  # rows; enough to tell nearly any dense weight


def has_sparse_layers(model: Model) -> bool:
    """Whether TensorRT could give some Conv, Gemm or MatMul a sparse kernel. The graph may be typed or quantized."""
    return any(
        (weight := _stored(node.inputs[slot])) is not None
        and weight.ndim >= 2
        and is_sparse(weight, summed_axis(node, slot))
        for node in model.nodes()
        for slot in {"Conv": (1,), "Gemm": (0, 1), "MatMul": (0, 1)}.get(node.kind, ())
    )


def gains_from_sparsity(layer: WeightedLayer) -> bool:
    """Sparse tensor cores take ungrouped layers, with inputs in sixteens and outputs in eights."""
    return layer.groups == 1 and layer.channels % 16 == 0 and layer.outputs % 8 == 0


def summed_axis(node: Node, slot: int = 1) -> int:
    """The axis of a Conv's, Gemm's or MatMul's weight that indexes input channels."""
    if node.op == "MatMul":
        return -2 if slot else -1
    return 1 - output_axis(node, slot)


def is_sparse(weight: np.ndarray, axis: int) -> bool:
    if not weight.size or weight.shape[axis] % GROUP:
        return False
    groups = _grouped(weight, axis)
    return all(((part != 0).sum(-1, np.uint8) <= KEPT).all() for part in (groups[:_FIRST_LOOK], groups[_FIRST_LOOK:]))


def strongest_pairs(weight: np.ndarray, axis: int) -> np.ndarray:
    """True for the two largest magnitudes in each group of four along `axis`; for the earlier ones on ties."""
    sizes = np.abs(np.moveaxis(_grouped(weight, axis), -1, 0), dtype=FP32, order="C", casting="unsafe")
    beaten = np.zeros(sizes.shape, np.uint8)
    for first in range(GROUP):
        for second in range(first + 1, GROUP):
            wins = sizes[first] >= sizes[second]
            beaten[second] += wins
            beaten[first] += ~wins
    kept = np.moveaxis(beaten < KEPT, 0, -1)
    return np.moveaxis(kept.reshape(*kept.shape[:-2], -1), -1, axis)


def _grouped(weight: np.ndarray, axis: int) -> np.ndarray:
    moved = np.moveaxis(weight, axis, -1)
    return moved.reshape(*moved.shape[:-1], -1, GROUP)


def _stored(tensor: gs.Tensor) -> np.ndarray | None:
    """A constant with the zeros that the layer sees."""
    if isinstance(tensor, gs.Constant):
        return tensor.values
    maker = producer(tensor)
    if maker is None or maker.kind not in _KEEP_ZEROS or (values := _stored(maker.inputs[0])) is None:
        return None
    if maker.operand(2) is not None and ((zero := maker.constant(2)) is None or (zero != 0).any()):
        return None
    return values.transpose(maker.attrs.get("perm")) if maker.op == "Transpose" else values
