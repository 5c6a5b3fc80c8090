"""Finds a detector's boxes, scores and classes among a model's outputs, and decodes them as its user would."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from trtamp.artifacts.pipeline import Columns, Step
from trtamp.verification.chunks import Outputs
from trtamp.verification.metrics.scores import from_0_to_1, sigmoid, softmax, sums_to_one
from trtamp.verification.survey import Survey

LEAST_SCORE = 0.1
"""Users keep detections from 0.25. Those a little below show how scores near that move."""
_NMS_IOU, _MOST_CANDIDATES = 0.45, 300
_FEWEST_ANCHORS = 16
_FEWEST_OFFSETS = 512  # four signed numbers for each token may be anything
_NARROWEST_GRID = 0.15  # as a standard deviation; places that are spread evenly from 0 to 1 have 0.29
_PICKING = ("TopK", "NonMaxSuppression", "NonZero", "Compress")
_PUTTING_BACK = ("ScatterND", "ScatterElements")


class Found(NamedTuple):
    """One row for each box."""

    boxes: np.ndarray
    """As corners."""
    scores: np.ndarray
    classes: np.ndarray
    riders: Mapping[str, np.ndarray]
    """By output: what comes with each box, such as keypoints or a mask."""

    def at(self, rows: np.ndarray) -> Found:
        return Found(
            self.boxes[rows],
            self.scores[rows],
            self.classes[rows],
            {name: each[rows] for name, each in self.riders.items()},
        )


@dataclass(frozen=True)
class Field:
    """Some columns of an output that has a row for each box."""

    name: str
    columns: slice | list[int] | None = None
    transposed: bool = False

    def read(self, outputs: Outputs, rows: tuple[int, ...] | None = None) -> np.ndarray:
        """[*rows, columns]. `rows` is the shape of the axes that count boxes, if the output has more."""
        array = outputs[self.name].swapaxes(1, 2) if self.transposed else outputs[self.name]
        array = array if rows is None else array.reshape(*rows, math.prod(array.shape[len(rows) :]))
        return array if self.columns is None else array[..., self.columns]


@dataclass(frozen=True)
class Head:
    boxes: Field
    scores: Field
    geometry: Literal["corners", "centres", "offsets"] = "corners"
    """Offsets from anchors cannot be decoded here, so such boxes are matched by their anchor."""
    squash: Literal["sigmoid", "softmax"] | None = None
    background: int | None = None
    objectness: Field | None = None
    classes: Field | None = None
    image: Field | None = None
    count: Field | None = None
    """How many of each image's rows hold a box."""
    riders: tuple[Field, ...] = ()
    picked: tuple[str, ...] = ()
    """For a model that picks its own detections: every output whose order or length follows them."""

    @property
    def outputs(self) -> list[str]:
        fields = (self.scores, self.boxes, self.classes, *self.riders)
        return list(dict.fromkeys([*(each.name for each in fields if each), *self.picked]))

    def read(self, outputs: Outputs) -> list[Found]:
        """For each image, every box."""
        boxes = self.boxes.read(outputs)
        rows = boxes.shape[:-1]
        scores = self.scores.read(outputs, rows)
        scores = {"sigmoid": sigmoid, "softmax": softmax}[self.squash](scores) if self.squash else scores
        scores = scores if self.background is None else np.delete(scores, self.background, -1)
        best = scores.max(-1) * (self.objectness.read(outputs, rows)[..., 0] if self.objectness else 1)
        if self.count:
            best = np.where(np.arange(rows[1]) < self.count.read(outputs, rows[:1]), best, 0)
        classes = self.classes.read(outputs, rows)[..., 0].astype(np.int64) if self.classes else scores.argmax(-1)
        riders = {each.name: each.read(outputs, rows) for each in self.riders}
        if self.geometry == "centres":
            boxes = as_corners(boxes)
        elif self.geometry == "offsets":
            riders[self.boxes.name] = boxes
            boxes = np.broadcast_to(2.0 * np.arange(rows[-1])[:, None] + [0, 0, 1, 1], boxes.shape)
        found = Found(boxes, best, classes, riders)
        if len(rows) > 1:
            return [found.at(np.array(index)) for index in range(rows[0])]
        if self.image:  # boxes of different images must not match, so each image's lie apart
            reach = 1e5 * self.image.read(outputs, rows)
            return [found._replace(boxes=boxes + reach.astype(np.float64))]
        return [found]

    def kept(self, found: Found, least: float) -> np.ndarray:
        """The rows that its user would keep, best first."""
        rows = np.flatnonzero(found.scores >= least)
        rows = rows[np.argsort(-found.scores[rows], kind="stable")[:_MOST_CANDIDATES]]
        if self.picked or len(rows) < 2:
            return rows
        rivals = np.triu(
            (overlaps(found.boxes[rows], found.boxes[rows]) > _NMS_IOU)
            & (found.classes[rows, None] == found.classes[rows]),
            1,
        )
        alive = np.ones(len(rows), bool)
        for index in np.flatnonzero(rivals.any(1)):
            if alive[index]:
                alive &= ~rivals[index]
        return rows[alive]


