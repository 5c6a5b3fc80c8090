"""Coordinates in an image, judged by how far they move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Metric, Part, total
from trtamp.verification.metrics.scores import are_measurements
from trtamp.verification.survey import Survey

_BUDGETS = 0.1
"""30 dB. Errors add in energy, so this adds 1% to the mean distance of a model that explains 95% of the variance."""
_MOST_COLUMNS = 5  # x, y, depth, visibility and presence


class Keypoints(Metric):
    task = "keypoints"

    def __init__(self, name: str, told: bool) -> None:
        # A guess may be wrong, and the columns then different quantities.
        self.outputs, self.has_one_unit = [name], told

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        reads_images = any(len(each.shape or ()) > 3 for each in survey.source.inputs)
        for name in filter(survey.are_floats, names):
            arrays = survey.arrays(name)
            sizes = [size for size in arrays[0].shape[1:] if size > 1]
            is_list = len(sizes) == 1 or (len(sizes) == 2 and min(sizes) <= _MOST_COLUMNS)
            if not is_list or len({each.shape[1:] for each in arrays}) > 1:
                continue
            if told or (reads_images and survey.head(name) and are_measurements(_rows(*arrays))):
                yield cls(name, told)

    def observe(self, chunk: Chunk) -> Part:
        reference, candidate = map(_rows, chunk.pair(self.outputs[0]))
        energies = np.array([np.sum(reference**2), np.sum((candidate - reference) ** 2)])
        return {"energies": energies, f"sums of {reference.shape[1]}": np.r_[len(reference), reference.sum(0)]}

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        power, noise = total(parts, "energies").tolist()
        sums = (total(parts, key) for key in sorted({key for part in parts for key in part} - {"energies"}))
        signal = power - sum(each[1:] @ each[1:] / each[0] for each in sums)
        loss = noise / (signal if signal > 1e-12 * power else power or 1.0)  # one sample has only its own size
        return {self.outputs[0]: Finding([Check("SQNR of the keypoints' movement, in dB,", float(loss), _BUDGETS, 0)])}


def _rows(*arrays: np.ndarray) -> np.ndarray:
    rows = np.concatenate([each.reshape(len(each), -1) for each in arrays], dtype=np.float64)
    return np.nan_to_num(rows, posinf=0, neginf=0)
