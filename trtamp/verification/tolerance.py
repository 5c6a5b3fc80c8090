"""What counts as keeping the model's answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trtamp.artifacts.verification import OutputErrors
from trtamp.errors import InputError, listed, require_choice
from trtamp.numerics import Precision
from trtamp.options import CompareOptions, task_specs
from trtamp.verification.metrics.tasks import TASKS

UserCheck = Callable[[Mapping[str, Any], Mapping[str, Any]], bool]
"""Given FP32's outputs and the candidate's over all verification samples, says whether the candidate will do."""

ToleranceSpec = str | Iterable[str] | UserCheck | None
Limits = dict[str, float]

_VALID = {
    "score": (0.5, 0.999999),
    "perplexity": (0, math.inf),
    "sqnr": (-math.inf, math.inf),
    "cosine": (-1, 1),
    "agreement": (0, 1),
    "top1-drop": (0, 1),
    "abs": (0, math.inf),
    "rel": (0, math.inf),
}

DEFAULT_SCORE = 0.99
"""The share of its task's score that each output must keep."""
HEALTHY_DB: dict[Precision, float] = {"fp32": 60.0, "fp16": 35.0}
"""Below this, more than plain rounding is at work, and unseen inputs may fare worse."""
_HEADROOM = 10.0
"""A mask whose own checks would pass with so many times the error has room for those inputs too."""


class Reading(NamedTuple):
    complaint: str
    excess: float
    """About how many times more error there is than the limit allows. Above 1 is a failure."""


@dataclass(frozen=True)
class Tolerance:
    precision: Precision
    limits: dict[str | None, Limits] = field(default_factory=dict)
    """By output; under None, for every output. An output with none gets the default."""
    check: UserCheck | None = None
    enforced: bool = True
    text: str = "default"
    scores: dict[str | None, float] = field(default_factory=dict)
    """By output, as `limits`: the share of the score that the default checks must keep."""
    tasks: dict[str | None, str] = field(default_factory=dict)

    @property
    def is_default(self) -> bool:
        return self.enforced and not self.limits and not self.scores and self.check is None

    @property
    def has_default_checks(self) -> bool:
        """Whether it relies on trtamp's own measures, perhaps with another score."""
        return self.enforced and (None in self.scores or (None not in self.limits and self.check is None))

    def budget(self, name: str) -> float:
        """The share of the score that the output may lose."""
        return 1 - self.scores.get(name, self.scores.get(None, DEFAULT_SCORE))

    def default_readings(self, errors: OutputErrors) -> list[Reading]:
        readings = [Reading(str(each), each.excess) for each in errors.measures]
        if errors.sqnr_db is not None and errors.kind != "integers" and (floor := HEALTHY_DB.get(self.precision)):
            text = f"SQNR in dB is {errors.sqnr_db:.4g}, below {floor:g}"
            excess = _excess(errors.sqnr_db, floor, 0)
            if errors.saturates and self.precision == "fp16":
                own = (each.excess for each in errors.measures if each.task in errors.tasks)
                excess = min(excess, _HEADROOM * max(own, default=math.inf))
            readings.append(Reading(text, excess))
        return readings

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
        scored = name in self.scores or None in self.scores
        found = self.default_readings(errors) if scored or not (limits or self.check) else []
        bounds = f"abs={limits.get('abs', 0):g} and rel={limits.get('rel', 0):g}"
        found += [] if close else [Reading(f"some values differ by more than both {bounds}", math.inf)]
        for measure, limit in limits.items():
            value = _measured(measure, errors)
            if value is None:
                raise InputError(f"The output {name!r} has no {measure} to measure. Choose another measure for it.")
            if measure not in ("abs", "rel"):
                text = f"{measure} is {value:.6g}, and the tolerance is {limit:g}"
                value, limit = (1 - value, 1 - limit) if measure in ("top1-drop", "perplexity") else (value, limit)
                found.append(
                    Reading(text, _excess(value, limit, {"sqnr": 0, "cosine": 1, "perplexity": 1}.get(measure, 2)))
                )
        return found

    def require_measurable(self, outputs: Mapping[str, OutputErrors]) -> None:
        for measure in self.limits.get(None, {}):
            if all(_measured(measure, errors) is None and not errors.broken for errors in outputs.values()):
                raise InputError(f"No output of the model has a {measure} to measure. Choose another --tolerance.")


def parse_tolerance(options: CompareOptions, precision: Precision, outputs: Sequence[str]) -> Tolerance:
    return replace(_parse(options.tolerance, precision, outputs), tasks=_parse_tasks(options.task, outputs))


def _parse_tasks(specs: Iterable[str] | Mapping[str, str], outputs: Sequence[str]) -> dict[str | None, str]:
    tasks: dict[str | None, str] = {}
    for spec in task_specs(specs):
        output, _, kind = (part.strip() for part in spec.rpartition(":"))
        require_choice("task", kind.lower(), TASKS)
        if output and output not in outputs:
            raise InputError(f"--task {spec!r} names {output!r}; the outputs are {listed(outputs)}.")
        if tasks.setdefault(output or None, kind.lower()) != kind.lower():
            raise InputError(
                f"--task gives two kinds for {output or 'every output'}. Give one for each, as OUTPUT:KIND."
            )
    return tasks


def _parse(spec: ToleranceSpec, precision: Precision, outputs: Sequence[str]) -> Tolerance:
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
    scores: dict[str | None, float] = {}
    for text in texts:
        output = None
        for item in text.split(","):
            named, measure, value = _parse_item(item, text)
            output = named or output  # "boxes:abs=1,rel=0.01" is all about boxes
            if output is not None and output not in outputs:
                raise InputError(f"The tolerance {text!r} names {output!r}; the outputs are {listed(outputs)}.")
            if measure == "score":
                scores[output] = value
            else:
                limits.setdefault(output, {})[measure] = value
    return Tolerance(precision, limits, text=" ".join(texts), scores=scores)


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
            f"Cannot read the tolerance {text!r}. Write score=0.999, sqnr=30, cosine=0.999, agreement=0.99, "
            "top1-drop=0.005, perplexity=0.05 or abs=0.01,rel=0.01, each with OUTPUT: before it if you like; or none."
        )
    low, high = _VALID[measure]
    if not low <= value <= high:
        raise InputError(f"In the tolerance {text!r}, {measure} must lie between {low} and {high}.")
    return output.strip() or None, measure, value


def _measured(measure: str, errors: OutputErrors) -> float | None:
    if measure == "top1-drop":
        return errors.top1 and errors.top1[0] - errors.top1[1]
    known = {
        "sqnr": errors.sqnr_db,
        "cosine": errors.cosine,
        "agreement": errors.agreement,
        "perplexity": errors.perplexity_rise,
    }
    return known.get(measure, 0.0)


def _excess(value: float, floor: float, power: int) -> float:
    """`power` is 0 for decibels; else the power of a share's distance from 1 that grows as the error's energy does."""
    if not power:
        return float(10 ** min((floor - value) / 10, 30))
    if floor >= 1:
        return math.inf if value < 1 - 1e-12 else 0.0
    return round(max(1 - value, 0) / (1 - floor), 9) ** power
