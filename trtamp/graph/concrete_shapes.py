"""The shape of every tensor for given input shapes, found without running the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.graph.exporter import node_proto
from trtamp.graph.model import Model, Node, Variable
from trtamp.graph.op_table import Trait, has
from trtamp.graph.shape_inference import infer_node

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
            results = self._of_bodies(node) if node.bodies else self._results(node, operands)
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

    def _results(self, node: Node, operands: list[gs.Tensor]) -> list[tuple[tuple[int, ...] | None, np.ndarray | None]]:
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
            shapes = self._inferred(node, operands)
            small = all(each is not None and math.prod(each) <= _LONGEST_VALUE for each in shapes)
            values = self._evaluated(node, operands) if small else None
            self._seen[key] = list(itertools.zip_longest(shapes, values or ()))
        return self._seen[key]

    def _inferred(self, node: Node, operands: list[gs.Tensor]) -> list[tuple[int, ...] | None]:
        if node.is_custom or any(each.dtype is None for each in operands):
            return [None] * len(node.outputs)
        inputs = [
            gs.Constant(each.name, self.values[each.name])
            if each.name in self.values
            else Variable(each.name, each.dtype, self.found.of.get(each.name))
            for each in node.inputs
        ]
        twin = Node(node.op, node.name, node.attrs, inputs, [Variable(each.name) for each in node.outputs])
        try:
            infer_node(twin, self._opset)
        except onnx.shape_inference.InferenceError:
            if not self.found.guessed and not self._depth:
                self.found.misfit = node.name
        except (onnx.checker.ValidationError, onnx.defs.SchemaError):
            pass
        shapes = (each.shape for each in twin.outputs)
        return [
            tuple(each) if each is not None and all(isinstance(size, int) for size in each) else None for each in shapes
        ]

    def _evaluated(self, node: Node, operands: list[gs.Tensor]) -> list[np.ndarray] | None:
        if node.reads_only_shape:
            shape = self.found.of[operands[0].name][node.attrs.get("start", 0) : node.attrs.get("end")]
            return [np.array(shape if node.kind == "Shape" else math.prod(shape), np.int64)]
        if node.kind in _NEVER_EVALUATED or any(each.name not in self.values for each in operands):
            return None
        from onnx.reference import ReferenceEvaluator

        try:
            with np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(node_proto(node), opsets={"": self._opset})
                results = evaluator.run(None, {each.name: self.values[each.name] for each in operands})
        except Exception:  # its operators raise whatever NumPy does, and the value is optional
            return None
        return [np.asarray(each) for each in results] if len(results) == len(node.outputs) else None
