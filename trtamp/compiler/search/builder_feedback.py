"""What to widen when TensorRT refuses a node in a narrow type, or runs it in a wider one."""

from __future__ import annotations

from trtamp.artifacts.manifest import EngineInfo
from trtamp.artifacts.plan import Decision, Plan
from trtamp.errors import BuildError
from trtamp.graph.model import Model
from trtamp.planning.planner import Planner, Widened
from trtamp.runtime.engine_layers import run_in_float

_MOST_REFUSALS = 8
_IN_FLOAT = "TensorRT ran a layer with these quantizers in float"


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
        type="fp16" if refused.is_quantized else "fp32",
        reason=f"TensorRT refuses {node.name!r} ({refused.op}) in {refused.type}",
    )
    names = [name for name in (alike if again else [node.name]) if name not in pinned]
    return {
        name: wider
        for name in names
        if node.name not in pinned and getattr(earlier.get(name), "type", None) != wider.type
    }


def widen_unconfirmed(plan: Plan, engine: EngineInfo, planner: Planner, earlier: Widened) -> dict[str, Decision]:
    """Quantizers that TensorRT does not use cost accuracy and time, and gain nothing."""
    if any(each.reason == _IN_FLOAT for each in earlier.values()):  # one more build is enough; the rest is reported
        return {}
    pinned = {each.name for each in planner.pinned}
    names = (name for name in run_in_float(plan, engine) if plan.nodes[name].quantizers and name not in pinned)
    return dict.fromkeys(names, Decision(type="fp16", reason=_IN_FLOAT))
