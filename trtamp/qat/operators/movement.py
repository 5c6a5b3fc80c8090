"""Operators that make, select and rearrange values."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx import numpy_helper
from torch import Tensor

from trtamp.graph.model import Node
from trtamp.qat.operators.arithmetic import as_tensor
from trtamp.qat.operators.layers import padded


def _reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    copies = not node.attrs.get("allowzero")
    return x.reshape([x.shape[axis] if copies and not size else size for axis, size in enumerate(shape.tolist())])


def _flatten(node: Node, x: Tensor) -> Tensor:
    axis = node.attrs.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes.flatten().tolist())


def _unsqueeze(node: Node, x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted(each % (x.ndim + axes.numel()) for each in axes.flatten().tolist()):
        x = x.unsqueeze(axis)
    return x


def _slice(
    node: Node, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    chosen = range(len(starts)) if axes is None else axes.tolist()
    strides = [1] * len(starts) if steps is None else steps.tolist()
    for axis, *bounds in zip(chosen, starts.tolist(), ends.tolist(), strides, strict=True):
        kept = range(x.shape[axis])[slice(*bounds)]
        if kept.step > 0:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(kept.start, kept.stop, kept.step),)]
        else:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64, device=x.device))
    return x


def _split(node: Node, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = node.attrs.get("axis", 0)
    return x.chunk(len(node.outputs), axis) if sizes is None else x.split(sizes.tolist(), axis)


def _from_the_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.attrs.get("axis", 0) % x.ndim
    picked = x.index_select(axis, _from_the_start(indices, x.shape[axis]).flatten())
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.attrs.get("axis", 0)
    return x.gather(axis, _from_the_start(indices, x.shape[axis]))


def _gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    batches = (
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[: node.attrs.get("batch_dims", 0)])
    )
    return x[(*batches, *indices.unbind(-1))]


def _scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if (reduction := node.attrs.get("reduction", "none")) not in ("none", "add"):
        raise NotImplementedError(f"reduction={reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _pad(node: Node, x: Tensor, pads: Tensor, fill: Tensor | None = None, axes: Tensor | None = None) -> Tensor:
    mode = node.attrs.get("mode", "constant")
    before, after = [0] * x.ndim, [0] * x.ndim
    chosen = range(x.ndim) if axes is None else axes.tolist()
    for axis, first, last in zip(chosen, *pads.reshape(2, -1).tolist(), strict=True):
        before[axis], after[axis] = first, last
    if mode == "constant":
        return padded(x, before, after, fill=fill.item() if fill is not None and fill.numel() else 0)
    if min(before + after) < 0:
        raise NotImplementedError(f"negative pads in mode {mode}")
    for axis, size in enumerate(x.shape):
        if before[axis] or after[axis]:
            places, period = torch.arange(-before[axis], size + after[axis], device=x.device), max(2 * size - 2, 1)
            mirrored = torch.minimum(places % period, -places % period)
            x = x.index_select(axis, {"edge": places.clamp(0, size - 1), "wrap": places % size}.get(mode, mirrored))
    return x


def _constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    value = as_tensor(numpy_helper.to_array(node.attrs["value"])) if "value" in node.attrs else torch.zeros(1)
    return value.to(shape.device).reshape(()).expand(shape.tolist())


def _range(node: Node, start: Tensor, limit: Tensor, step: Tensor) -> Tensor:
    count = max(math.ceil((limit - start).item() / step.item()), 0)
    return start + step * torch.arange(count, dtype=start.dtype, device=start.device)


def _depth_to_space(node: Node, x: Tensor) -> Tensor:
    block = node.attrs["blocksize"]
    if node.attrs.get("mode", "DCR") == "DCR":
        x = x.unflatten(1, (block**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, block)


def _space_to_depth(node: Node, x: Tensor) -> Tensor:
    block = node.attrs["blocksize"]
    x = torch.pixel_unshuffle(x, block)
    return x.unflatten(1, (-1, block**2)).transpose(1, 2).flatten(1, 2) if node.attrs.get("mode", "DCR") == "DCR" else x


def _shape(node: Node, x: Tensor) -> Tensor:
    return x.new_tensor(x.shape[node.attrs.get("start") : node.attrs.get("end")], dtype=torch.int64)


def _triangle(node: Node, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    return (x.triu if node.attrs.get("upper", 1) else x.tril)(0 if diagonal is None else int(diagonal))


def _dropout(node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> list[Tensor]:
    if training is not None and training:
        raise NotImplementedError("training_mode")
    return [x, torch.ones_like(x, dtype=torch.bool)]


OPERATORS: dict[str, Any] = {
    "Concat": lambda node, *inputs: torch.cat(inputs, node.attrs["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Expand": lambda node, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda node, x: x,
    "NonZero": lambda node, x: x.nonzero().T,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "Shape": _shape,
    "Size": lambda node, x: x.new_tensor(x.numel(), dtype=torch.int64),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda node, x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda node, x: x.permute(node.attrs.get("perm", list(range(x.ndim))[::-1])),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
