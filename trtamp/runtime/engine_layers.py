"""Reads the builder's description of an engine's layers. It shows types and fusion, not speed."""

from __future__ import annotations

import re

from trtamp.artifacts.manifest import EngineInfo, EngineLayer
from trtamp.artifacts.plan import Plan
from trtamp.numerics import EIGHT_BIT

_ROW = re.compile(
    r"Name: (?>(?P<name>.*?), LayerType: )(?P<kind>[^,]*),(?P<operands>.*?)Outputs:(?P<rest>.*)", re.DOTALL
)
_ROW_START = re.compile(r"\n(?=Name: )")  # a node's name may hold a line break
_MULTIPLYING = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FLOATS = {"Float": "fp32", "Half": "fp16", "BFloat16": "bf16"}


def parse_layers(log: str) -> tuple[EngineLayer, ...]:
    layers = []
    for row in filter(None, map(_ROW.match, _ROW_START.split(log.partition("\n\nBindings:")[0]))):
        multiplies = row["kind"] in ("correlation", "gemm") or "_gemm_mha" in row["name"]
        narrow = len(re.findall(r"Datatype: (?:Int8|FP8)", row["operands"])) >= 2
        entries = re.split("[\x1e\x1f]", row["rest"].partition("Metadata:")[2].strip())
        nodes = tuple(each.removeprefix("[ONNX Layer: ")[:-1] for each in entries if each.startswith("[ONNX Layer: "))
        floats = (_FLOATS[each] for each in re.findall(r"Datatype: (\w+)", row["operands"]) if each in _FLOATS)
        layers.append(
            EngineLayer(
                name=row["name"],
                kind=row["kind"],
                eight_bit=multiplies and narrow,
                nodes=nodes,
                type=next(floats, None),
            )
        )
    return tuple(layers)


def run_in_float(plan: Plan, engine: EngineInfo | None) -> list[str]:
    """Layers that the plan has in 8 bits and the engine does not."""
    if engine is None or not engine.layers:
        return []
    eight_bit = {name for layer in engine.layers if layer.eight_bit for name in layer.nodes}
    planned = [name for name, each in plan.nodes.items() if each.type in EIGHT_BIT and each.op in _MULTIPLYING]
    return [name for name in planned if name not in eight_bit]
