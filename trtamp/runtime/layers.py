"""Reads the builder's description of an engine's layers. It shows types and fusion, not speed."""

from __future__ import annotations

import re

from trtamp.documents import Record

_ROW = re.compile(r"Name: (?>(?P<name>.*?), LayerType: )(?P<kind>[^,]*),(?P<operands>.*?)Outputs:(?P<rest>.*)")
_FLOATS = {"Float": "fp32", "Half": "fp16", "BFloat16": "bf16"}


class Layer(Record):
    name: str
    kind: str
    eight_bit: bool
    """It multiplies two 8-bit operands."""
    nodes: tuple[str, ...]
    """The ONNX nodes that it does, or does a part of."""
    type: str | None = None
    """That of its first float operand."""


def parse_layers(log: str) -> tuple[Layer, ...]:
    layers = []
    for row in filter(None, map(_ROW.match, log.split("\n"))):
        multiplies = row["kind"] in ("correlation", "gemm") or "_gemm_mha" in row["name"]
        narrow = len(re.findall(r"Datatype: (?:Int8|FP8)", row["operands"])) >= 2
        entries = re.split("[\x1e\x1f]", row["rest"].partition("Metadata:")[2].strip())
        nodes = tuple(each.removeprefix("[ONNX Layer: ")[:-1] for each in entries if each.startswith("[ONNX Layer: "))
        floats = (_FLOATS[each] for each in re.findall(r"Datatype: (\w+)", row["operands"]) if each in _FLOATS)
        layers.append(
            Layer(
                name=row["name"],
                kind=row["kind"],
                eight_bit=multiplies and narrow,
                nodes=nodes,
                type=next(floats, None),
            )
        )
    return tuple(layers)
