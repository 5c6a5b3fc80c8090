"""Finds where an engine parts from the simulator, by building ever shorter prefixes of the graph.

Marking every tensor as an output would undo the fusions that are usually at fault.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from trtamp.artifacts.verification import Verification
from trtamp.debugging.diagnosis import EngineFault
from trtamp.graph.model import Model
from trtamp.graph.subgraph import prefix, prefix_ends

Departure = Callable[[Model], Verification | None]
"""Builds and runs a graph. Gives the engine's verdict if its types do not explain its error, and else None."""


def first_departure(typed: Model, departure: Departure) -> EngineFault | None:
    ends = prefix_ends(typed)

    @cache
    def verdict(end: int) -> Verification | None:
        part = prefix(typed, end)
        return departure(part) if part.outputs else None

    first = bisect_left(ends, True, key=lambda end: verdict(end) is not None)
    found = verdict(ends[first]) if first < len(ends) else None
    if found is None:
        return None
    node = typed.graph.nodes[ends[first]]
    return EngineFault(node=node.name, op=node.kind, sqnr_db=found.db)
