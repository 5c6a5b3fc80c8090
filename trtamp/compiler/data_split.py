"""Divides a compile's data into a calibration set and a validation set."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.shapes import Profile, SeenShapes, merge_shapes
from trtamp.artifacts.verification import Origin
from trtamp.data.samples import Samples
from trtamp.options import CompileOptions
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.tolerance import Tolerance


@dataclass(frozen=True)
class DataSplit:
    real: tuple[Samples, ...]
    """Each set of the user's, whole."""
    calibration: Samples | None
    validation: Samples | None
    origin: Origin
    labels: np.ndarray | None = None

    def shapes(self, stored: Calibration | None) -> SeenShapes:
        return merge_shapes([*(each.shapes for each in self.real), stored.shapes if stored else {}])


def read_sets(options: CompileOptions, inputs: InputProbe) -> tuple[Samples | None, Samples | None]:
    """`--data` and `--eval-data`. `--preprocess` or `--tokenizer` must apply to one, and the other may be arrays."""
    data = held = None
    if options.data is not None:
        data = inputs.read(options.data, options.samples, options.eval_data is None)
    if options.eval_data is not None:
        limit, decoded = (None, data.catalog.decoded) if data else (options.samples, False)
        held = inputs.read(options.eval_data, limit, not decoded)
    return data, held


def split_data(
    options: CompileOptions,
    inputs: InputProbe,
    stored: Calibration | None,
    tolerance: Tolerance,
    profiles: list[Profile],
    quantized: bool,
) -> DataSplit:
    data, held = read_sets(options, inputs)
    dynamic = options.calibrator == "dynamic"
    real = tuple(filter(None, (data, held)))
    if not real:
        # Made-up inputs lie outside the calibrated ranges, so they say nothing about quantizers or about a given plan.
        made_up = None if (quantized and not dynamic) or options.plan is not None else inputs.generate(profiles)
        return DataSplit((), None if stored and stored.ranges else made_up, None if quantized else made_up, "generated")
    labels = inputs.labels(options.labels, real[-1], options.samples is not None, tolerance)
    # A calibration that an earlier compile made of this data has seen all but the same quarter.
    resumed = bool(stored and data and {(data if held else data.split()[0]).digest} == set(stored.data))
    if (
        options.plan is not None
        or (stored and stored.ranges and not resumed)
        or (options.precision == "fp32" and not quantized)
    ):
        seen = stored is not None and real[-1].digest in stored.data
        return DataSplit(real, None, real[-1], "calibration" if seen else "given", labels)
    if data is None:
        return DataSplit(real, None if quantized and not dynamic else inputs.generate(profiles), held, "given", labels)
    calibration, validation = (data, held) if held else data.split()
    return DataSplit(
        real, calibration, validation, "calibration" if validation.overlaps(calibration) else "held-out", labels
    )
