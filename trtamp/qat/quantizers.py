"""A scale with its recorder, and a constant that trains."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtamp import numerics
from trtamp.numerics import Format
from trtamp.qat.config import Config
from trtamp.qat.fake_quant import Grid
from trtamp.qat.observers import Recorder
from trtamp.qat.operators.arithmetic import as_tensor


class Quantizer(torch.nn.Module):
    """Its scale is `base`, as recorded or as planned, times the exponential of `growth`, which may be learned."""

    def __init__(self, scale: np.ndarray, to: Format, holder: np.dtype, recorder: str, config: Config) -> None:
        """`holder` is the type that the exported model stores the scale in."""
        super().__init__()
        self.holder, self.pow2 = holder, config.pow2
        least = -to.limit if config.narrow_range else to.least
        self.grid = Grid(least, to.limit, to.is_floating, config.round_mode == "HALF_AWAY_FROM_ZERO")
        self.recorder = Recorder(recorder, scale.shape)
        self.register_buffer("base", as_tensor(scale))
        self.register_buffer("is_set", torch.tensor(config.post_training))
        self.growth = torch.nn.Parameter(torch.zeros(scale.shape), config.learn_scales)

    def freeze(self) -> None:
        """Take the scale from the records, if there are any."""
        if self.recorder.batches:
            self.base.copy_(2 * self.recorder.peak() / (self.grid.limit - self.grid.least))
            self.is_set.fill_(True)

    def scale(self) -> Tensor:
        """Exactly what the exported model will hold."""
        wanted = self.base * self.growth.exp()
        values = wanted.numpy(force=True)
        if self.pow2 != "NOTROUND":
            values = np.exp2(getattr(np, self.pow2.lower())(np.log2(values, dtype=np.float64)))
        return as_tensor(numerics.stored_scale(values, self.holder)).to(wanted.device) + (wanted - wanted.detach())


class Weight(torch.nn.Module):
    """Its value is `values` times `unit`. With a `mask`, pruned values stay zero."""

    unit: Tensor

    def __init__(self, values: np.ndarray, mask: np.ndarray | None = None) -> None:
        super().__init__()
        self.values = torch.nn.Parameter(as_tensor(values))
        self.register_buffer("unit", torch.tensor(1.0))
        self.register_buffer("mask", None if mask is None else as_tensor(mask))

    def forward(self, gain: Tensor | float = 1.0) -> Tensor:
        values = self.values * (self.unit * gain)
        return values if self.mask is None else values * self.mask

    @torch.no_grad()
    def measure_in(self, unit: Tensor) -> None:
        """Keep the value. An optimizer's step of a given length then moves it by that many of these units."""
        unit = unit.clamp(min=2.0**-40).log2().round().exp2()  # so that dividing is exact
        self.values.mul_(self.unit / unit)
        self.unit = unit
