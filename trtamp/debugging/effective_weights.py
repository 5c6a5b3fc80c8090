"""What a candidate's layers really multiply by, however its tool stored that."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtamp import numerics
from trtamp.graph.model import Model, Node, producer, redirect
from trtamp.graph.op_table import Trait, has, is_heavy, output_axis
from trtamp.numerics import FP32, QUANTIZED, QUANTIZED_NAMES


def stored_values(tensor: gs.Tensor | None) -> np.ndarray | None:
    """In FP32, after its Casts and quantizers. None if it is no weight, or is made in another way."""
    if isinstance(tensor, gs.Constant):
        return tensor.values.astype(FP32, copy=False)
    node = None if tensor is None else producer(tensor)
    if node is None or node.kind not in ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear"):
        return None
    if (values := stored_values(node.inputs[0])) is None or node.kind == "Identity":
        return values
    result = node.outputs[0].dtype
    if node.kind == "Cast":
        return numerics.amp_cast(numerics.amp_cast(values, result or FP32), FP32)
    scale, zero = (_broadcast(node, slot, values) for slot in (1, 2))
    if scale is None or zero is None:
        return None
    if node.kind == "DequantizeLinear":
        return (values - zero) * scale
    kind = QUANTIZED_NAMES.get(result)
    return numerics.quantize(values + zero * scale, scale, QUANTIZED[kind]).astype(FP32) if kind else None


def _broadcast(node: Node, slot: int, values: np.ndarray) -> np.ndarray | None:
    given = np.zeros((), FP32) if node.operand(slot) is None else stored_values(node.inputs[slot])
    if given is None or given.size == 1:
        return None if given is None else given.reshape(())
    spread = numerics.along(given, node.attrs.get("axis", 1), values.ndim, node.attrs.get("block_size"))
    return spread if all(a in (1, b) for a, b in zip(spread.shape, values.shape, strict=False)) else None


def store_weights(model: Model) -> None:
    """Quantize now the float weights that the graph quantizes on every load."""
    for node in model.graph.nodes:
        constant = node.kind == "QuantizeLinear" and node.constant(0) is not None
        if constant and node.outputs[0] not in model.outputs and (values := stored_values(node.outputs[0])) is not None:
            result = node.outputs.pop()
            redirect(result, gs.Constant(result.name, values.astype(result.dtype)))
    model.graph.cleanup()


def mend_axes(model: Model) -> tuple[dict[str, str], list[str]]:
    """Says what is wrong for each layer whose weight has its scales on another axis than its output channels.

    Scales that do not even fit their axis are moved, so that the model runs. Their layers are returned too.
    """
    faults, invalid = {}, []
    for node in (node for node in model.graph.nodes if is_heavy(node) and has(node, Trait.BILINEAR)):
        weight = node.inputs[1]
        dequantizer = producer(weight)
        if not dequantizer or dequantizer.kind != "DequantizeLinear" or dequantizer.attrs.get("block_size"):
            continue
        pair = [dequantizer, *(each for each in dequantizer.inputs[0].inputs if each.kind == "QuantizeLinear")]
        values, scale = pair[-1].constant(0), dequantizer.constant(1)
        if values is None or scale is None or scale.size == 1 or values.ndim < 2:
            continue
        weight.shape = list(values.shape)
        axis, wanted = dequantizer.attrs.get("axis", 1), output_axis(node)
        if axis in (wanted, wanted - values.ndim):
            continue
        fits = -values.ndim <= axis < values.ndim and values.shape[axis] == scale.size
        outcome = "so TensorRT would run it in float" if fits else "where they do not fit, so the model is not valid"
        faults[node.outputs[0].name] = (
            f"its weight's scales lie on axis {axis} and its output channels on axis {wanted}, {outcome}"
        )
        for each in () if fits else pair:
            each.attrs["axis"] = wanted
        invalid += [] if fits else [node.name]
    return faults, invalid
