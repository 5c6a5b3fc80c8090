"""Estimates how much harm INT8 does at each layer, without running the model."""

from __future__ import annotations

import numpy as np

from trtamp.calibration.thresholds import squared_errors
from trtamp.graph.model import Model
from trtamp.numerics import INT8_MAX
from trtamp.planning.placement import weighted_layers
from trtamp.ranges import Calibration


def local_harm(model: Model, calibration: Calibration) -> dict[str, float]:
    """The squared error of quantizing each layer's input, as a share of that input's energy."""
    harm = {}
    for node, weight in weighted_layers(model).items():
        name = node.inputs[1 - weight].name
        harm[node.name] = 0.0
        if name in calibration.histograms and name in calibration.scales:
            thresholds = np.array([calibration.scales[name] * INT8_MAX, 0.0])
            error, energy = squared_errors(calibration.histograms[name], thresholds)
            harm[node.name] = error / energy if energy else 0.0
    return harm
