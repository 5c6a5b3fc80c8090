"""Settles how `nms` reads a detector's outputs: by what they hold, unless the user or the exporter says."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtamp.artifacts.pipeline import Columns, DetectorHead
from trtamp.errors import InputError
from trtamp.graph.model import Model
from trtamp.graph.pipeline_stamp import pipeline_of
from trtamp.pipeline.raw_input import image_inputs
from trtamp.pipeline.writing import shapes_text
from trtamp.verification.metrics.detector_heads import Field, Head, find_head
from trtamp.verification.metrics.scores import sums_to_one
from trtamp.verification.survey import Survey

EXPECTED = (
    "a detector's raw head: one output of [batch, 4 + classes, anchors] or [batch, anchors, 5 + classes] with scores "
    "from 0 to 1, as YOLO has, or boxes of [batch, anchors, 4] beside scores of [batch, anchors, classes], as SSD has"
)
_LARGEST_SHARE = 2.0  # boxes reach a little past the image


def describe_head(survey: Survey, names: Sequence[str], settings: Mapping[str, Any]) -> DetectorHead:
    model = survey.source
    # Scores for four classes have the shape of boxes.
    found = find_head(survey, sorted(names, key=survey.is_squashed), True)
    outputs = shapes_text(each for each in model.outputs if each.name in names)
    if found is None:
        raise InputError(
            f"--postprocess nms expects {EXPECTED}. The model gives {outputs}. Cut it at such tensors with --outputs, "
            "or drop the step."
        )
    if found.picked:
        raise InputError(
            f"The model picks its own detections, {outputs}, and --postprocess nms expects {EXPECTED}. Drop the step, "
            "or cut the model at its raw head with --outputs."
        )
    notes = model.metadata
    if notes.get("task") == "obb":
        raise InputError(f"The model's boxes, in {outputs}, are rotated, and nms takes upright ones. Drop the step.")
    geometry = settings.get("boxes", found.geometry)
    if geometry == "offsets":
        raise InputError(
            f"In {outputs}, the boxes are offsets from anchors that the model does not hold, and --postprocess nms "
            "expects corners, or centres and sizes. Export the model with its box decoding."
        )
    head = DetectorHead(
        boxes=_columns(found.boxes, survey),
        scores=_columns(found.scores, survey),
        objectness=_columns(found.objectness, survey) if found.objectness else None,
        riders=tuple(_columns(each, survey) for each in found.riders if survey.arrays(each.name)[0].ndim == 3),
        centres=geometry != "corners",
        scaled_by=_scaled_by(model, found, survey, settings.get("units")),
        squash=found.squash,
    )
    if head.boxes.name == head.scores.name:
        head = _as_told(head, settings, len(re.findall(r"[{,]\s*\d+: ['\"]", notes.get("names", ""))), outputs)
    elif told := sorted(settings.keys() & {"classes", "objectness"}):
        raise InputError(f"In --postprocess, {told[0]} is for a head with one output, and the model gives {outputs}.")
    return head.replace(background=_background(head, found, survey, settings.get("background")))


def _columns(field: Field, survey: Survey) -> Columns:
    array = survey.arrays(field.name)[0]
    places = np.arange(1 if array.ndim == 2 else array.shape[1 if field.transposed else 2])
    places = places if field.columns is None else places[field.columns]
    return Columns(
        name=field.name, start=places[0], stop=places[-1] + 1, transposed=field.transposed and array.ndim > 2
    )


def _as_told(head: DetectorHead, settings: Mapping[str, Any], named: int, outputs: str) -> DetectorHead:
    """`named` is the number of class names that Ultralytics' exporter has recorded."""
    part, width = head.scores, max(each.stop for each in (head.scores, *head.riders))
    classes = settings.get("classes", named if 0 < named <= width - 4 else None)
    if "objectness" in settings:
        has_objectness = settings["objectness"] == "yes"
    elif classes and width - classes in (4, 5):
        has_objectness = width - classes == 5
    else:
        has_objectness = head.objectness is not None
    start = 4 + has_objectness
    stop = start + classes if classes else part.stop
    if not start < stop <= width:
        raise InputError(
            f"--postprocess nms expects {max(stop, start + 1)} columns or more with these settings, and {outputs} has "
            f"{width}. Correct classes or objectness."
        )
    return head.replace(
        objectness=part.replace(start=4, stop=5) if has_objectness else None,
        scores=part.replace(start=start, stop=stop),
        riders=(part.replace(start=stop, stop=width),) * (stop < width),
    )


def _background(head: DetectorHead, found: Head, survey: Survey, told: int | None) -> int | None:
    classes = head.scores.stop - head.scores.start
    if told is not None and (told >= classes or (told == 0 and classes == 1)):
        raise InputError(
            f"In --postprocess, background is {told}, and the model scores {classes} classes, numbered from 0. Give "
            "one that leaves another, or -1 for none."
        )
    if told is not None:
        return told if told >= 0 else None
    if found.background is not None or head.boxes.name == head.scores.name or classes == 1:
        return found.background
    # Where the classes' scores add up to one, some class must stand for no object.
    return 0 if sums_to_one(found.scores.read(survey.examples[0].reference), 2) else None


def _scaled_by(model: Model, found: Head, survey: Survey, units: str | None) -> tuple[str, int] | None:
    reach = max(float(np.quantile(np.abs(found.boxes.read(each.reference)), 0.99)) for each in survey.examples)
    if units == "pixels" or (units is None and reach > _LARGEST_SHARE):
        return None
    pipeline = pipeline_of(model)
    if raw := pipeline and pipeline.raw_input:
        return raw.name, len(next(each for each in model.inputs if each.name == raw.name).shape) - 3
    images = [each for each in image_inputs(model.inputs) if len(each.shape) == 4]
    if len(images) == 1:
        shape = images[0].shape
        return images[0].name, 1 if shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4) else 2
    if units:
        raise InputError(
            f"units=shares needs one image input to take the size from, and the model has {shapes_text(model.inputs)}. "
            "Drop it from --postprocess."
        )
    return None
