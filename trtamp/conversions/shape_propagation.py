"""Works out shapes one node at a time, for given input shapes, so that a graph can be repaired along the way."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from trtamp.graph.model import Model, Node

_MOST_VALUES = 64  # a tensor that sets a shape has no more


class Known(NamedTuple):
    shape: tuple[int, ...]
    values: np.ndarray | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> Known:
        return cls(values.shape, values if values.size <= _MOST_VALUES else None)


class Trace:
    """Knows the shapes that can be known, and the values of tensors small enough to be shapes."""

    def __init__(self, model: Model, inputs: Mapping[str, Sequence[int]]) -> None:
        self._opset = model.opset
        self._known = {name: Known(tuple(shape)) for name, shape in inputs.items()}

    def get(self, tensor: gs.Tensor) -> Known | None:
        return Known.of(tensor.values) if isinstance(tensor, gs.Constant) else self._known.get(tensor.name)

    def visit(self, node: Node, instead: Mapping[int, Known]) -> None:
        """`instead` stands in for some inputs. Outputs that cannot be worked out stay unknown."""
        if node.is_custom or node.bodies:
            return
        names = [each.name and f"input{slot}" for slot, each in enumerate(node.inputs)]
        inputs, types = {}, {}
        for slot, tensor in ((slot, each) for slot, each in enumerate(node.inputs) if each.name):
            if (known := instead.get(slot) or self.get(tensor)) is None or tensor.dtype is None:
                return
            inputs[names[slot]] = known
            types[names[slot]] = helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(tensor.dtype), known.shape
            )
        results = {f"output{slot}": each.name for slot, each in enumerate(node.outputs)}
        proto = helper.make_node(node.op, names, list(results))
        for key, value in node.attrs.items():
            proto.attribute.append(
                value if isinstance(value, onnx.AttributeProto) else helper.make_attribute(key, value)
            )
        values = {name: each.values for name, each in inputs.items() if each.values is not None}
        found = self._shapes(proto, types, values)
        if node.op == "Shape":
            sizes = inputs[names[0]].shape[node.attrs.get("start") : node.attrs.get("end")]
            found = {proto.output[0]: Known.of(np.array(sizes, np.int64))}
        elif (
            len(values) == len(inputs)
            and found
            and all(math.prod(each.shape) <= _MOST_VALUES for each in found.values())
        ):
            found |= self._values(proto, values)
        self._known |= {results[name]: each for name, each in found.items()}

    def _shapes(
        self, proto: onnx.NodeProto, types: dict[str, onnx.TypeProto], values: Mapping[str, np.ndarray]
    ) -> dict[str, Known]:
        data = {name: numpy_helper.from_array(each) for name, each in values.items()}
        try:
            schema = onnx.defs.get_schema(proto.op_type, self._opset)
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
            return {}
        shapes = {name: each.tensor_type.shape for name, each in inferred.items() if each.tensor_type.HasField("shape")}
        return {
            name: Known(tuple(dim.dim_value for dim in shape.dim))
            for name, shape in shapes.items()
            if all(dim.HasField("dim_value") for dim in shape.dim)
        }

    def _values(self, proto: onnx.NodeProto, values: dict[str, np.ndarray]) -> dict[str, Known]:
        from onnx.reference import ReferenceEvaluator  # slow to load, and a static export never needs it

        graph = helper.make_graph([proto], "node", [], [onnx.ValueInfoProto(name=name) for name in proto.output])
        try:
            results = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, values)
        except (RuntimeError, TypeError, ValueError, LookupError, AssertionError):
            return {}
        return {name: Known.of(np.asarray(each)) for name, each in zip(proto.output, results, strict=True)}
