"""Reads an output as a score for each class."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Metric
from trtamp.verification.survey import Survey

_MOST_EXAMPLE_VALUES = 2**21
_OVERSHOOT = 1e-6  # ONNX Runtime's Sigmoid can give 1.0000001
_WIDEST_LOGITS = 10.0  # their standard deviation within one answer


def usual_class_axis(array: np.ndarray) -> int:
    """The channels of an image, and otherwise the last."""
    return 1 if array.ndim > 3 or set(array.shape[2:]) == {1} else array.ndim - 1


def class_rows(array: np.ndarray, axis: int) -> np.ndarray:
    """[answers, classes]"""
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def from_0_to_1(array: np.ndarray, axis: int | None = None) -> np.ndarray:
    return (array.min(axis) >= -_OVERSHOOT) & (array.max(axis) <= 1 + _OVERSHOOT)


def sums_to_one(array: np.ndarray, axis: int) -> bool:
    return bool(array.min() >= 0 and np.allclose(array.sum(axis), 1, atol=1e-3))


def as_logits(reference: np.ndarray, candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both are [answers, classes]. A class that is masked out with an infinity gets a very low score."""
    if sums_to_one(reference, 1):
        return np.log(np.maximum(reference, 1e-7)), np.log(np.maximum(candidate, 1e-7))
    return np.clip(reference, -1e30, 1e30), np.clip(candidate, -1e30, 1e30)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def logit(probabilities: np.ndarray) -> np.ndarray:
    inside = np.clip(probabilities, 1e-12, 1 - 1e-6)
    return np.log(inside / (1 - inside))


def above(logits: np.ndarray, cut: float = 0.0) -> np.ndarray:
    """The share of thresholds within one logit of `cut` that each score passes.

    A few samples seldom straddle any one threshold. Averaged over its neighbours, each one near it is evidence.
    """
    return np.clip(0.5 + 0.5 * (logits - cut), 0, 1)


def is_one_channel(survey: Survey, name: str) -> bool:
    """Whether the output has one value for each pixel, as a mask has. Its rows and columns are then no classes."""
    sizes, channels = survey.arrays(name)[0].shape[1:], survey.channels(name)
    if sum(size > 1 for size in sizes) < 2:
        return False
    if len(sizes) == 2:  # a MatMul's one score may be for each pair of a token and a class
        return channels == 1 and getattr(survey.last_layer(name), "op", None) in ("Conv", "ConvTranspose")
    return 1 in (sizes[0], sizes[-1]) and (channels == 1 or channels not in sizes)


def are_measurements(rows: np.ndarray) -> bool:
    """Coordinates and pixels have a largest value too. But logits lie close together, or else around zero."""
    return bool(rows.std(1).mean() > _WIDEST_LOGITS and rows.mean() > rows.std() / 4)


@dataclass(frozen=True)
class ClassScores:
    name: str
    axis: int
    classes: int
    rank: int
    is_dense: bool
    """It has an answer for each token or pixel."""
    is_plausible: bool
    """It is a softmax, or a linear layer's result whose softmax picks winners."""
    is_certain: bool
    """It is a softmax, or the winners differ."""

    @classmethod
    def of(cls, survey: Survey, name: str) -> ClassScores | None:
        """None if the output cannot be read so."""
        arrays = survey.arrays(name)
        first = arrays[0] if arrays else np.zeros(0)
        if first.dtype.kind != "f" or first.ndim < 2 or any(each.ndim != first.ndim for each in arrays):
            return None
        usual, head = usual_class_axis(first), survey.head(name)
        axes = [
            axis
            for axis in dict.fromkeys((usual, 1, first.ndim - 1))
            if {each.shape[axis] for each in arrays} == {first.shape[axis]} - {1}
        ]
        summing = [axis for axis in axes if all(sums_to_one(each, axis) for each in arrays)]
        if not axes or (not summing and is_one_channel(survey, name)):
            return None
        axis = next(iter([*summing, *(each for each in axes if first.shape[each] == survey.channels(name)), *axes]))
        step = -(-sum(each.size for each in arrays) // _MOST_EXAMPLE_VALUES)
        rows = np.concatenate([class_rows(each, axis)[::step] for each in arrays])
        logits, classes = as_logits(rows, rows)[0], first.shape[axis]
        needed = min(0.75, max(2 / classes, min(0.25, 250 / classes), 0.05))
        decisive = head is not None and float(softmax(logits).max(1).mean()) >= needed
        decisive = decisive and not are_measurements(logits.astype(np.float64))
        plausible = bool(summing) or decisive
        certain = bool(summing) or (decisive and len(np.unique(logits.argmax(1))) > 1)
        return cls(name, axis, classes, first.ndim, any(each[0].size > classes for each in arrays), plausible, certain)

    def rows(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """Both models' logits, as [answers, classes]."""
        reference, candidate = (class_rows(each, self.axis) for each in chunk.pair(self.name))
        return as_logits(reference, candidate)


class ScoreMetric(Metric):
    """For one output that has a score for each class."""

    def __init__(self, scores: ClassScores, told: bool) -> None:
        self.scores, self.outputs, self.certain = scores, [scores.name], told or scores.is_certain

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        for scores in filter(None, (survey.reading(ClassScores.of, name) for name in names)):
            if (told or scores.is_plausible) and cls.fits(survey, scores, told):
                yield cls(scores, told)

    @classmethod
    @abstractmethod
    def fits(cls, survey: Survey, scores: ClassScores, told: bool) -> bool: ...
