"""Adds what only training knows to the result of replaying its plan."""

from __future__ import annotations

from collections.abc import Callable

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import Manifest
from trtamp.errors import TrtampError
from trtamp.reporting.result import Result


def amended(
    replay: Callable[[], Result], amend: Callable[[Manifest], Manifest], calibration: Calibration | None
) -> Result:
    """A result that an error carries is amended too."""
    try:
        result = replay()
    except TrtampError as error:
        if error.result is not None:
            error.result = error.result.amended(amend(error.result.manifest), calibration)
        raise
    return result.amended(amend(result.manifest), calibration)
