"""What one tensor holds in FP32 and in the candidate, summed batch by batch."""

from __future__ import annotations

import math

import numpy as np

from trtamp.artifacts.document import Record
from trtamp.artifacts.verification import decibels
from trtamp.numerics import FP16_MAX, FP32, MASK_FLOOR, MASKED

_MOST_ELEMENTS = 2**31 - 1
_CLOSE = 1e-2
_USUAL_RATIOS = (0.95, 1.05)


class Contents(Record):
    """The extremes and the mean are those of the finite values."""

    min: float
    max: float
    mean: float
    zeros: int
    nans: int
    infinities: int

    @property
    def peak(self) -> float:
        return max(-self.min, self.max)


class TensorRow(Record):
    tensor: str
    node: str
    op: str
    type: str
    size: int
    """Of one call."""
    fp32: Contents
    candidate: Contents
    ratios: dict[str, float | None]
    """The candidate's min, max and mean over FP32's."""
    marked: tuple[str, ...]
    """The ratios outside 0.95 to 1.05."""
    abnormal: bool
    own_db: float | None
    """SQNR of the layer alone, on FP32's inputs."""
    inherited_db: float
    """SQNR of the worst tensor that it reads."""
    total_db: float


class Census:
    def __init__(self) -> None:
        self.size = self._count = self._zeros = self._nans = self._infinities = 0
        self._low, self._high, self._sum = math.inf, -math.inf, 0.0

    def add(self, array: np.ndarray) -> None:
        values = array.ravel()
        self.size = max(self.size, values.size)
        self._zeros += values.size - int(np.count_nonzero(values))
        low, high = (values.min(), values.max()) if values.size else (math.inf, -math.inf)
        if values.size and not (math.isfinite(low) and math.isfinite(high)):
            self._nans += int(np.isnan(values).sum())
            self._infinities += int(np.isinf(values).sum())
            values = values[np.isfinite(values)]
            low, high = values.min(initial=math.inf), values.max(initial=-math.inf)
        self._count += values.size
        self._sum += float(values.sum(dtype=np.float64))
        self._low, self._high = min(self._low, float(low)), max(self._high, float(high))

    def contents(self) -> Contents:
        low, high, mean = (self._low, self._high, self._sum / self._count) if self._count else (0.0, 0.0, 0.0)
        return Contents(min=low, max=high, mean=mean, zeros=self._zeros, nans=self._nans, infinities=self._infinities)


class Difference:
    def __init__(self) -> None:
        self._signal = self._noise = 0.0

    def add(self, reference: np.ndarray, candidate: np.ndarray) -> None:
        if reference.shape != candidate.shape:  # rounding has moved a shape
            self._noise += (energy := _energy(reference)) or 1.0
            self._signal += energy
            return
        exact, rounded = reference.astype(FP32, copy=False).ravel(), candidate.astype(FP32, copy=False).ravel()
        if exact.size and not (exact.min() > MASKED and exact.max() < math.inf):
            compared = np.where(exact <= MASKED, ~(rounded < MASK_FLOOR / 6), np.isfinite(exact))
            exact, rounded = np.maximum(exact[compared], np.float32(MASK_FLOOR)), rounded[compared]
        with np.errstate(invalid="ignore", over="ignore"):
            noise = _energy(rounded - exact)
        self._signal += _energy(exact)
        self._noise += noise if math.isfinite(noise) else math.inf

    @property
    def noise(self) -> float:
        """As a share of the signal. Infinite where the candidate is not finite and FP32 is."""
        return self._noise / self._signal if 0 < self._signal < math.inf else self._noise and max(self._noise, 1.0)

    @property
    def db(self) -> float:
        return decibels(1.0, self.noise)


def _energy(values: np.ndarray) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        quick = float(np.vdot(values, values))
        return quick if 1e-20 < quick < math.inf else float(np.square(values, dtype=np.float64).sum())


def judged(fp32: Contents, candidate: Contents, size: int) -> dict[str, object]:
    """The fields of a row that set the two sides against each other."""
    pairs = {name: (getattr(fp32, name), getattr(candidate, name)) for name in ("min", "max", "mean")}
    ratios = {name: low / exact if exact else None if low else 1.0 for name, (exact, low) in pairs.items()}
    marked = [name for name, each in ratios.items() if each is None or not _USUAL_RATIOS[0] <= each <= _USUAL_RATIOS[1]]
    apart = any(abs(low - exact) > _CLOSE + _CLOSE * abs(exact) for exact, low in (pairs["min"], pairs["max"]))
    broken = any(side.nans or side.infinities or side.peak > FP16_MAX for side in (fp32, candidate))
    return {"ratios": ratios, "marked": tuple(marked), "abnormal": apart or broken or size > _MOST_ELEMENTS}
