"""Puts a verification into words: each output's error, its task, and the checks on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from trtamp.artifacts.verification import EXACT_DB, Measure, OutputErrors, Verification
from trtamp.reporting.text import Row, counted, names_text

_MOST_LINES = 4


class NamedCheck(NamedTuple):
    output: str
    measure: Measure


def ranked_outputs(verification: Verification) -> list[tuple[str, OutputErrors]]:
    """Those that fail, then those that hold a task's answers, and among each the worst first."""
    return sorted(
        verification.outputs.items(), key=lambda item: (not item[1].failures, not item[1].tasks, -item[1].excess)
    )


def ranked_checks(verification: Verification) -> list[NamedCheck]:
    """Those that fail or come closest to it first."""
    checks = [NamedCheck(name, each) for name, errors in ranked_outputs(verification) for each in errors.measures]
    return sorted(checks, key=lambda each: -each.measure.excess)


def output_rows(verification: Verification) -> list[str]:
    """The few that matter most."""
    groups = list(_grouped(verification, error_text).items())
    lines = [f"{names_text(names)}: {text}" for text, names in groups[:_MOST_LINES]]
    others = sum(len(names) for _, names in groups[_MOST_LINES:])
    return [*lines, f"and {counted(others, 'more output')}"] if others else lines


def check_rows(verification: Verification) -> list[Row]:
    """Each output's task, and the check that came closest to failing."""
    tasks = [f"{names_text(names)}: {task}" for task, names in _grouped(verification, task_text).items()]
    rows = [("Task", "; ".join(tasks))] if tasks else []
    if verification.default_failures:
        return [*rows, ("By default", f"it would fail: {verification.default_failures[0]}")]
    name, closest = next(iter(ranked_checks(verification)), ("", None))
    if verification.passed and closest and 0.01 < closest.excess <= 1:
        text = f"in {name!r}, {closest.name} is {closest.value:.4g} and must be at least {closest.floor:.4g}"
        rows.append(("Closest check", text))
    return rows


def task_text(errors: OutputErrors) -> str:
    return " and ".join(errors.tasks) or "values"


def error_text(errors: OutputErrors) -> str:
    if errors.broken:
        return errors.broken
    parts = []
    if errors.kind not in ("integers", "detections") and errors.sqnr_db is not None:
        if errors.sqnr_db == EXACT_DB:
            parts.append("exact")
        else:
            parts.append(f"SQNR {errors.sqnr_db:.1f} dB")
            parts += [] if errors.cosine is None else [f"cosine {errors.cosine:.5f}"]
    if errors.kind != "values" and errors.agreement is not None:
        what = "detections matched" if errors.kind == "detections" else "answers unchanged"
        parts.append(f"{errors.agreement:.1%} of {what} (at least {errors.agreement_at_least:.1%} at 95% confidence)")
    if errors.perplexity_rise is not None:
        parts.append(f"perplexity {errors.perplexity_rise:+.2%}")
    if errors.top1:
        parts.append(f"top-1 {errors.top1[0]:.1%} -> {errors.top1[1]:.1%}")
    text = ", ".join(parts) or "empty"
    if errors.score_kept is not None:
        text += (
            f"; the logits' margins predict {errors.expected_agreement:.1%} unchanged and {errors.score_kept:.1%} of "
            "the accuracy kept"
        )
    return text


def _grouped(verification: Verification, describe: Callable[[OutputErrors], str]) -> dict[str, list[str]]:
    """The outputs' names by their description. A detector's outputs are judged together, so they share one."""
    groups: dict[str, list[str]] = {}
    for name, errors in ranked_outputs(verification):
        groups.setdefault(describe(errors), []).append(name)
    return groups
