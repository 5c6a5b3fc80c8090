"""Rounds a weight for inputs that already carry an error, so that its result is near the exact model's."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from trtamp.numerics import FP32, Format
from trtamp.parallel import in_parallel
from trtamp.ptq.descent import descend
from trtamp.ptq.gptq import Hessian, levels_for, parts_of
from trtamp.ptq.layer_fit import fitted_scales, storable

_LARGEST_PART = 2048
_ROWS_AT_ONCE = 1024
_OUTPUTS_AT_ONCE = 320
_RIDGE = 1.0
"""Of each input's own mean square. With less, the compensation learns the samples' noise."""


class Rounded(NamedTuple):
    levels: np.ndarray
    """[outputs, inputs], in units of the scales."""
    scales: np.ndarray
    """[outputs, blocks]"""

    @property
    def values(self) -> np.ndarray:
        return self.levels * self.scales.repeat(self.levels.shape[1] // self.scales.shape[1], 1)


class Compensator:
    """For all the layers that read one tensor."""

    def __init__(self, exact: np.ndarray, actual: np.ndarray, unit: int) -> None:
        """Both are [rows, inputs]: the tensor in the exact model and in the rounded one. `unit` divides any block."""
        self._parts = parts_of(exact.shape[1], _LARGEST_PART, unit)
        sums = (_sums(exact[:, part], actual[:, part]) for part in self._parts)
        self._hessians, self._recoveries = zip(*(_solved(own, cross, len(exact)) for own, cross in sums), strict=True)

    def round(self, weights: Sequence[np.ndarray], to: Format) -> list[Rounded]:
        """Each weight is [outputs, inputs]. A zero stays zero, so pruning holds."""
        stacked = np.concatenate(weights)
        pieces = np.array_split(stacked, 2 * -(-len(stacked) // (2 * _OUTPUTS_AT_ONCE)))
        done = list(in_parallel(lambda piece: self._round(piece, to), filter(len, pieces)))
        ends = np.cumsum([len(each) for each in weights])[:-1]
        levels, scales = (np.split(np.concatenate(side), ends) for side in zip(*done, strict=True))
        return [Rounded(own, storable(steps)) for own, steps in zip(levels, scales, strict=True)]

    def _round(self, weight: np.ndarray, to: Format) -> Rounded:
        target, block = weight.copy(), to.block_for(weight.shape[1])
        for part, recovery in zip(self._parts, self._recoveries, strict=True):
            target[:, part] += weight[:, part] @ recovery
        target *= weight != 0
        unexplained = np.concatenate([each.unexplained for each in self._hessians], 1)
        scales = fitted_scales(target[None], unexplained, to, block)[0]
        levels = levels_for(target[None], scales[None], self._hessians, to)[0]
        for part, hessian in zip(self._parts, self._hessians, strict=True) if block else ():
            blocks = slice(part.start // block, part.stop // block)
            levels[:, part], scales[:, blocks] = descend(
                target[:, part], levels[:, part], scales[:, blocks], hessian.moments[0], to
            )
        return Rounded(levels, scales)


def _solved(own: np.ndarray, cross: np.ndarray, rows: int) -> tuple[Hessian, np.ndarray]:
    """The Hessian, and the matrix that predicts the inputs' errors from the inputs."""
    ridged = own + np.diag(_RIDGE * own.diagonal() + 1e-6 * own.max() + np.finfo(FP32).tiny)
    with ThreadPoolExecutor(1) as beside:
        recovery = beside.submit(np.linalg.solve, ridged, cross)
        return Hessian.of(own[None], rows), recovery.result().T


def _sums(exact: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the products of the actual inputs with themselves, and with their errors."""

    def of_rows(start: int) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.ascontiguousarray(actual[start : start + _ROWS_AT_ONCE])
        return inputs.T @ inputs, inputs.T @ (exact[start : start + _ROWS_AT_ONCE] - inputs)

    sums = np.zeros((2, exact.shape[1], exact.shape[1]), FP32)
    for own, cross in in_parallel(of_rows, range(0, len(exact), _ROWS_AT_ONCE)):
        sums[0] += own
        sums[1] += cross
    return sums[0], sums[1]
