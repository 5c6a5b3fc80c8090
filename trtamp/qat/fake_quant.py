"""Quantizing and dequantizing in one step, with a gradient."""

from __future__ import annotations

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor


class Grid(NamedTuple):
    """The levels of a quantized type, and how a value finds its own."""

    least: float
    limit: float
    floating: bool = False
    half_away: bool = False

    def levels(self, x: Tensor, scale: Tensor) -> Tensor:
        steps = (x / scale).clamp_(self.least, self.limit)
        if self.floating:
            return steps.to(torch.float8_e4m3fn).float()
        if self.half_away:
            whole = steps.trunc()
            return whole + (2 * (steps - whole)).trunc_()
        return steps.round_()


def fake_quantize(x: Tensor, scale: Tensor, grid: Grid) -> Tensor:
    """With a fixed scale, the gradient passes unchanged, even where `x` saturates.

    With one that learns, a saturated value passes its gradient to the scale instead, as in LSQ (Esser et al., 2020).
    """
    return _FakeQuantize.apply(x, scale, grid)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, grid: Grid) -> Tensor:
        context.grid, context.fused = grid, x.is_cpu and not (scale.ndim or grid.floating or grid.half_away)
        if context.fused:
            x = _laid_out_as(x, result := torch.empty_like(x))
            _round(_flat(x), np.float32(scale.item()), np.float32(grid.least), np.float32(grid.limit), _flat(result))
        else:
            result = grid.levels(x, scale).mul_(scale)
        if context.needs_input_grad[1]:
            context.save_for_backward(x, scale)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not context.needs_input_grad[1]:
            return gradient, None, None
        (x, scale), grid = context.saved_tensors, context.grid
        if context.fused:
            gradient = _laid_out_as(gradient, passed := torch.empty_like(x))
            bounds = np.float32(grid.least), np.float32(grid.limit)
            total = _gradients(_flat(x), np.float32(scale.item()), *bounds, _flat(gradient), _flat(passed))
            return passed, scale.new_tensor(total), None
        steps = x / scale
        passed = gradient * ((steps >= grid.least) & (steps <= grid.limit))
        return passed, (gradient * grid.levels(x, scale) - passed * steps).sum_to_size(scale.shape), None


def _laid_out_as(x: Tensor, dense: Tensor) -> Tensor:
    return x if x.stride() == dense.stride() else torch.empty_like(dense).copy_(x)


def _flat(dense: Tensor) -> np.ndarray:
    return dense.detach().as_strided([dense.numel()], [1]).numpy()


# On the CPU, PyTorch would take four passes over each activation forward, and ten back.
@numba.njit(nogil=True, cache=True, error_model="numpy")
def _round(x: np.ndarray, scale: float, least: float, limit: float, result: np.ndarray) -> None:
    for index in range(x.size):
        result[index] = np.rint(min(max(x[index] / scale, least), limit)) * scale


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"}, error_model="numpy")
def _gradients(
    x: np.ndarray, scale: float, least: float, limit: float, gradient: np.ndarray, passed: np.ndarray
) -> float:
    """Fills `passed` with the gradient of `x`, and returns that of the scale."""
    total = np.float32(0)
    for index in range(x.size):
        steps = x[index] / scale
        held = min(max(steps, least), limit)
        inside = np.float32(held == steps)
        passed[index] = gradient[index] * inside
        total += gradient[index] * (np.rint(held) - held * inside)
    return float(total)
