"""Chooses a calibration's scales, and joins calibrations made on different data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from trtamp.artifacts.calibration import Calibration, Histogram, Range
from trtamp.artifacts.shapes import merge_shapes
from trtamp.errors import InputError, require_choice
from trtamp.numerics import scale_for
from trtamp.parallel import in_parallel
from trtamp.ptq.calibrators import CALIBRATORS, DEFAULT_PERCENTILE


def check_calibrator(method: str, percentile: float | None) -> None:
    require_choice("calibrator", method, CALIBRATORS)
    if percentile is not None and method != "percentile":
        raise InputError(f"--percentile applies only to --calibrator percentile, not {method}.")
    if percentile is not None and not 50 <= percentile <= 100:
        raise InputError(f"--percentile is {percentile}. Give a number from 50 to 100, such as 99.99.")


def with_scales(calibration: Calibration, method: str, percentile: float | None = None) -> Calibration:
    """The same statistics, with the scales that `method` chooses from them."""
    if calibration.scales and not calibration.histograms:
        raise InputError(
            f"The calibration holds scales and no statistics, so --calibrator {method} has nothing to choose from. "
            "Drop that option, or calibrate on data."
        )
    percentile = percentile or DEFAULT_PERCENTILE

    def scale(name: str) -> float:
        peak = calibration.ranges[name].peak if name in calibration.ranges else 0
        return scale_for(CALIBRATORS[method](calibration.histograms[name], peak, percentile) if peak else 0)

    scales = dict(zip(calibration.histograms, in_parallel(scale, calibration.histograms), strict=True))
    return calibration.replace(method=method, percentile=percentile if method == "percentile" else None, scales=scales)


def scales_from_ranges(table: Mapping[str, Sequence[float]], origin: str) -> dict[str, float]:
    scales = {}
    for name, span in table.items():
        try:
            low, high = map(float, span)
        except (TypeError, ValueError):
            low = high = math.nan
        if not -math.inf < low <= high < math.inf:
            raise InputError(f"{origin} gives {name!r} the range {span!r}. Give finite (low, high) with low <= high.")
        scales[name] = scale_for(Range(low, high).peak)
    return scales


def merge_statistics(shards: Sequence[Calibration]) -> Calibration:
    """Exactly the statistics that one run over all the shards' data would give. It has no scales yet."""
    if any(shard.model is None for shard in shards):
        raise InputError("A TensorRT cache holds no statistics, so it cannot be merged. Write the shards as JSON.")
    if len({shard.model for shard in shards}) > 1:
        raise InputError("The shards were made from different models. Calibrate each on the same ONNX file.")
    data = sorted(digest for shard in shards for digest in shard.data)
    if len(set(data)) < len(data):
        raise InputError("Two shards were made from the same data, which would count twice. Give each shard once.")
    first = shards[0]
    # What only some shards measured says nothing about the others' data.
    shared = [name for name in first.ranges if all(name in shard.ranges for shard in shards)]
    counted = [name for name in first.histograms if all(name in shard.histograms for shard in shards)]
    return first.replace(
        data=tuple(data),
        samples=sum(shard.samples for shard in shards),
        shapes=merge_shapes([shard.shapes for shard in shards]),
        scales={},
        ranges={name: reduce(Range.union, (shard.ranges[name] for shard in shards)) for name in shared},
        histograms={name: reduce(Histogram.merged, (shard.histograms[name] for shard in shards)) for name in counted},
    )
