"""Judges a detector by matching its boxes to FP32's, whatever their order or number."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trtamp.artifacts.verification import OutputErrors
from trtamp.graph.model import Model
from trtamp.verification.metrics.classification import lower_bound
from trtamp.verification.metrics.tensor import MISSING

SAME_BOX_IOU = 0.75
CONFIDENT = 0.7
"""A detection this sure in one model must be in the other with a score of at least `PRESENT`."""
PRESENT = 0.5
_TOO_FEW = 50

Outputs = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Found:
    boxes: np.ndarray
    scores: np.ndarray
    keys: np.ndarray
    """[detections, k]: the class, and the image's index in the batch."""


@dataclass(frozen=True)
class Layout:
    """Which outputs hold a detector's boxes, scores and classes."""

    boxes: str
    scores: str
    classes: str | None = None
    members: tuple[str, ...] = ()
    """Every output whose order or length follows the detections."""
    columns: tuple[int, int, tuple[int, ...]] | None = None
    """Where all is packed in one output: the first box column, the score column and the integer columns."""
    background: int | None = None
    """For class logits: the class that means "no object"."""
    logits: bool = False

    def is_unordered(self, name: str) -> bool:
        return name in self.members and not self.logits

    def fits(self, reference: Outputs, candidate: Outputs) -> bool:
        """Whether the candidate has these outputs, with any number of detections."""
        names = [name for name in (self.boxes, self.scores, self.classes) if name]
        if any(name not in candidate or candidate[name].ndim != reference[name].ndim for name in names):
            return False
        rows = candidate[self.boxes].shape[:-1]
        return all(candidate[name].shape == (*rows, *reference[name].shape[len(rows) :]) for name in names)

    def read(self, outputs: Outputs) -> Found:
        boxes, scores = outputs[self.boxes], outputs[self.scores]
        images = np.indices(boxes.shape[:-1])[0].reshape(-1, 1) * (boxes.ndim > 2)
        rows = boxes.reshape(-1, boxes.shape[-1])
        if self.columns:
            first, score, keys = self.columns
            return Found(rows[:, first : first + 4], rows[:, score], np.hstack([images, rows[:, keys]]))
        if self.logits:
            probabilities = _probabilities(scores.reshape(-1, scores.shape[-1]), self.background)
            return Found(rows, probabilities.max(1), np.hstack([images, probabilities.argmax(1)[:, None]]))
        classes = outputs[self.classes].reshape(-1, 1) if self.classes else images
        return Found(rows, scores.ravel(), np.hstack([images, classes]))


def selected_outputs(model: Model) -> set[str]:
    """Outputs that depend on which rows a TopK, NMS or threshold picked."""
    picked = model.downstream_of(("TopK", "NonMaxSuppression", "NonZero", "Compress"))
    return {each.name for each in model.outputs if each.name in picked}


def find_layout(outputs: Outputs, selected: set[str]) -> Layout | None:
    """From one batch of FP32's outputs. None if they are no detector's, or if that batch does not show it."""
    floats = {
        name: each for name, each in outputs.items() if each.dtype.kind == "f" and each.size and np.isfinite(each).all()
    }
    for name, boxes in ((name, each) for name, each in floats.items() if each.ndim in (2, 3)):
        rows = boxes.shape[:-1]
        members = tuple(selected if name in selected else ())
        if boxes.shape[-1] == 4:
            beside = [other for other, each in outputs.items() if each.shape in (rows, (*rows, 1))]
            classes = next((other for other in beside if _is_whole(outputs[other])), None)
            if scores := next((other for other in beside if other != classes and _is_score(outputs[other])), None):
                return Layout(name, scores, classes, members) if name in selected else None
            for other, logits in floats.items():
                if (
                    other != name
                    and boxes.ndim == 3
                    and logits.shape[:-1] == rows
                    and _is_score(boxes)
                    and logits.min() < 0
                ):
                    winners = np.bincount(logits.argmax(-1).ravel())
                    idle = int(winners.argmax()) if np.mean(logits.max(-1) > 0) > 0.5 else None
                    return Layout(name, other, None, (*members, name, other), background=idle, logits=True)
        elif (
            name in selected
            and boxes.shape[-1] in (5, 6, 7)
            and (columns := _columns(boxes.reshape(-1, boxes.shape[-1])))
        ):
            return Layout(name, name, None, members, columns)
    return None


