"""Finds the inputs whose values set a shape. An engine must be told their range."""

from __future__ import annotations

from trtamp.graph.model import Model, producer

_SIZE_SLOTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "Split", "OneHot", "Squeeze", "Unsqueeze"), (1,)),
    "Slice": (1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
}


def shape_inputs(model: Model) -> set[str]:
    nodes = model.nodes()
    pending = [node.operand(slot) for node in nodes for slot in _SIZE_SLOTS.get(node.kind, ())]
    pending += [node.operand(0) for node in nodes if node.kind == "Loop" and len(node.outputs) > len(node.inputs) - 2]
    seen = set()
    for tensor in pending:
        if tensor and tensor.name not in seen:
            seen.add(tensor.name)
            maker = producer(tensor)
            pending += maker.inputs if maker and not maker.reads_only_shape else ()
    return seen.intersection(each.name for each in model.inputs)