def as_corners(boxes: np.ndarray) -> np.ndarray:
    """From centres and sizes."""
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def heads_of(step: Step) -> tuple[Head, Head]:
    """What a pipeline's `nms` reads, and what it gives."""
    head = step.head
    assert head is not None

    def field(part: Columns) -> Field:
        return Field(step.inner(part.name), slice(part.start, part.stop), part.transposed)

    count, boxes, scores, classes, *riders = map(Field, step.gives)
    raw = Head(
        field(head.boxes),
        field(head.scores),
        "centres" if head.centres else "corners",
        head.squash,
        head.background,
        field(head.objectness) if head.objectness else None,
        riders=tuple(map(field, head.riders)),
    )
    return raw, Head(boxes, scores, classes=classes, count=count, riders=tuple(riders), picked=step.gives)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each box of `first` with each of `second`."""
    return iou(first[:, None], second[None])


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.maximum(high[..., 0] - low[..., 0], 0) * np.maximum(high[..., 1] - low[..., 1], 0)

    first, second = first.astype(np.float64), second.astype(np.float64)
    shared = area(np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:]))
    union = area(first[..., :2], first[..., 2:]) + area(second[..., :2], second[..., 2:]) - shared
    return np.divide(shared, union, out=(first == second).all(-1).astype(np.float64), where=union > 0)


def find_head(survey: Survey, names: Sequence[str], told: bool) -> Head | None:
    """From the example with the most rows, since a model that picks its detections may have none for most."""
    outputs = max(
        (each.reference for each in survey.examples), key=lambda each: sum(map(np.count_nonzero, each.values()))
    )
    outputs = {name: outputs[name] for name in names if outputs[name].size and outputs[name].dtype.kind in "fiub"}
    floats = {name: each for name, each in outputs.items() if each.dtype.kind == "f" and np.isfinite(each).all()}
    picking = survey.source.downstream_of(_PICKING, _PUTTING_BACK)
    picked = tuple(name for name in names if name in picking)
    tables = [name for name, each in floats.items() if each.ndim in (2, 3)]
    fields = [Field(name, transposed=each) for name in tables for each in (False, True) if floats[name].ndim == 3]
    fields = [each for each in fields if told or each.read(floats).shape[1] >= _FEWEST_ANCHORS]
    fields.sort(key=lambda each: each.read(floats).shape[1] < each.read(floats).shape[2])  # anchors outnumber columns
    raw = itertools.chain(
        (_split_head(each, floats, survey, told) for each in fields),
        (_packed_head(each, floats) for each in fields if told or _follows_a_grid(each, survey)),
    )

    def is_steady(name: str) -> bool:
        return len({each.reference[name].shape[-1] for each in survey.examples}) == 1

    heads = itertools.chain(
        (_picked_head(name, outputs, picked) for name in tables if name in picked and is_steady(name)),
        (each for each in raw if each and (told or _is_sparse(each, outputs))),
    )
    return next((_with_geometry(each, outputs) for each in heads if each), None)


def _picked_head(name: str, outputs: Outputs, picked: tuple[str, ...]) -> Head | None:
    rows, width = outputs[name].shape[:-1], outputs[name].shape[-1]
    others = [each for each in picked if each != name and each in outputs and outputs[each].shape[: len(rows)] == rows]
    if width == 4:
        single = [each for each in others if outputs[each].size == math.prod(rows)]
        scores = next((each for each in single if _is_score(outputs[each]) and not _is_whole(outputs[each])), None)
        classes = next((each for each in single if each != scores and _is_whole(outputs[each])), None)
        riders = tuple(Field(each) for each in others if each not in (scores, classes))
        return (
            Head(Field(name), Field(scores), classes=Field(classes) if classes else None, riders=riders, picked=picked)
            if scores
            else None
        )
    table = outputs[name].reshape(-1, width)
    for first in dict.fromkeys((0, 1, width - 4)) if width > 4 else ():
        rest = [column for column in range(width) if not first <= column < first + 4]
        whole = [column for column in rest[:3] if _is_whole(table[:, column])]
        score = next((column for column in rest[:3] if column not in whole and _is_score(table[:, column])), None)
        extra = [column for column in rest if column not in (*whole, score)]
        boxes = table[:, first : first + 4]
        are_boxes = np.mean((boxes[:, 2:] >= np.minimum(boxes[:, :2], 0)).all(1)) > 0.9
        if score is not None and are_boxes and all(column > max(score, first) for column in extra):
            image = whole.pop(0) if len(whole) > 1 else None
            return Head(
                Field(name, slice(first, first + 4)),
                Field(name, [score]),
                classes=Field(name, whole[:1]) if whole else None,
                image=None if image is None else Field(name, [image]),
                riders=(*[Field(name, extra)] * bool(extra), *map(Field, others)),
                picked=picked,
            )
    return None


def _split_head(boxes: Field, floats: Outputs, survey: Survey, told: bool) -> Head | None:
    """SSD's and DETR's form: boxes in one output and scores in another."""
    images, anchors, width = (table := boxes.read(floats)).shape
    if width != 4 or sums_to_one(table, 2):
        return None
    if not (told or anchors >= _FEWEST_OFFSETS or np.mean(table[..., 2:] >= 0) > 0.99):
        return None
    beside = [
        Field(name, transposed=each.shape[1] != anchors)
        for name, each in floats.items()
        if name != boxes.name and each.ndim in (2, 3) and len(each) == images and anchors in each.shape[1:]
    ]
    for field in sorted(beside, key=lambda each: not _is_score(floats[each.name])):
        scores = field.read(floats, (images, anchors)).reshape(images * anchors, -1)
        winners = np.bincount(scores.argmax(1))
        idle = int(winners.argmax()) if scores.shape[1] > 1 and winners.max() > len(scores) / 2 else None
        head = Head(boxes, field, riders=tuple(each for each in beside if each is not field))
        if _is_score(scores):
            return replace(head, background=idle if sums_to_one(scores, 1) else None)
        if not (told or survey.head(field.name)):
            continue
        if np.mean(scores.max(1) < 0) > 0.5:
            return replace(head, squash="sigmoid")
        if idle is not None:
            return replace(head, squash="softmax", background=idle)
    return None


def _packed_head(field: Field, floats: Outputs) -> Head | None:
    """YOLO's form: a box, perhaps an objectness, the classes' scores, and then anything else."""
    table = field.read(floats)
    anchors, width = table.shape[1:]
    table = table.reshape(-1, width)
    bounded = [*from_0_to_1(table, 0)[4:].tolist(), False]
    end = 4 + bounded.index(False)
    if end == 4 or width > 4 * anchors or table[:, 2:4].min() < 0:
        return None
    idle = [*(np.median(table[:, 4:end], 0) < LEAST_SCORE).tolist(), False]
    has_objectness = end > 5 and _is_objectness(table[:, 4], table[:, 5:end], field.transposed)
    if not has_objectness and idle[0] and np.median(table[:, :2]) <= 1:  # keypoints then lie from 0 to 1 as well
        end = 4 + idle.index(False)
    part = partial(replace, field)
    return Head(
        part(columns=slice(4)),
        part(columns=slice(4 + has_objectness, end)),
        objectness=part(columns=[4]) if has_objectness else None,
        riders=(part(columns=slice(end, None)),) * (end < width),
    )


def _is_objectness(first: np.ndarray, classes: np.ndarray, transposed: bool) -> bool:
    """With one, the classes' scores are high even where there is no object; or it is constant, as in YOLOv6.

    YOLOv5 has one, and a row for each anchor. YOLOv8 has none, and a column for each, so that takes more evidence.
    """
    usual, best = float(np.median(first)), classes.max(1)
    is_busy = bool(np.median(best) > max(LEAST_SCORE, 4 * usual))
    if transposed:
        return bool(first.min() == 1 or (is_busy and 30 * usual < np.median(classes, 0).min()))
    # An object has some class. The first class's objects seldom have another.
    beside = best[first > 2.5 * LEAST_SCORE]
    return is_busy or usual >= LEAST_SCORE or bool(beside.size and np.median(beside) > 2.5 * LEAST_SCORE)


def _follows_a_grid(field: Field, survey: Survey) -> bool:
    """Whether the first two columns span an image, and depend more on the anchor than on the image."""
    columns = [field.read({field.name: each})[..., :2] for each in survey.arrays(field.name) if each.ndim == 3]
    alike = [each for each in columns if each.shape[1:] == columns[0].shape[1:]]
    places = np.concatenate(alike or [np.zeros((1, 1, 2))])
    spread = places.var((0, 1))
    return bool(np.all(places.var(0).mean(0) < spread / 2) and np.all(places.mean(0).std(0) > _NARROWEST_GRID))


def _is_sparse(head: Head, outputs: Outputs) -> bool:
    """Whether most anchors hold no object, as a detector's do."""
    return bool(np.mean([np.mean(each.scores < 2.5 * LEAST_SCORE) for each in head.read(outputs)]) > 0.5)


def _with_geometry(head: Head, outputs: Outputs) -> Head:
    boxes = head.boxes.read(outputs).reshape(-1, 4)
    if np.mean((boxes[:, 2:] >= boxes[:, :2]).all(1)) > 0.95:
        return head
    return replace(head, geometry="centres" if head.picked or np.mean(boxes[:, 2:] >= 0) > 0.99 else "offsets")


def _is_whole(values: np.ndarray) -> bool:
    return np.array_equal(values, np.rint(values))


def _is_score(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(not values.size or from_0_to_1(values))