class Matches:
    """Counts the confident detections of either model that the other has too."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.confident = self.matched = 0
        self.broken: str | None = None

    def add(self, reference: Outputs, candidate: Outputs) -> float:
        """Returns the share of this batch's confident detections that have no match."""
        if not self.layout.fits(reference, candidate):
            self.broken = "the candidate's boxes, scores or classes are missing or have another shape"
            return math.inf
        expected, actual = self.layout.read(reference), self.layout.read(candidate)
        if not (np.isfinite(actual.boxes).all() and np.isfinite(actual.scores).all()):
            self.broken = "its boxes or scores hold NaN or an infinity"
            return math.inf
        confident, matched = self.confident, self.matched
        shown = expected.boxes[expected.scores >= min(PRESENT, expected.scores.max(initial=0))]
        corners = bool(np.all(shown[:, 2:] >= shown[:, :2])) and not self.layout.logits
        # A model that is never sure is judged by its best detections.
        scale = min(1.0, float(expected.scores.max(initial=0))) if not self.layout.logits else 1.0
        for one, other in ((expected, actual), (actual, expected)):
            sure, there = one.scores > CONFIDENT * scale, other.scores >= PRESENT * scale
            same_class = (one.keys[sure][:, None] == other.keys[there][None]).all(2)
            overlaps = _iou(one.boxes[sure], other.boxes[there], corners)
            self.confident += int(sure.sum())
            self.matched += int((same_class & (overlaps >= SAME_BOX_IOU)).any(1).sum())
        return 1 - (self.matched - matched) / (self.confident - confident) if self.confident > confident else 0.0

    def judged(self, outputs: Mapping[str, OutputErrors]) -> dict[str, OutputErrors]:
        """The detector's outputs, with the matched share in place of the element-wise verdict."""
        if self.confident < _TOO_FEW and self.layout.logits:  # these keep their order, so their values can be compared
            return {}
        share = self.matched / self.confident if self.confident else 1.0
        verdict = {
            "kind": "detections",
            "broken": self.broken,
            "agreement": share,
            "agreement_at_least": lower_bound(share, self.confident) if self.confident else 0.0,
            "expected_agreement": None,
            "score_kept": None,
        }
        unordered = {} if self.layout.logits else dict.fromkeys(("centred_db", "weakest_group_db"))
        present = (name for name in self.layout.members if outputs[name].broken != MISSING)
        return {name: outputs[name].replace(**verdict, **unordered) for name in present}


def _iou(first: np.ndarray, second: np.ndarray, corners: bool) -> np.ndarray:
    if not corners:  # centre and size
        first, second = (
            np.hstack([each[:, :2] - each[:, 2:] / 2, each[:, :2] + each[:, 2:] / 2]) for each in (first, second)
        )
    sides = np.minimum(first[:, None, 2:], second[None, :, 2:]) - np.maximum(first[:, None, :2], second[None, :, :2])
    shared = np.maximum(sides, 0).prod(2)
    areas = [np.maximum(each[:, 2:] - each[:, :2], 0).prod(1) for each in (first, second)]
    union = areas[0][:, None] + areas[1][None] - shared
    return np.divide(shared, union, out=np.ones_like(shared), where=union > 0)


def _probabilities(logits: np.ndarray, background: int | None) -> np.ndarray:
    with np.errstate(all="ignore"):
        if background is None:
            return 1 / (1 + np.exp(-logits))
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return np.delete(powers / powers.sum(1, keepdims=True), background, 1)


def _columns(rows: np.ndarray) -> tuple[int, int, tuple[int, ...]] | None:
    width = rows.shape[1]
    for first in dict.fromkeys((0, width - 4, 1)):
        rest = [column for column in range(width) if not first <= column < first + 4]
        keys = tuple(column for column in rest if _is_whole(rows[:, column]))
        scores = [column for column in rest if column not in keys]
        if len(scores) == 1 and _is_score(rows[:, scores[0]]):
            return first, scores[0], keys
    return None


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and np.array_equal(values, np.rint(values))


def _is_score(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.all((values >= 0) & (values <= 1)))
