"""Recorders watch a tensor for a while, and say how far it reaches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

DECAY = 0.99


class Rule(NamedTuple):
    averages: bool
    """Whether extremes are averaged over the batches, rather than kept."""
    sees_negatives: bool


RECORDERS = {
    "MinMaxMinMax": Rule(averages=False, sees_negatives=True),
    "MinMaxMva": Rule(averages=True, sees_negatives=True),
    "AbsMax": Rule(averages=False, sees_negatives=True),  # with no zero point, the same as MinMaxMinMax
    "MaxMax": Rule(averages=False, sees_negatives=False),
    "MaxMva": Rule(averages=True, sees_negatives=False),
}


class Recorder(torch.nn.Module):
    """`shape` broadcasts against the tensor: empty for one record, or with the channels' axis for one each."""

    def __init__(self, kind: str, shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.rule = RECORDERS[kind]
        self.register_buffer("low", torch.zeros(shape))
        self.register_buffer("high", torch.zeros(shape))
        self.register_buffer("batches", torch.tensor(0))

    @torch.no_grad()
    def record(self, *tensors: Tensor) -> None:
        """One batch. Tensors that share the recorder count as one."""
        shape = self.low.shape
        axes = [axis for axis, size in enumerate(shape) if size == 1]
        low = torch.stack([each.amin(axes).reshape(shape) for each in tensors]).amin(0)
        high = torch.stack([each.amax(axes).reshape(shape) for each in tensors]).amax(0)
        if self.rule.averages:
            share = 1 - DECAY if self.batches else 1.0  # an average that starts at zero takes hundreds of batches
            self.low.lerp_(low, share)
            self.high.lerp_(high, share)
        else:
            self.low.clamp_(max=low)
            self.high.clamp_(min=high)
        self.batches += 1

    def peak(self) -> Tensor:
        """The largest magnitude to hold. Where nothing positive was seen, it is 1."""
        peak = torch.maximum(self.high, -self.low) if self.rule.sees_negatives else self.high
        return torch.where(peak > 0, peak, 1.0)
