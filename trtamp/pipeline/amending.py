"""Adds what only training knows to the result of replaying its plan."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from trtamp.errors import TrtampError
from trtamp.ranges import Calibration
from trtamp.reporting.folder import MANIFEST, REPORT, Result, seal
from trtamp.reporting.manifest import Manifest


def amended(
    replay: Callable[[], Result],
    amend: Callable[[Manifest], Manifest],
    calibration: Calibration | None,
    inputs: tuple[Path, ...],
) -> Result:
    """A result that an error carries is amended too."""

    def resealed(result: Result) -> Result:
        for name in (MANIFEST, REPORT):
            (result.folder / name).unlink()
        return seal(result._scratch, amend(result.manifest), result.plan, calibration, inputs, result._figures)

    try:
        return resealed(replay())
    except TrtampError as error:
        if error.result is not None:
            error.result = resealed(error.result)
        raise
