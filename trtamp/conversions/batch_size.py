"""Gives a model another batch size, or a free one, and repairs the constants that had the old one baked in.

The graph is traced twice side by side, with the old batch and a multiple of it. An axis that grows holds the batch.
"""

from __future__ import annotations

import math
import re
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.conversions.shape_propagation import Known, Trace
from trtamp.errors import InputError
from trtamp.graph.edit import set_constant
from trtamp.graph.model import Builder, Model, Node, Variable
from trtamp.graph.op_table import OpClass, operator_of
from trtamp.graph.shape_inference import infer_types

_GROWTH = 3
_FREE_SIZE = 32  # stands in for the other dynamic axes
_SHAPE_SLOTS = {"Reshape": 1, "Expand": 1, "Resize": 3}
_INITIAL_STATES = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
_BATCH_OR_MADE_UP = re.compile(r"batch|^unk__|^DynamicDimension", re.IGNORECASE)  # as tf2onnx and Paddle name axes
_ALSO_BROADCAST = {"And", "Or", "Xor", "Pow"}


class _Repair(NamedTuple):
    slot: int
    kind: Literal["entry", "repeat", "broadcast"]
    """An entry of a shape must follow the batch; or a tensor must be repeated for each sample, or be cut to one."""
    axis: int
    step: int
    """What one sample adds."""


def batched(model: Model) -> list[Variable]:
    """The inputs that start with the batch: those whose first axis is like the first input's."""
    shaped = [each for each in model.inputs if each.shape]
    if not shaped:
        raise InputError("No input of the model has a first axis, so it has no batch to change. Drop --batch.")
    first = shaped[0].shape[0]
    if isinstance(first, int):
        return [each for each in shaped if each.shape[0] == first]
    return [each for each in shaped if each.shape[0] in (first, None) or _BATCH_OR_MADE_UP.search(str(each.shape[0]))]


def rebatch(model: Model, batch: int | str) -> int:
    """`batch` is a size, or the name of a dynamic axis. Weights stay. Returns how many inputs and nodes changed."""
    return _Rebatching(model, batch).run()


