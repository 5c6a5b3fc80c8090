"""Opens a calibration that the user gives, and checks that it is for the model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from trtamp.artifacts.calibration import Calibration
from trtamp.errors import InputError, listed
from trtamp.files import PathLike
from trtamp.graph.model import Model
from trtamp.ptq.scales import scales_from_ranges

CalibrationSource = PathLike | Calibration | Mapping[str, Sequence[float]]


def stored_calibration(stored: CalibrationSource, source: Model | None) -> Calibration:
    """Read a calibration, a TensorRT cache or a {tensor: (low, high)} table, and refuse it if it is stale."""
    if isinstance(stored, Mapping):
        calibration = Calibration(method="table", scales=scales_from_ranges(stored, "The range table"))
    else:
        calibration = stored if isinstance(stored, Calibration) else Calibration.load(stored)
    what = f"The calibration '{stored}'" if isinstance(stored, str | os.PathLike) else "The calibration"
    if source is None:
        return calibration
    if calibration.model not in (None, source.digest):
        raise InputError(
            f"{what} is stale: it was made for another model, or an earlier state of this one. Calibrate again."
        )
    if calibration.model is None:
        # A cache has no hash. It also names TensorRT's own tensors, so most of its names need not be the model's.
        tensors = source.tensors()
        unknown = [name for name in calibration.scales if name not in tensors]
        known = set(calibration.scales) - set(unknown) - {each.name for each in (*source.inputs, *source.outputs)}
        if unknown and (
            calibration.method == "table" or (not known and any(not name.startswith("(") for name in unknown))
        ):
            raise InputError(f"{what} does not fit this model, which has no tensor {listed(unknown)}. Calibrate again.")
    return calibration
