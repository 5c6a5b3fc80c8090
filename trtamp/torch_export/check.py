"""Checks an export against its module. Every later check takes the export for the truth."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from trtamp.artifacts.verification import EXACT_DB, decibels
from trtamp.data.batch_layout import Feed
from trtamp.errors import InputError
from trtamp.graph.model import Model
from trtamp.graph.ort_session import RunError, Session
from trtamp.torch_export.calls import Flat, ModuleFails, shapes_text

LEAST_DB = 60
_MASKED = 1e8  # a value past this stands for infinity, and would hide any error beside it
_ADVICE = (
    "An export follows one path through Python code, so look for a branch on a size, for randomness, and for state "
    "that is kept between calls."
)


class Call(NamedTuple):
    sqnr_db: float
    """Of the worst output."""
    shapes: list[tuple[int, ...]]


def check_export(flat: Flat, exported: Model, real: Iterable[Feed], resized: Iterable[Feed]) -> list[Call]:
    session = Session(exported, optimize=False)

    def compared(feed: Feed) -> Call:
        expected, actual = flat.run(feed), session.run(feed)
        level = min(map(sqnr, expected.values(), actual)) if len(expected) == len(actual) else -EXACT_DB
        if level < LEAST_DB:
            how = "other outputs" if level == -EXACT_DB else f"an SQNR of {level:.0f} dB, where {LEAST_DB} are needed"
            raise InputError(f"The export differs from the module: on {shapes_text(feed)} it has {how}. {_ADVICE}")
        return Call(level, [each.shape for each in actual])

    try:
        calls = list(map(compared, real))
    except RunError as error:
        raise InputError(f"The export fails where the module does not. {error} {_ADVICE}") from error
    for feed in resized:
        with suppress(ModuleFails, RunError):  # then nobody gets a wrong answer at that size
            calls.append(compared(feed))
    return calls


def sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.squeeze().shape != actual.squeeze().shape:
        return -EXACT_DB
    expected, actual = (
        np.nan_to_num(each.astype(np.float64).ravel(), nan=_MASKED).clip(-_MASKED, _MASKED)
        for each in (expected, actual)
    )
    return decibels(np.sum(expected[np.abs(expected) < _MASKED] ** 2), np.sum((expected - actual) ** 2))
