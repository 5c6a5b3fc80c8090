"""Finds the layers after which the error is suddenly larger.

Such a layer may add no error of its own and only magnify its input's, as a Softmax does that of large scores.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from trtamp.artifacts.plan import Plan
from trtamp.data.batch_layout import Feed
from trtamp.graph.model import Model
from trtamp.lowering.lower import lower_untyped
from trtamp.verification.layerwise.match_tensors import Pairing, pair_tensors
from trtamp.verification.layerwise.trace import Tracer


def tracer_for(model: Model, plan: Plan, typed: Model, feeds: Sequence[Feed]) -> Tracer:
    """For a plan's own result."""
    return Tracer(pair_tensors(lower_untyped(model, plan), typed), feeds)


def jumps(pairing: Pairing, noise: Mapping[str, float]) -> list[str]:
    """By how much more error each has than the worst tensor that it reads, largest first."""
    rises = {}
    for name, own in noise.items():
        before = max((noise[each] for each in pairing.before(name)), default=0.0)
        if before < math.inf and own > 2 * before:
            rises[name] = own - before
    return sorted(rises, key=lambda name: -rises[name])
