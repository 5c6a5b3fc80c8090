"""Folds BatchNormalization into the Conv, ConvTranspose, Gemm or MatMul after it."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.edit import bypass, drop_detached
from trtamp.graph.model import Builder, Model, Node, only_reader
from trtamp.graph.weighted_layer import WeightedLayer
from trtamp.numerics import FP32
from trtamp.passes.batch_norm import bias_of, constant_norms, has_constant_parameters, set_parameters
from trtamp.passes.context import Context

_MOST_WIDENING = 2.0
_USUAL_REACH = 4.0  # standard deviations


def fold_batch_norms_forward(model: Model, context: Context) -> int:
    """Returns how many were folded, directly or through a flattening. Nodes named in `spare` stay.

    One also stays if its result has another reader or is an output; or if it shifts its input, and the layer pads or
    is a ConvTranspose other than a plain 1x1. Before a compile, so does one that centres or evens out its
    channels much, since the layer would then round its input more coarsely.
    """
    builder, exported, folded = Builder(model), model.exported(), 0
    for norm, (a, c), members in constant_norms(model, context.spare):
        layer = _next_node(norm.outputs[0], exported)
        if between := layer if layer and _flattens(layer) else None:
            layer = _next_node(between.outputs[0], exported)
        if layer is None or layer not in members or not has_constant_parameters(layer):
            continue
        if not (_sums_channels(layer, norm, between) and (not c.any() or _taps_are_even(layer))):
            continue
        if context.types and not _is_mild(norm):
            continue
        weight, shift = _folded(layer, a, c)
        bias = bias_of(layer) + shift * layer.attrs.get("alpha", 1.0) if c.any() else None
        set_parameters(layer, weight, bias, builder)
        layer.inherit(norm)
        bypass(norm, 0, exported)
        folded += 1
    drop_detached(model)
    return folded


def _next_node(tensor: gs.Tensor, exported: set[str]) -> Node | None:
    """The only node that reads the tensor's values, if that is its first input and leaves no graph."""
    reader = only_reader(tensor)
    return reader if reader and reader.inputs[0] is tensor and tensor.name not in exported else None


def _flattens(node: Node) -> bool:
    return node.kind == "Reshape" or (node.kind == "Flatten" and node.attrs.get("axis", 1) == 1)


def _sums_channels(layer: Node, norm: Node, between: Node | None) -> bool:
    """Whether each sum is over one sample's channels, in order."""
    if layer.op in ("Conv", "ConvTranspose"):
        return between is None
    rows = layer.op == "Gemm" or len(layer.inputs[0].shape or ()) == len(layer.inputs[1].shape) == 2
    if not rows or layer.attrs.get("transA"):
        return False
    sizes = (norm.inputs[0].shape or [None, None])[1:]
    known = all(isinstance(size, int) for size in sizes)
    return between is None or between.op == "Flatten" or (known and math.prod(sizes) == WeightedLayer(layer, 1).depth)


def _taps_are_even(layer: Node) -> bool:
    """Whether every output sums the same taps, so that a shift of the input moves each by the same amount."""
    attrs, single = layer.attrs, math.prod(layer.inputs[1].shape[2:]) == 1
    if layer.op == "ConvTranspose":
        plain = set(attrs.get("strides", ())) <= {1} and not any(attrs.get("output_padding", ()))
        return single and plain and "output_shape" not in attrs
    return not any(attrs.get("pads", ())) and (single or not attrs.get("auto_pad", "").startswith("SAME"))


def _is_mild(norm: Node) -> bool:
    """Whether its input needs about as many bits as its result."""
    mean, variance = (norm.inputs[slot].values.astype(np.float64) for slot in (3, 4))
    spread = np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
    return bool((np.abs(mean) + _USUAL_REACH * spread).max() <= _MOST_WIDENING * _USUAL_REACH * spread.min())


def _folded(layer: Node, a: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The new weight, and what `c` adds to each output through the old one."""
    weight, groups = layer.inputs[1].values, layer.attrs.get("group", 1)
    if layer.op == "ConvTranspose":
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        shift = np.einsum("giot,gi->go", grouped, c.reshape(groups, -1))
        return weight * a.astype(FP32).reshape(-1, *[1] * (weight.ndim - 1)), shift.ravel()
    view = WeightedLayer(layer, 1)
    # After a flattening, a channel's positions take the place of taps.
    matrix = view.matrix(weight).reshape(groups, view.outputs // groups, len(a) // groups, -1)
    shift = np.einsum("goct,gc->go", matrix, c.reshape(groups, -1))
    return view.from_matrix(matrix * a.astype(FP32).reshape(groups, 1, -1, 1)), shift.ravel()
