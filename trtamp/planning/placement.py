"""Where INT8 quantizers go."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Model, Node, producer
from trtamp.graph.operators import output_axis
from trtamp.numerics import FLOAT_NAMES
from trtamp.plan import Decision, Quantizer


def weighted_layers(model: Model) -> dict[Node, int]:
    """Nodes that TensorRT can run in INT8, each with the input that holds its weight."""
    layers = {}
    for node in model.graph.nodes:
        if node.kind in ("Conv", "Gemm", "MatMul") and node.inputs[0].dtype in FLOAT_NAMES:
            constant = [slot for slot in (0, 1) if node.constant(slot) is not None]
            if len(constant) == 1 and (constant == [1] or node.op != "Conv"):
                weight = node.inputs[constant[0]].values
                if weight.ndim >= 2 and weight.size and np.isfinite(weight.flat[0]):
                    layers[node] = constant[0]
    return layers


def tensors_to_quantize(model: Model) -> list[str]:
    """The activations that need a scale. Pins and 16-bit decisions have no say, so one calibration serves all."""
    return list(dict.fromkeys(node.inputs[1 - slot].name for node, slot in weighted_layers(model).items()))


def layer_quantizers(node: Node, weight: int, scale: float, per_channel: bool) -> tuple[Quantizer, ...]:
    axis = output_axis(node, weight) if per_channel else None
    return Quantizer(input=1 - weight, scale=scale), Quantizer(input=weight, axis=axis)


def skip_quantizer(node: Node, decisions: Mapping[Node, Decision]) -> Quantizer | None:
    """For a residual Add after an INT8 Conv: the quantizer that its skip input already has for another reader.

    TensorRT then fuses Conv, Add, activation and the next quantizer, and never writes the skip tensor in float.
    """

    def is_int8_conv(other: Node | None) -> bool:
        return other is not None and other.kind == "Conv" and other in decisions and decisions[other].type == "int8"

    if node.kind != "Add" or any(isinstance(each, gs.Constant) for each in node.inputs):
        return None
    for slot in (0, 1):
        branch, skip = node.inputs[1 - slot], node.inputs[slot]
        reader = next((each for each in skip.outputs if is_int8_conv(each) and each.inputs[0] is skip), None)
        if reader and is_int8_conv(producer(branch)) and len(branch.outputs) == 1:
            return decisions[reader].quantizers[0].replace(input=slot)
    return None
