"""Joins the Casts that one node alone needs into a Multicast, which does them in one launch."""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Builder, Model, Node, producer
from trtamp.graph.plugin_ops import DOMAIN
from trtamp.numerics import FP32, multicast_type


def join_casts(model: Model, own: Container[str], builder: Builder) -> None:
    """Nodes named in `own` are the source's, and stay. So does a Cast that is shared, or that TensorRT can fold."""
    exported = model.exported()
    for graph in model.graphs():
        members, nodes, joined = set(graph.nodes), [], set()
        for node in graph.nodes:
            makers = dict.fromkeys(
                producer(each) for each in node.inputs if each.name not in exported and set(each.outputs) == {node}
            )
            casts = [
                each for each in makers if each in members and each and each.kind == "Cast" and each.name not in own
            ]
            casts = [
                each
                for each in casts
                if isinstance(each.inputs[0], gs.Variable) and each.outputs[0].dtype == casts[0].outputs[0].dtype
            ]
            inputs, outputs = [each.inputs[0] for each in casts], [each.outputs[0] for each in casts]
            wanted = outputs[0].dtype if casts else FP32
            if len(casts) > 1 and multicast_type([wanted, *(each.dtype for each in inputs)], wanted != FP32) == wanted:
                for cast in casts:
                    cast.inputs, cast.outputs = [], []
                # Multicast takes its type from its inputs. One scalar says which, without copying a whole tensor.
                inputs.append(builder.constant(f"{node.name}/type", np.zeros(1, wanted)))
                outputs.append(builder.variable(f"{node.name}/unused", wanted, [1]))
                name = builder.node_names.fresh(f"{node.name}/Multicast")
                nodes.append(Node("Multicast", name, {"cast_narrow": int(wanted != FP32)}, inputs, outputs, DOMAIN))
                joined.update(casts)
            nodes.append(node)
        graph.nodes = [node for node in nodes if node not in joined]