class _Rebatching:
    def __init__(self, model: Model, batch: int | str) -> None:
        self.model, self.batch, self.builder, self.inputs = model, batch, Builder(model), batched(model)
        self.declared = self.inputs[0].shape[0]
        self.old = (isinstance(self.declared, int) and self.declared) or 1
        self.small, self.large = (Trace(model, self._input_shapes(self.old * each)) for each in (1, _GROWTH))
        self.blocks: dict[str, int] = {}
        """By tensor: the size of the axes that a Reshape merged in before the batch, as in [tokens * batch, width]."""

    def run(self) -> int:
        if self.batch == self.declared and isinstance(self.batch, int):
            return 0
        graph, nodes, changed = self.model.graph, [], len(self.inputs) * (self.batch != self.declared)
        for node in graph.nodes:
            self.small.visit(node, {})
            repairs = self._shape_repairs(node) if node.kind in _SHAPE_SLOTS else self._operand_repairs(node)
            self.large.visit(node, {each.slot: self._when_large(node, each) for each in repairs})
            self._pass_on_blocks(node)
            for repair in repairs:
                (self._repair_entry if repair.kind == "entry" else self._repair_operand)(node, repair)
            nodes += [*self.builder.take(), node]
            changed += bool(repairs)
        graph.nodes = nodes
        for tensor in (each for node in nodes for each in node.outputs if each.shape):
            tensor.shape = self._new_shape(tensor)
        for tensor in self.inputs:
            tensor.shape = [self.batch, *tensor.shape[1:]]
        infer_types(self.model)
        return changed

    def _input_shapes(self, batch: int) -> dict[str, list[int]]:
        shapes = {
            each.name: [size if isinstance(size, int) else _FREE_SIZE for size in each.shape]
            for each in self.model.inputs
            if each.shape is not None
        }
        return shapes | {each.name: [batch, *shapes[each.name][1:]] for each in self.inputs}

    def _shape(self, tensor: gs.Tensor) -> tuple[int, ...] | None:
        return known.shape if (known := self.small.get(tensor)) else None

    def _batch_axis(self, tensor: gs.Tensor) -> int | None:
        small, large = self.small.get(tensor), self.large.get(tensor)
        pairs = zip(small.shape, large.shape, strict=False) if small and large else ()
        return next((axis for axis, (old, new) in enumerate(pairs) if new == old * _GROWTH != 0), None)

    def _shape_repairs(self, node: Node) -> list[_Repair]:
        slot, axis = _SHAPE_SLOTS[node.op], self._batch_axis(node.inputs[0])
        before, after = self._shape(node.inputs[0]), self._shape(node.outputs[0])
        given = [trace.get(node.inputs[slot]) for trace in (self.small, self.large) if node.operand(slot)]
        values = [each.values for each in given if each and each.values is not None]
        if not before or not after or len(values) < 2:
            return []
        grown = np.flatnonzero(values[0] != values[1]).tolist()
        if axis is None:  # the shape may follow the batch, while the constant that it expands does not
            owns = [entry + len(before) - len(values[0]) for entry in grown if node.op == "Expand"]
            return [_Repair(0, "broadcast", own, 1) for own in owns if own >= 0 and before[own] == self.old > 1]
        if node.op == "Reshape":
            lead = math.prod(before[:axis]) * self.blocks.get(node.inputs[0].name, 1)
            entry = grown[0] if grown else _axis_after_reshape(after, lead, self.old)
            if entry is None:
                return []
            self.blocks[node.outputs[0].name] = max(1, lead // math.prod(after[:entry]))
        else:
            entry = axis + len(values[0]) - len(before)
        if grown or entry < 0 or "axes" in node.attrs or values[0][entry] <= (node.op == "Expand"):
            return []
        return [_Repair(slot, "entry", entry, int(values[0][entry]) // self.old)]

    def _operand_repairs(self, node: Node) -> list[_Repair]:
        """For a constant with one part for each sample, such as a class token or a first state."""
        shapes = {slot: shape for slot, each in enumerate(node.inputs) if (shape := self._shape(each))}
        axes = {slot: axis for slot in shapes if (axis := self._batch_axis(node.inputs[slot])) is not None}
        broadcasts = node.op != "Concat" and (
            operator_of(node).op_class is OpClass.WIDEST or node.op in _ALSO_BROADCAST
        )
        if not axes or not (broadcasts or node.op == "Concat" or node.op in _INITIAL_STATES):
            return []
        leader, axis = next(iter(axes.items()))
        size, rank, repairs = shapes[leader][axis], len(shapes[leader]), []
        if node.op == "Concat" and node.attrs["axis"] % rank == axis:
            return []
        for slot in (each for each in _INITIAL_STATES.get(node.op, shapes) if each in shapes and each not in axes):
            own = axis + len(shapes[slot]) - rank
            if own >= 0 and shapes[slot][own] == size and not (broadcasts and size == 1):
                step = size // self.old
                repairs.append(_Repair(slot, "broadcast" if broadcasts and step == 1 else "repeat", own, step))
        return repairs

    def _when_large(self, node: Node, repair: _Repair) -> Known:
        known = self.large.get(node.inputs[repair.slot]) or self.small.get(node.inputs[repair.slot])
        assert known is not None
        sizes = np.array(known.values if repair.kind == "entry" else known.shape)
        sizes[repair.axis] = 1 if repair.kind == "broadcast" else repair.step * self.old * _GROWTH
        return Known.of(sizes) if repair.kind == "entry" else Known(tuple(sizes.tolist()))

    def _pass_on_blocks(self, node: Node) -> None:
        if blocks := next((self.blocks[each.name] for each in node.inputs if each.name in self.blocks), None):
            for output in node.outputs:
                self.blocks.setdefault(output.name, blocks)

    def _repair_entry(self, node: Node, repair: _Repair) -> None:
        shape, length = node.constant(repair.slot), len(self._shape(node.outputs[0]) or ())
        if shape is not None and (size := self._constant_entry(node, repair, shape)) is not None:
            entries = np.where(np.arange(len(shape)) == repair.axis, size, shape)
            set_constant(node, repair.slot, entries, self.builder, "shape")
        else:
            length = (self._shape(node.inputs[repair.slot]) or (length,))[0]
            node.inputs[repair.slot] = self._following(
                node.inputs[repair.slot], length, repair.axis, repair.step, self.old
            )

    def _constant_entry(self, node: Node, repair: _Repair, shape: np.ndarray) -> int | None:
        if isinstance(self.batch, int):
            return repair.step * self.batch
        if node.op != "Reshape":
            return None
        if -1 not in shape:
            return -1
        before, copies = self._shape(node.inputs[0]) or (), not node.attrs.get("allowzero")
        same = self._batch_axis(node.inputs[0]) == repair.axis and before[repair.axis] == shape[repair.axis]
        return 0 if copies and same else None

    def _repair_operand(self, node: Node, repair: _Repair) -> None:
        builder, tensor = self.builder, node.inputs[repair.slot]
        rank, first = len(self._shape(tensor) or ()), np.arange(repair.step)
        if isinstance(tensor, gs.Constant):
            one = builder.constant(f"{tensor.name}/sample", tensor.values.take(first, repair.axis))
        else:
            inputs = [tensor, builder.constant("first", first)]
            one = builder.add(
                "Gather", inputs, builder.variable(f"{tensor.name}/sample", tensor.dtype), axis=repair.axis
            )
        if repair.kind == "repeat":
            repeats = self._following(builder.constant("repeats", np.ones(rank, np.int64)), rank, repair.axis, 1, 1)
            one = builder.add("Tile", [one, repeats], builder.variable(f"{tensor.name}/repeated", tensor.dtype))
        node.inputs[repair.slot] = one

    def _following(self, sizes: gs.Tensor, length: int, entry: int, step: int, old: int) -> gs.Tensor:
        """`sizes`, with `step` more at `entry` for each sample past `old`."""
        builder, steps = self.builder, step * (np.arange(length) == entry).astype(np.int64)
        if isinstance(self.batch, int) and isinstance(sizes, gs.Constant):
            return builder.constant(f"{sizes.name}/rebatched", sizes.values + steps * (self.batch - old))
        others = builder.add("Sub", [sizes, builder.constant("baked", steps * old)], "other_sizes")
        grown = builder.add("Mul", [self._size, builder.constant("steps", steps)], "batch_sizes")
        return builder.add("Add", [others, grown], f"{sizes.name}/rebatched")

    @cached_property
    def _size(self) -> gs.Tensor:
        builder = self.builder
        if isinstance(self.batch, int):
            return builder.constant("batch_size", np.int64(self.batch))
        shape = builder.add("Shape", [self.inputs[0]], "input_shape")
        return builder.add("Gather", [shape, builder.constant("batch_axis", np.int64(0))], "batch_size")

    def _new_shape(self, tensor: Variable) -> list[int | str | None]:
        small, large, shape = self._shape(tensor), self.large.get(tensor), list(tensor.shape)
        if not (small and large and len(small) == len(large.shape) == len(shape)):
            first = shape[0] if isinstance(shape[0], str) else None
            return [self.batch if shape[0] == self.declared else first, *shape[1:]]
        for axis, (old, new) in enumerate(zip(small, large.shape, strict=True)):
            if old != new:
                shape[axis] = self.batch if (old, new) == (self.old, self.old * _GROWTH) else None
        return shape


def _axis_after_reshape(after: tuple[int, ...], lead: int, batch: int) -> int | None:
    """`lead` is the product of the sizes that come before the batch, in memory."""
    starts = [math.prod(after[:axis]) for axis in range(len(after) + 1)]
    holding = [
        axis
        for axis in range(len(after))
        if starts[axis] and lead % starts[axis] == 0 and starts[axis + 1] % (lead * batch) == 0
    ]
    # A batch of one leaves a choice. It is an axis of its own if there is one, and seldom merges into the last.
    own = [axis for axis in holding if after[axis] == batch]
    outer = [axis for axis in holding if axis < len(after) - 1]
    return next(iter(own or outer[::-1] or holding), None)
