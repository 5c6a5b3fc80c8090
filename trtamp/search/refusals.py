"""What to widen when TensorRT refuses a node in a narrow type."""

from __future__ import annotations

from trtamp.errors import BuildError
from trtamp.graph.model import Model
from trtamp.plan import Decision, Plan
from trtamp.planning.planner import Planner, Widened

_MOST_REFUSALS = 8


def widen_refused(
    error: BuildError, typed: Model, plan: Plan, planner: Planner, earlier: Widened
) -> dict[str, Decision]:
    """Empty if widening cannot help. An operator that is refused a second time is widened everywhere."""
    node = next((each for each in typed.nodes() if each.name == error.node), None)
    while node is not None and node.name not in plan.nodes:  # a Cast or quantizer stands for its reader
        node = next((reader for each in node.outputs for reader in each.outputs), None)
    if (
        node is None
        or plan.nodes[node.name].type == "fp32"
        or len({each.reason for each in earlier.values()}) >= _MOST_REFUSALS
    ):
        return {}
    refused = plan.nodes[node.name]
    again = any(plan.nodes[name].op == refused.op and name != node.name for name in earlier)
    alike = [name for name, each in plan.nodes.items() if (each.op, each.type) == (refused.op, refused.type)]
    pinned = {each.name for each in planner.pinned}
    wider = Decision(
        type="fp16" if refused.type == "int8" else "fp32",
        reason=f"TensorRT refuses {node.name!r} ({refused.op}) in {refused.type}",
    )
    names = [name for name in (alike if again else [node.name]) if name not in pinned]
    return {
        name: wider
        for name in names
        if node.name not in pinned and getattr(earlier.get(name), "type", None) != wider.type
    }
