"""Whether the data can prove anything. What it cannot prove falls back, or stops the compile."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from trtamp.artifacts.manifest import MANIFEST, PLAN, Manifest
from trtamp.artifacts.plan import Cause, Decision, Plan
from trtamp.compiler.data_split import DataSplit
from trtamp.errors import InputError
from trtamp.files import digest_of
from trtamp.graph.model import Node
from trtamp.numerics import QUANTIZED
from trtamp.options import CompileOptions
from trtamp.reporting.text import counted
from trtamp.verification.metrics.base import Metric
from trtamp.verification.response import lack_of_response
from trtamp.verification.tolerance import Tolerance

if TYPE_CHECKING:
    from trtamp.compiler.setup import Setup


FEWEST_SAMPLES = 8
"""Distinct ones. A quantized plan needs so many in its validation set alone."""
_REAL_INPUTS = "Give --data with a few hundred real inputs"
_UNCHECKED = "or accept an unchecked result with --tolerance none"


class Ceiling(NamedTuple):
    """The data cannot prove a type narrower than this."""

    type: Literal["fp32", "fp16"]
    reason: str
    advice: str

    def fallbacks(self, nodes: Iterable[Node]) -> dict[str, Decision]:
        return dict.fromkeys(
            (node.name for node in nodes), Decision(type=self.type, cause=Cause.EVIDENCE, reason=self.reason)
        )

    def require_kept_by(self, plan: Plan) -> None:
        """Pins and replayed plans do not fall back."""
        chosen = (each for each in plan.nodes.values() if each.cause not in (Cause.SOURCE, Cause.UNSUPPORTED))
        if narrower := next(
            (each.type for each in chosen if each.is_quantized or each.type != self.type == "fp32"), None
        ):
            raise InputError(f"Cannot verify {narrower}, because {self.reason}. {self.advice}, {_UNCHECKED}.")


def require_data(options: CompileOptions, tolerance: Tolerance, needs_proof: bool) -> None:
    if options.data is not None or options.eval_data is not None or not tolerance.enforced:
        return
    if not tolerance.is_default:
        raise InputError("A tolerance can only be checked on real inputs. Give --data, or use --tolerance none.")
    if needs_proof:
        what = (
            "This plan was edited, or never verified"
            if options.plan is not None
            else "Reduced precision can change any answer"
        )
        raise InputError(f"{what}, and only real inputs can show that it does no harm. {_REAL_INPUTS}, {_UNCHECKED}.")


def require_enough(data: DataSplit) -> None:
    distinct = sum(each.distinct for each in data.real)
    if distinct < FEWEST_SAMPLES:
        count = sum(each.count for each in data.real)
        have = counted(distinct, "sample") if count == distinct else f"{count} samples, but only {distinct} distinct,"
        raise InputError(
            f"The data has {have} and a verdict needs at least {FEWEST_SAMPLES} distinct ones. {_REAL_INPUTS}, or a "
            f"tolerance of your own such as --tolerance sqnr=40."
        )


def find_ceiling(setup: Setup, metrics: Sequence[Metric]) -> Ceiling | None:
    validation = setup.data_split.validation
    if not (validation and setup.needs_proof and setup.tolerance.has_default_checks):
        return None
    with setup.progress.stage("verify"):
        lack = next((each.lack for each in metrics if each.lack), None) or lack_of_response(setup.source, validation)
    if lack:
        return Ceiling("fp32", f"the data proves nothing: {lack}", "Give --data with inputs like those in production")
    if validation.distinct < FEWEST_SAMPLES and not QUANTIZED.keys().isdisjoint(setup.types):
        reason = (
            f"quantizers need {FEWEST_SAMPLES} distinct samples to validate on, and there are {validation.distinct}"
        )
        return Ceiling("fp16", reason, f"Give --data with at least {4 * FEWEST_SAMPLES} samples")
    return None


def was_verified(plan: Plan, given: object) -> bool:
    """Release 0.1.0 recorded that only in the manifest beside the plan."""
    if plan.verified is not None or not isinstance(given, str | os.PathLike):
        return plan.verified == plan.fingerprint
    try:
        manifest = Manifest.load(Path(given).with_name(MANIFEST))
    except InputError:
        return False
    found, stored = manifest.verification, manifest.files.get(PLAN)
    same = bool(stored and stored.sha256 == digest_of(given) and Plan.load(given).fingerprint == plan.fingerprint)
    return same and bool(found and found.passed and found.data != "generated")
