"""How long and how hard `trtamp.finetune` trains, checked once, before any work."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, fields

from trtamp.errors import InputError, require_choice

DEFAULT_MINUTES, DEFAULT_EPOCHS = 10.0, 200.0


@dataclass(frozen=True)
class TrainOptions:
    """Each is the command line's option of the same name; docs/training.md describes them."""

    steps: int | None = None
    epochs: float | None = None
    minutes: float | None = None
    batch_size: int = 8
    rate: float = 1.0
    sparsity: str | None = None
    augment: bool = True
    device: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "epochs", "minutes", "batch_size", "rate"):
            value, whole = getattr(self, name), name in ("steps", "batch_size")
            fits = isinstance(value, numbers.Integral if whole else numbers.Real) and 0 < float(value) < math.inf
            if not fits and (value is not None or name in ("batch_size", "rate")):
                kind = "a whole number" if whole else "a number"
                raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give {kind} above zero.")
        if not isinstance(self.seed, numbers.Integral) or self.seed < 0:
            raise InputError(f"--seed is {self.seed!r}. Give a whole number, zero or more.")
        require_choice("sparsity", self.sparsity or "2:4", ("2:4",))

    def flags(self) -> list[str]:
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}
        return [
            "--no-augment" if name == "augment" else f"--{name.replace('_', '-')}={value}"
            for name, value in given.items()
        ]

    def share_done(self, steps: int, epochs: float, seconds: float) -> float:
        """From 0 to 1. The first limit to be reached ends the run."""
        limits = (self.steps, self.epochs, self.minutes)
        limits = limits if any(limits) else (None, DEFAULT_EPOCHS, DEFAULT_MINUTES)
        return min(
            1.0, max(done / limit for done, limit in zip((steps, epochs, seconds / 60), limits, strict=True) if limit)
        )
