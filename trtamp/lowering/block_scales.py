"""Gives a source's weights in blocks the scales of the type that reads them."""

from __future__ import annotations

from trtamp.graph.edit import drop_detached, hand_result_to_producer, set_constant
from trtamp.graph.model import Builder, Model
from trtamp.numerics import NARROW, amp_cast


def narrow_block_scales(model: Model, builder: Builder) -> None:
    """Behind a Cast, TensorRT would expand the whole weight in a kernel of its own, on every call."""
    exported = model.exported()
    for node in [each for each in model.nodes() if each.kind == "DequantizeLinear" and each.attrs.get("block_size")]:
        weight, scales = node.outputs[0], node.constant(1)
        if scales is None or node.constant(0) is None or len(weight.outputs) != 1 or weight.name in exported:
            continue
        if (cast := weight.outputs[0]).kind == "Cast" and cast.outputs[0].dtype in NARROW:
            set_constant(node, 1, amp_cast(scales, cast.outputs[0].dtype), builder, "scale")
            node.attrs.pop("output_dtype", None)
            hand_result_to_producer(cast)
    drop_detached(model)
