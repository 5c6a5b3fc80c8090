"""Works out shapes one node at a time, for given input shapes, so that a graph can be repaired along the way."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.graph.model import Model, Node, Variable
from trtamp.graph.one_node import output_shapes, output_values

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
        inputs: list[gs.Tensor] = []
        for slot, tensor in enumerate(node.inputs):
            name = f"{node.name}/input{slot}"  # a tensor that is read twice may be replaced in only one slot
            if not tensor.name:
                inputs.append(Variable(""))
            elif (known := instead.get(slot) or self.get(tensor)) is None or tensor.dtype is None:
                return
            elif known.values is None:
                inputs.append(Variable(name, tensor.dtype, known.shape))
            else:
                inputs.append(gs.Constant(name, known.values))
        try:
            shapes = output_shapes(node, inputs, self._opset)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
            return
        small = all(each is not None and math.prod(each) <= _MOST_VALUES for each in shapes)
        values = output_values(node, inputs, self._opset) if small else None
        for slot, (output, shape) in enumerate(zip(node.outputs, shapes, strict=True)):
            if shape is not None:
                self._known[output.name] = Known.of(values[slot]) if values else Known(shape)
