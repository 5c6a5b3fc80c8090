"""New images from old ones, so that a few hundred are not learned by heart.

The teacher sees the same images, so no meaning has to survive. They only have to look like the data.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trtamp.conversions.channel_order import is_channels_last
from trtamp.data.batch_layout import Feed
from trtamp.graph.model import Model
from trtamp.numerics import is_float
from trtamp.qat.operators.arithmetic import as_tensor

_ZOOM, _SHIFT, _TURN = 0.35, 0.5, 0.15  # the most either way: a logarithm, half-widths, and radians
_CONTRAST, _TINT = 0.2, 0.1  # likewise, as logarithms


def channel_axis(model: Model) -> int | None:
    """None unless the model's one input is an image."""
    if len(model.inputs) != 1 or len((image := model.inputs[0]).shape or ()) != 4:
        return None
    last = is_channels_last(image, forward=True) if is_float(image.dtype) or image.dtype == np.uint8 else None
    return None if last is None else 3 if last else 1


def augmented(feed: Feed, axis: int, random: np.random.Generator, device: torch.device) -> dict[str, Tensor]:
    """On the device that trains, since a CPU cannot keep up with a GPU."""
    ((name, array),) = feed.items()
    given = as_tensor(array).to(device)
    images = given.movedim(axis, 1).float()
    result = _patched(_recoloured(_warped(images, random), random), random)
    result = result.clamp_(images.amin(), images.amax())  # which is within what the input may hold
    return {name: result.movedim(1, axis).to(given.dtype).contiguous()}


def _warped(images: Tensor, random: np.random.Generator) -> Tensor:
    """Each is zoomed, turned, shifted, and mirrored or not."""
    zoom, turn, across, down = random.uniform(-1, 1, (4, len(images))) * [[_ZOOM], [_TURN], [_SHIFT], [_SHIFT]]
    cos, sin, mirror = np.exp(zoom) * np.cos(turn), np.exp(zoom) * np.sin(turn), random.choice([-1, 1], len(images))
    maps = np.array([[cos * mirror, -sin, across], [sin * mirror, cos, down]], np.float32).transpose(2, 0, 1)
    grid = functional.affine_grid(images.new_tensor(maps), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, "bilinear", "reflection", False)


def _recoloured(images: Tensor, random: np.random.Generator) -> Tensor:
    count, channels = images.shape[:2]
    gains = random.uniform(-_CONTRAST, _CONTRAST, (count, 1)) + random.uniform(-_TINT, _TINT, (count, channels))
    return images * images.new_tensor(np.exp(gains, dtype=np.float32))[..., None, None]


def _patched(images: Tensor, random: np.random.Generator) -> Tensor:
    """Half of them get a rectangle of another."""
    others = images.roll(1, 0)
    for index in np.flatnonzero(random.random(len(images)) < 0.5).tolist():
        rows, columns = (slice(*np.sort(random.integers(0, size + 1, 2))) for size in images.shape[2:])
        images[index, :, rows, columns] = others[index, :, rows, columns]
    return images
