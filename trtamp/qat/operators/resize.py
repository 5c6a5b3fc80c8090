"""Resize, one axis at a time: PyTorch's own interpolation has only some of ONNX's coordinate modes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trtamp.graph.model import Node

_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(
    node: Node, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    for name, usual in (("antialias", 0), ("keep_aspect_ratio_policy", "stretch")):
        if node.attrs.get(name, usual) != usual:
            raise NotImplementedError(f"{name}={node.attrs[name]}")
    given = scales if sizes is None else sizes
    assert given is not None
    for axis, value in zip(node.attrs.get("axes", range(x.ndim)), given.tolist(), strict=True):
        old = x.shape[axis]
        new, scale = (int(np.float32(old * value)), value) if sizes is None else (value, value / old)
        if scale == 1:
            continue
        places = _places(node, old, new, scale)
        if node.attrs.get("mode", "nearest") == "nearest":
            nearest = _NEAREST[node.attrs.get("nearest_mode", "round_prefer_floor")](places.astype(np.float32))
            x = x.index_select(axis, x.new_tensor(nearest.clip(0, old - 1).astype(np.int64), dtype=torch.int64))
        else:
            x = (x.movedim(axis, -1) @ x.new_tensor(_shares(node, places, old).T)).movedim(-1, axis)
    return x


def _places(node: Node, old: int, new: int, scale: float) -> np.ndarray:
    """Where in the input each output lies."""
    mode, index = node.attrs.get("coordinate_transformation_mode", "half_pixel"), np.arange(new)
    centred = (index + 0.5) / scale - 0.5
    places = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centred * (new > 1),
        "align_corners": index * (old - 1) / max(new - 1, 1),
        "asymmetric": index / scale,
    }
    if mode not in places:
        raise NotImplementedError(f"coordinate_transformation_mode={mode}")
    return places[mode]


def _shares(node: Node, places: np.ndarray, old: int) -> np.ndarray:
    """[outputs, inputs]"""
    taps = np.floor(places).astype(np.int64)[:, None] + np.arange(-1, 3)
    gap, a = np.abs(taps - places[:, None]), node.attrs.get("cubic_coeff_a", -0.75)
    if node.attrs["mode"] == "linear":
        weights = np.maximum(1 - gap, 0)
    else:
        weights = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4))
    if node.attrs.get("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < old))
        weights /= weights.sum(1, keepdims=True)
    shares = np.zeros((len(places), old))
    np.add.at(shares, (np.arange(len(places))[:, None], taps.clip(0, old - 1)), weights)
    return shares


OPERATORS: dict[str, Callable[..., Any]] = {"Resize": _resize}
