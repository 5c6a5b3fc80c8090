"""What `compare` and `debug` share: their options, and verdicts as text."""

from __future__ import annotations

from argparse import ArgumentParser
from typing import TYPE_CHECKING

from trtamp.cli.arguments import MODEL, add_flags
from trtamp.options import CompareOptions

if TYPE_CHECKING:
    from trtamp.artifacts.verification import Verification

TITLES = {"simulated": "Simulated", "engine": "Engine", "saved": "Saved outputs"}


def pair_options(parser: ArgumentParser, candidate: str) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=f"the FP32 model: {MODEL}")
    add("candidate", metavar="CANDIDATE", help=candidate)
    add_flags(parser, CompareOptions, required="data")


def verdict_rows(verdict: Verification) -> list[tuple[str, str]]:
    from trtamp.reporting.accuracy import output_rows
    from trtamp.reporting.text import counted

    outcome = "OUT OF TOLERANCE" if verdict.failures else "within tolerance"
    tolerance = "default; not enforced" if verdict.passed is None else verdict.tolerance
    outcome += " but not the default one" * bool(verdict.default_failures and not verdict.failures)
    lines = [f"{outcome} ({tolerance}) on {counted(verdict.samples, 'sample')}", *output_rows(verdict)]
    return [(TITLES[verdict.method], line) for line in (*lines, *(f"Fails: {each}" for each in verdict.failures[:4]))]


def decibel_text(level: float | None) -> str:
    from trtamp.artifacts.verification import EXACT_DB

    words = {EXACT_DB: "exact", -EXACT_DB: "broken"}
    return "" if level is None else words.get(level, f"{level:.1f} dB")
