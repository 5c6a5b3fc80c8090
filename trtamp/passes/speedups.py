"""The exact rewrites that may save work. A compile keeps one only where the estimate falls, and its plan names it."""

from __future__ import annotations

from typing import NamedTuple

from trtamp.errors import require_choice
from trtamp.graph.model import Model
from trtamp.passes.context import Context, Rewrite
from trtamp.passes.conv_transpose import conv_transposes_to_convs
from trtamp.passes.fold_scales import fold_scales
from trtamp.passes.hoist_slices import hoist_slices
from trtamp.passes.merge_branches import merge_summed_convs, pack_projections


class Speedup(NamedTuple):
    rewrite: Rewrite
    only_in_eight_bits: bool = False


SPEEDUPS = {
    "hoist-slices": Speedup(hoist_slices),
    "fold-scales": Speedup(fold_scales),
    "merge-summed-convs": Speedup(merge_summed_convs),
    "pack-projections": Speedup(pack_projections, only_in_eight_bits=True),
    "conv-transposes-to-convs": Speedup(conv_transposes_to_convs, only_in_eight_bits=True),
}
"""A stored plan replays them by name, so what a name does must never change."""
SPEEDUPS_STAMP = "trtamp.speedups"
"""The key in a typed model's metadata that lists them."""


def replay_speedups(model: Model, context: Context) -> int:
    for name in context.speedups:
        require_choice("speedup in the plan:", name, SPEEDUPS)
    return sum(SPEEDUPS[name].rewrite(model, context) for name in context.speedups)


def speedups_of(typed: Model) -> list[str]:
    return [name for name in typed.metadata.get(SPEEDUPS_STAMP, "").split() if name in SPEEDUPS]
