"""Spells out the SAME padding of dilated layers, which ONNX Runtime refuses in a Conv and gets wrong in a pool."""

from __future__ import annotations

from trtamp.errors import InputError
from trtamp.graph.model import Model, Node


def with_explicit_padding(source: Model) -> Model:
    if not any(map(_is_dilated_and_same, source.nodes())):
        return source
    model = source.copy()
    for node in filter(_is_dilated_and_same, model.nodes()):
        totals, mode = _padding_by_axis(node), node.attrs["auto_pad"]
        before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        after = [total - each for total, each in zip(totals, before, strict=True)]
        node.attrs = {key: value for key, value in node.attrs.items() if key not in ("auto_pad", "ceil_mode")}
        node.attrs["pads"] = before + after
    return model


def _is_dilated_and_same(node: Node) -> bool:
    return (
        node.kind in ("Conv", "AveragePool", "MaxPool", "LpPool")
        and node.attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")
        and max(node.attrs.get("dilations", [1])) > 1
    )


def _padding_by_axis(node: Node) -> list[int]:
    dilations, weight = node.attrs["dilations"], node.operand(1)
    unknown = [None] * (2 + len(dilations))
    kernel = node.attrs.get("kernel_shape") or ((weight and weight.shape) or unknown)[2:]
    sizes, strides = (node.inputs[0].shape or unknown)[2:], node.attrs.get("strides", [1] * len(dilations))
    totals = []
    for size, width, stride, dilation in zip(sizes, kernel, strides, dilations, strict=False):
        size = 1 if stride == 1 else size  # every size then needs the same padding
        if not (isinstance(size, int) and isinstance(width, int) and stride > 0):
            raise InputError(
                f"ONNX Runtime cannot run node {node.name!r} ({node.kind}): it has both dilations and "
                f"auto_pad={node.attrs['auto_pad']}, and its padding depends on sizes that are not fixed. Export the "
                "model with explicit pads, or with a fixed height and width."
            )
        totals.append(max((width - 1) * dilation - (size - 1) % stride, 0))
    return totals
