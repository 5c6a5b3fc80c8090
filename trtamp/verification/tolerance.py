"""What counts as keeping the model's answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trtamp.artifacts.verification import OutputErrors
from trtamp.errors import InputError, listed
from trtamp.numerics import Precision

Check = Callable[[Mapping[str, Any], Mapping[str, Any]], bool]
"""Given FP32's outputs and the candidate's over all verification samples, says whether the candidate will do."""

ToleranceSpec = str | Iterable[str] | Check | None
Limits = dict[str, float]

_VALID = {
    "sqnr": (-math.inf, math.inf),
    "cosine": (-1, 1),
    "agreement": (0, 1),
    "top1-drop": (0, 1),
    "abs": (0, math.inf),
    "rel": (0, math.inf),
}

SCORE_KEPT = 0.99
VALUES_DB = 20.0
"""The error is 1% of the output's variance."""
SCORES_DB = 14.0
"""Guards a regression that only looks like class scores."""
SCORES_AGREEMENT = 0.97
"""Many classifiers are less sure than they are right, which makes a changed answer look cheaper than it is."""
INTEGER_AGREEMENT = 0.99
DETECTIONS_KEPT = 0.98
HEALTHY_DB: dict[Precision, float] = {"fp32": 60.0, "fp16": 35.0}
"""Below this, more than plain rounding is at work, and unseen inputs may fare worse."""


class Reading(NamedTuple):
    complaint: str
    excess: float
    """About how many times more error there is than the limit allows. Above 1 is a failure."""


@dataclass(frozen=True)
class Tolerance:
    precision: Precision
    limits: dict[str | None, Limits] = field(default_factory=dict)
    """By output; under None, for every output. An output with none gets the default."""
    check: Check | None = None
    enforced: bool = True
    text: str = "default"

    @property
    def is_default(self) -> bool:
        return self.enforced and not self.limits and self.check is None

    def limits_for(self, name: str, errors: OutputErrors | None = None) -> Limits:
        """With `errors`, a limit for every output is dropped where this one has no such measure."""
        general = self.limits.get(None, {})
        if errors is not None:
            general = {measure: limit for measure, limit in general.items() if _measured(measure, errors) is not None}
        return general | self.limits.get(name, {})

    def shortfalls(self, name: str, errors: OutputErrors, close: bool) -> list[Reading]:
        """How the output stands to each of its limits. `close` is the verdict of the element-wise comparison."""
        if errors.broken:
            return [Reading(errors.broken, math.inf)]
        limits = self.limits_for(name, errors)
        if not limits:
            return [] if self.check else _default_readings(errors, self.precision)
        bounds = f"abs={limits.get('abs', 0):g} and rel={limits.get('rel', 0):g}"
        found = [] if close else [Reading(f"some values differ by more than both {bounds}", math.inf)]
        for measure, limit in limits.items():
            value = _measured(measure, errors)
            if value is None:
                raise InputError(f"The output {name!r} has no {measure} to measure. Choose another measure for it.")
            if measure not in ("abs", "rel"):
                text = f"{measure} is {value:.6g}, and the tolerance is {limit:g}"
                value, limit = (1 - value, 1 - limit) if measure == "top1-drop" else (value, limit)
                found.append(Reading(text, _excess(value, limit, {"sqnr": 0, "cosine": 1}.get(measure, 2))))
        return found

    def require_measurable(self, outputs: Mapping[str, OutputErrors]) -> None:
        for measure in self.limits.get(None, {}):
            if all(_measured(measure, errors) is None and not errors.broken for errors in outputs.values()):
                raise InputError(f"No output of the model has a {measure} to measure. Choose another --tolerance.")


def parse_tolerance(spec: ToleranceSpec, precision: Precision, outputs: Sequence[str]) -> Tolerance:
    if callable(spec):
        return Tolerance(precision, check=spec, text="a function of the user's")
    texts = [] if spec is None else [spec] if isinstance(spec, str) or not isinstance(spec, Iterable) else list(spec)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"A tolerance is text such as 'sqnr=30', or a function; not {spec!r}.")
    words = [text.strip().lower() for text in texts]
    if words in ([], ["default"]):
        return Tolerance(precision)
    if words == ["none"]:
        return Tolerance(precision, enforced=False, text="none")
    limits: dict[str | None, Limits] = {}
    for text in texts:
        output = None
        for item in text.split(","):
            named, measure, value = _parse_item(item, text)
            output = named or output  # "boxes:abs=1,rel=0.01" is all about boxes
            if output is not None and output not in outputs:
                raise InputError(f"The tolerance {text!r} names {output!r}; the outputs are {listed(outputs)}.")
            limits.setdefault(output, {})[measure] = value
    return Tolerance(precision, limits, text=" ".join(texts))


def _parse_item(item: str, text: str) -> tuple[str | None, str, float]:
    output, _, setting = item.rpartition(":")
    measure, _, number = setting.partition("=")
    measure = measure.strip().lower().replace("_", "-")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if measure not in _VALID or not math.isfinite(value):
        raise InputError(
            f"Cannot read the tolerance {text!r}. Write sqnr=30, cosine=0.999, agreement=0.99, top1-drop=0.005 or "
            "abs=0.01,rel=0.01, each with OUTPUT: before it if you like; or none."
        )
    low, high = _VALID[measure]
    if not low <= value <= high:
        raise InputError(f"In the tolerance {text!r}, {measure} must lie between {low} and {high}.")
    return output.strip() or None, measure, value


def _measured(measure: str, errors: OutputErrors) -> float | None:
    if measure == "top1-drop":
        return errors.top1 and errors.top1[0] - errors.top1[1]
    return {"sqnr": errors.sqnr_db, "cosine": errors.cosine, "agreement": errors.agreement}.get(measure, 0.0)


def _excess(value: float, floor: float, power: int) -> float:
    """`power` is 0 for decibels; else the power of a share's distance from 1 that grows as the error's energy does."""
    if not power:
        return float(10 ** min((floor - value) / 10, 30))
    if floor >= 1:
        return math.inf if value < 1 - 1e-12 else 0.0
    return round(max(1 - value, 0) / (1 - floor), 9) ** power


def _default_readings(errors: OutputErrors, precision: Precision) -> list[Reading]:
    floors: list[tuple[str, float | None, float, int]]
    if errors.kind == "integers":
        floors = [("the share of unchanged values", errors.agreement, INTEGER_AGREEMENT, 2)]
    elif errors.kind == "detections":
        floors = [("the share of confident detections that both models have", errors.agreement, DETECTIONS_KEPT, 1)]
    else:
        floors = [
            ("SQNR in dB", errors.sqnr_db, HEALTHY_DB.get(precision, 0.0), 0),
            ("SQNR about the mean, in dB,", errors.centred_db, VALUES_DB if errors.kind == "values" else SCORES_DB, 0),
            ("SQNR of one group of channels, in dB,", errors.weakest_group_db, VALUES_DB, 0),
            ("the estimated share of the task score kept", errors.score_kept, SCORE_KEPT, 1),
        ]
        if errors.kind == "scores":
            floors.append(("the estimated share of unchanged answers", errors.expected_agreement, SCORES_AGREEMENT, 2))
    return [
        Reading(f"{what} is {value:.4g}, below {floor:g}", _excess(value, floor, power))
        for what, value, floor, power in floors
        if value is not None
    ]
