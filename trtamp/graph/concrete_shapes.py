"""The shape of every tensor for given input shapes, found without running the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.graph.fp4_ops import FP4_QUANTIZE, scales_shape
from trtamp.graph.model import Model, Node, Variable
from trtamp.graph.one_node import output_shapes, output_values
from trtamp.graph.op_table import Trait, has

_LONGEST_VALUE = 256
_NEVER_EVALUATED = ("QuantizeLinear", "DequantizeLinear")


@dataclass
class ConcreteShapes:
    of: dict[str, tuple[int, ...]] = field(default_factory=dict)
    fixed: set[str] = field(default_factory=set)
    """Tensors that follow from constants and shapes alone."""
    guessed: list[str] = field(default_factory=list)
    """Nodes whose sizes depend on the data, or that hold a loop."""
    misfit: str | None = None
    """The first node of the main graph that does not take its inputs' shapes, where those are certain."""

    def size(self, tensor: gs.Tensor) -> int:
        return math.prod(self.of[tensor.name])


def concrete_shapes(
    model: Model, inputs: Mapping[str, Sequence[int]], values: Mapping[str, Sequence[int]] | None = None
) -> ConcreteShapes:
    """`values` are for inputs that set a shape. An axis that nothing gives a size has size 1."""
    walker = _Walker(model.opset)
    for each in model.inputs:
        shape = walker.found.of[each.name] = tuple(inputs.get(each.name, _declared(each)))
        if values and each.name in values and len(values[each.name]) == math.prod(shape):
            walker.values[each.name] = np.array(values[each.name], each.dtype).reshape(shape)
    walker.walk(model.graph)
    return walker.found


def _declared(tensor: gs.Tensor, like: Sequence[int] = ()) -> tuple[int, ...]:
    if tensor.shape is None:
        return tuple(like)
    sizes = like if len(like) == len(tensor.shape) else [1] * len(tensor.shape)
    return tuple(own if isinstance(own, int) else size for own, size in zip(tensor.shape, sizes, strict=True))


class _Walker:
    """ONNX's inference, one node at a time, with the values of the small tensors that shapes are made from."""

    def __init__(self, opset: int) -> None:
        self._opset, self.found, self._depth = opset, ConcreteShapes(), 0
        self.values: dict[str, np.ndarray] = {}
        self._seen: dict[Hashable, list[tuple[tuple[int, ...] | None, np.ndarray | None]]] = {}

    def walk(self, graph: gs.Graph) -> None:
        found = self.found
        for node in graph.nodes:
            operands = [each for each in node.inputs if each.name]
            for each in (each for each in operands if isinstance(each, gs.Constant)):
                found.of[each.name] = each.values.shape
                found.fixed.add(each.name)
                if each.values.size <= _LONGEST_VALUE:
                    self.values[each.name] = each.values
            results = self._of_bodies(node) if node.bodies else self._results(node)
            for output, (shape, value) in zip(node.outputs, results, strict=True):
                if shape is None and output.name:
                    found.guessed.append(node.name)
                    shape = _declared(output, found.of[operands[0].name] if operands else ())
                found.of[output.name] = shape or ()
                if value is not None:
                    self.values[output.name] = value
            reads_data = not node.reads_only_shape and any(each.name not in found.fixed for each in operands)
            if not (reads_data or node.bodies or has(node, Trait.RANDOM)):
                found.fixed.update(each.name for each in node.outputs)

    def _of_bodies(self, node: Node) -> list[tuple[tuple[int, ...] | None, np.ndarray | None]]:
        for body in node.bodies:
            for inner, outer in itertools.zip_longest(body.inputs, node.inputs[: len(body.inputs)]):
                self.found.of[inner.name] = _declared(inner, self.found.of.get(outer.name, ()) if outer else ())
            self._depth += 1
            self.walk(body)
            self._depth -= 1
        if node.kind != "If":
            return [(None, None)] * len(node.outputs)
        taken = node.attrs["then_branch" if self.values.get(node.inputs[0].name, True) else "else_branch"]
        return [(self.found.of[each.name], None) for each in taken.outputs]

    def _results(self, node: Node) -> list[tuple[tuple[int, ...] | None, np.ndarray | None]]:
        # Networks repeat their blocks, so most nodes have been seen before.
        described = (
            (
                each.dtype,
                self.found.of.get(each.name),
                self.values[each.name].tobytes() if each.name in self.values else None,
            )
            for each in node.inputs
        )
        key = (node.kind, repr(node.attrs), len(node.outputs), *described)
        if key not in self._seen:
            inputs = [
                gs.Constant(each.name, self.values[each.name])
                if each.name in self.values
                else Variable(each.name, each.dtype, self.found.of.get(each.name))
                for each in node.inputs
            ]
            shapes = self._inferred(node, inputs)
            small = all(each is not None and math.prod(each) <= _LONGEST_VALUE for each in shapes)
            values = output_values(node, inputs, self._opset) if small and node.kind not in _NEVER_EVALUATED else None
            self._seen[key] = list(itertools.zip_longest(shapes, values or ()))
        return self._seen[key]

    def _inferred(self, node: Node, inputs: list[gs.Tensor]) -> list[tuple[int, ...] | None]:
        if node.kind == FP4_QUANTIZE:
            return [shape := self.found.of[inputs[0].name], tuple(scales_shape(node, shape) or ())]
        try:
            if not node.is_custom:
                return output_shapes(node, inputs, self._opset)
        except onnx.shape_inference.InferenceError:
            if not self.found.guessed and not self._depth:
                self.found.misfit = node.name
        except (onnx.checker.ValidationError, onnx.defs.SchemaError):
            pass
        return [None] * len(node.outputs)
