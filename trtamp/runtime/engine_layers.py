"""Reads the builder's description of an engine's layers. It shows types and fusion, not speed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from trtamp.artifacts.manifest import EngineInfo, EngineLayer
from trtamp.artifacts.plan import Plan
from trtamp.numerics import CALIBRATED

_ROW = re.compile(
    r"Name: (?>(?P<name>.*?), LayerType: )(?P<kind>[^,]*),(?P<operands>.*?)Outputs:(?P<rest>.*)", re.DOTALL
)
_ROW_START = re.compile(r"\n(?=Name: )")  # a node's name may hold a line break
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |$)", re.DOTALL)
_PROFILE = re.compile(r" \[profile (\d+)\]")
_MULTIPLYING = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MULTIPLYING_LAYER = re.compile("^correlation$|gemm|convolution|matrixmultiply", re.IGNORECASE)
_EIGHT_BIT_TYPE = re.compile(r"\b(Int8|FP8)\b")
_EIGHT_BIT_TACTIC = re.compile("i8i8|e4m3|int8|imma|i8816|i16832", re.IGNORECASE)
_FP4_TYPE = re.compile(r"\bFP4")
_FP4_TACTIC = re.compile("e2m1|fp4", re.IGNORECASE)
_FLOATS = {"Float": "fp32", "FP32": "fp32", "Half": "fp16", "FP16": "fp16", "BFloat16": "bf16", "BF16": "bf16"}


class Listing(NamedTuple):
    layers: tuple[EngineLayer, ...] = ()
    in_float_elsewhere: tuple[str, ...] = ()


def from_log(log: str) -> Listing:
    """TensorRT-RTX's."""
    rows = []
    for row in filter(None, map(_ROW.match, _ROW_START.split(log.partition("\n\nI/O Tensors:")[0]))):
        types = re.findall(r"Datatype: (\w+)", row["operands"])
        bits = 4 if _count(_FP4_TYPE, types) >= 2 else 8 if _count(_EIGHT_BIT_TYPE, types) >= 2 else None
        rows.append(
            (_layer(row["name"], row["kind"], types, bits, row["rest"].partition("Metadata:")[2].strip()), row[0])
        )
    return _by_profile(rows)


def from_inspector(text: str) -> Listing:
    """TensorRT 10's and 11's, as JSON. Empty if it is in a form that is not known."""
    try:
        return _by_profile([(_inspected(each), json.dumps(each)) for each in json.loads(text)["Layers"]])
    except (ValueError, LookupError, TypeError, AttributeError):
        return Listing()


def _inspected(row: dict[str, Any]) -> EngineLayer:
    operands = (*row.get("Inputs", ()), *row.get("Constants", ()))
    types = [each.get("Format/Datatype") or each.get("Datatype", "") for each in operands]
    types += [row["Weights"].get("Type", "")] if row.get("Weights") else []

    def has_two(kind: re.Pattern[str], tactic: re.Pattern[str]) -> bool:
        """A gemm's constant weight may show only in the name of its kernel."""
        count = _count(kind, types)
        return count >= 2 or (count == 1 and (len(types) == 1 or bool(tactic.search(row.get("TacticName", "")))))

    bits = 4 if has_two(_FP4_TYPE, _FP4_TACTIC) else 8 if has_two(_EIGHT_BIT_TYPE, _EIGHT_BIT_TACTIC) else None
    return _layer(row["Name"], row["LayerType"], types, bits, row.get("Metadata", ""))


def _count(kind: re.Pattern[str], types: Iterable[str]) -> int:
    return sum(bool(kind.search(each)) for each in types)


def _layer(name: str, kind: str, types: Iterable[str], bits: int | None, metadata: str) -> EngineLayer:
    floats = (_FLOATS[word] for each in types for word in each.split() if word in _FLOATS)
    nodes, bits = tuple(_NODE.findall(metadata)), bits if _multiplies(name, kind) else None
    return EngineLayer(
        name=name, kind=kind, eight_bit=bits == 8, four_bit=bits == 4, nodes=nodes, type=next(floats, None)
    )


def _multiplies(name: str, kind: str) -> bool:
    return bool(_MULTIPLYING_LAYER.search(kind)) or "_gemm_mha" in name


def _by_profile(rows: Sequence[tuple[EngineLayer, str]]) -> Listing:
    """Each profile has layers of its own. They come in order, and all but the first mark their tensors' names."""
    profiles: list[list[EngineLayer]] = [[]]
    for layer, text in rows:
        if max(map(int, _PROFILE.findall(text)), default=0) >= len(profiles):
            done, opening = profiles[-1], []
            while done and done[-1].kind == "shape_call":  # it has no tensors to be marked by
                opening.append(done.pop())
            profiles.append(opening)
        profiles[-1].append(layer)
    first, *others = map(quantized_nodes, profiles)
    return Listing(
        tuple(profiles[0]), tuple(sorted(name for name in first if any(name not in each for each in others)))
    )


def quantized_nodes(layers: Iterable[EngineLayer]) -> set[str]:
    return {name for layer in layers if layer.narrow_bits for name in layer.nodes}


def run_in_float(plan: Plan, engine: EngineInfo | None) -> list[str]:
    """Layers that the plan has in 8 or 4 bits and the engine does not, in some profile."""
    if engine is None or not engine.layers:
        return []
    quantized = quantized_nodes(engine.layers).difference(engine.in_float_elsewhere)
    # TensorRT-RTX lists every node. TensorRT has kernels that list none, so there it takes one that shows a float.
    shown = {name for each in engine.layers if _multiplies(each.name, each.kind) for name in each.nodes}
    planned = [name for name, each in plan.nodes.items() if each.type in CALIBRATED and each.op in _MULTIPLYING]
    return [name for name in planned if name not in quantized and (engine.backend == "rtx" or name in shown)]


def outside_fused_attention(engine: EngineInfo | None) -> set[str]:
    """The nodes that plain gemms do."""
    layers = engine.layers if engine else ()
    return {
        name for each in layers if _multiplies(each.name, each.kind) and "_mha" not in each.name for name in each.nodes
    }
