"""Carries a list whose length depends on the data through the nodes that read it, padded to its greatest length.

Each size and each value that follows from a size is worked out for several lengths of the list, the probes. That shows
which axis of a tensor holds the list, and where a tensor has one size again.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, Variable
from trtamp.graph.one_node import output_shapes, output_values
from trtamp.rewrites.expressions import INT64, DeclinedError, Ops, Value, require

Series = tuple[int, ...]
"""A size at each probe."""

_PROBES = 12
# Each row of their results comes from the same row of their inputs, unless they work along that axis.
_BY_ROW = {
    *("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Clip", "Where", "Not", "And"),
    *("Or", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Floor", "Ceil", "Round", "Sigmoid", "Exp"),
    *("Relu", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Transpose", "Expand", "ConstantOfShape", "Range", "Split"),
    *("Gather", "GatherND", "Slice", "Concat", "Pad", "ReduceMax", "ReduceMin", "ReduceSum", "ArgMax"),
}
_SIZE_SLOTS = {"Reshape": (1,), "Expand": (1,), "ConstantOfShape": (0,), "Range": (1,), "Slice": (2,), "Pad": (1,)}


@dataclass(frozen=True)
class Padded:
    value: Value
    axis: int
    lengths: Series


class Carrier:
    def __init__(self, op: Ops, name: str, rows: Value, count: Value) -> None:
        """The tensor `name` is the first `count` of `rows`."""
        most = rows.fixed(0, "the batch size")
        probes = tuple(sorted({0, *np.rint(np.geomspace(1, most, _PROBES)).astype(int).tolist()}))
        self._op, self._probes = op, range(len(probes))
        self.lists = {name: Padded(rows, 0, probes)}
        self.plain: dict[str, Value] = {}
        """The tensors of one size that stand for the source's."""
        self._probed: dict[str, list[np.ndarray]] = {}
        self._lengths: dict[Series, Value] = {probes: count}

    def reaches(self, node: Node) -> bool:
        """Whether the node reads a list, or a value that follows from the length of one."""
        return any(each.name in self.lists or each.name in self._probed for each in node.inputs)

    def carry(self, node: Node) -> None:
        require(not (node.bodies or node.is_custom), self._why_not(node))
        if node.reads_only_shape and node.inputs[0].name in self.lists:
            return self._measure(node)
        sized = [slot for slot in _SIZE_SLOTS.get(node.op, ()) if (each := node.operand(slot)) and self._varies(each)]
        others = (each for slot, each in enumerate(node.inputs) if slot not in sized)
        require(
            node.op not in ("Slice", "Range") or not any(map(self._varies, [*others][node.op == "Slice" :])),
            self._why_not(node),
        )
        if not sized and all(self._known(each, 0) is not None for each in node.inputs if each.name):
            return self._compute(node)
        shapes = [self._shapes(node, probe) for probe in self._probes]
        if node.op == "ScatterND" and node.inputs[0].name not in self.lists:
            results = [self._scatter(node)]
        elif not sized and not any(each.name in self.lists for each in node.inputs):
            require(node.op in _BY_ROW and all(each == shapes[0] for each in shapes), self._why_not(node))
            results = self._again(node, list(map(self._value, node.inputs)))
        else:
            require(node.op in _BY_ROW, self._why_not(node))
            results = self._by_row(node, shapes, sized)
        for slot, (output, result) in enumerate(zip(node.outputs, results, strict=True)):
            series = list(zip(*(each[slot] for each in shapes), strict=True))
            axes = [axis for axis, sizes in enumerate(series) if len(set(sizes)) > 1]
            result.tensor.shape = list(map(max, series))
            require(len(axes) < 2, self._why_not(node))
            if axes:
                self.lists[output.name] = Padded(result, axes[0], series[axes[0]])
            else:
                self.plain[output.name] = result

    def _why_not(self, node: Node) -> str:
        return f"{node.name!r} ({node.kind}) reads a list of boxes whose length depends on the data"

    def _known(self, tensor: gs.Tensor, probe: int) -> np.ndarray | None:
        if tensor.name in self._probed:
            return self._probed[tensor.name][probe]
        return self._value(tensor).known if tensor.name and tensor.name not in self.lists else None

    def _value(self, tensor: gs.Tensor) -> Value:
        found = self.lists.get(tensor.name)
        return found.value if found else self.plain.get(tensor.name) or self._op.value(tensor)

    def _shape(self, tensor: gs.Tensor, probe: int) -> list[int]:
        shape = self._value(tensor).tensor.shape
        require(
            shape is not None and all(isinstance(each, int) for each in shape), f"{tensor.name!r} has no fixed size"
        )
        found = self.lists.get(tensor.name)
        return [found.lengths[probe] if found and axis == found.axis else size for axis, size in enumerate(shape)]

    def _at(self, tensor: gs.Tensor, probe: int) -> gs.Tensor:
        if (values := self._known(tensor, probe)) is not None:
            return gs.Constant(tensor.name, values)
        return (
            Variable(tensor.name, self._value(tensor).dtype, self._shape(tensor, probe))
            if tensor.name
            else Variable("")
        )

    def _shapes(self, node: Node, probe: int) -> list[list[int]]:
        """Of its outputs."""
        if node.op == "Reshape" and not probe:  # a 0 among its sizes means something else
            (short,), (long,) = (self._shapes(node, each) for each in (1, -1))
            return [[size if size == other else 0 for size, other in zip(short, long, strict=True)]]
        try:
            shapes = output_shapes(node, [self._at(each, probe) for each in node.inputs], self._op.opset)
        except onnx.shape_inference.InferenceError as error:
            raise DeclinedError(self._why_not(node)) from error
        require(None not in shapes, self._why_not(node))
        return [list(each or ()) for each in shapes]

    def _varies(self, tensor: gs.Tensor) -> bool:
        return tensor.name in self._probed and self._value(tensor).known is None

    def _again(self, node: Node, operands: list[Value]) -> list[Value]:
        given = [each if each.tensor.name else None for each in operands]
        return self._op.several(node.op, len(node.outputs), *given, **node.attrs)

    def _measure(self, node: Node) -> None:
        found, op = self.lists[node.inputs[0].name], self._op
        sizes = found.value.sizes()
        sizes[found.axis] = self._length(found.lengths, node)
        shapes = [np.array(self._shape(node.inputs[0], probe), INT64) for probe in self._probes]
        if node.op == "Size":
            return self._record(node.outputs[0], op.ReduceProd(op.value(sizes), keepdims=0), list(map(np.prod, shapes)))
        part = slice(node.attrs.get("start"), node.attrs.get("end"))
        return self._record(node.outputs[0], op.value(sizes[part]), [each[part] for each in shapes])

    def _compute(self, node: Node) -> None:
        """Arithmetic on sizes. The engine does it too, where its result is data, such as a count."""
        inputs = ([self._at(each, probe) for each in node.inputs] for probe in self._probes)
        found = [output_values(node, each, self._op.opset) or [] for each in inputs]
        require(all(found), self._why_not(node))
        probed = zip(*found, strict=True)
        for output, result, values in zip(
            node.outputs, self._again(node, list(map(self._value, node.inputs))), probed, strict=True
        ):
            require(len({np.shape(each) for each in values}) == 1, self._why_not(node))
            self._record(output, result, list(values))

    def _record(self, output: Variable, result: Value, values: list[np.ndarray]) -> None:
        values = list(map(np.asarray, values))
        self._probed[output.name], result.tensor.shape = values, list(values[0].shape)
        self.plain[output.name] = (
            self._op.value(values[0]) if all(np.array_equal(each, values[0]) for each in values) else result
        )
        for index in range(values[0].size if values[0].dtype == INT64 else 0):
            series = tuple(int(each.ravel()[index]) for each in values)
            if len(set(series)) > 1 and series not in self._lengths:
                self._lengths[series] = self._op.Gather(result.reshape(-1), [index])

    def _length(self, series: Series, node: Node) -> Value:
        require(series in self._lengths, self._why_not(node))
        return self._lengths[series]

    def _by_row(self, node: Node, shapes: list[list[list[int]]], sized: list[int]) -> list[Value]:
        lists = {slot: self.lists[each.name] for slot, each in enumerate(node.inputs) if each.name in self.lists}
        first, axis = next(iter(lists.values()), None), node.attrs.get("axis", 0)
        along = bool(first and axis % first.value.rank == first.axis)
        series = list(zip(*(each[0] for each in shapes), strict=True))
        if node.op == "Concat" and along:
            return [self._join(node, axis, series[axis])]
        if node.op == "Pad" and first and series[first.axis] != first.lengths:
            return [self._pad(node, first, series[first.axis])]
        varying = [sizes for sizes in series if len(set(sizes)) > 1]
        if node.op == "Slice":
            self._cut(node, lists.get(0), series)
        else:
            # Rows keep their number and their order.
            require(all([each.lengths] == varying for each in lists.values()), self._why_not(node))
            require(node.op != "Gather" or not (0 in lists and along), self._why_not(node))
            require(node.op != "GatherND" or 0 not in lists, self._why_not(node))
            if node.op in ("Reshape", "Flatten") and first:
                before = self._shape(node.inputs[0], -1)[: first.axis], shapes[-1][0][: series.index(first.lengths)]
                require(np.prod(before[0]) == np.prod(before[1]), self._why_not(node))
        longest = int(np.argmax(varying[0])) if varying else -1
        operands = [
            self._op.value(self._known(each, longest)) if slot in sized else self._value(each)
            for slot, each in enumerate(node.inputs)
        ]
        return self._again(node, operands)

    def _cut(self, node: Node, found: Padded | None, series: list[Series]) -> None:
        """Along a list, a Slice may only keep its first rows."""
        starts, axes, steps = (self._known(each, 0) if (each := node.operand(slot)) else None for slot in (1, 3, 4))
        require(starts is not None, self._why_not(node))
        assert starts is not None
        for index, axis in enumerate(range(len(starts)) if axes is None else (axes % len(series)).tolist()):
            if len(set(series[axis])) == 1 and not (found and axis == found.axis):
                continue
            ends = [int(np.ravel(self._known(node.inputs[2], probe))[index]) for probe in self._probes]  # type: ignore[arg-type]
            require(starts[index] == 0 and (steps is None or steps[index] == 1) and min(ends) >= 0, self._why_not(node))
            if series[axis] not in self._lengths:
                whole = (
                    self._length(found.lengths, node)
                    if found and axis == found.axis
                    else self._value(node.inputs[0]).size(axis)
                )
                self._lengths[series[axis]] = self._op.Min(
                    self._op.Gather(self._value(node.inputs[2]).cast(INT64), [index]), whole
                )

    def _join(self, node: Node, axis: int, lengths: Series) -> Value:
        """Each part's rows start where the real ones of the part before end."""
        op, places = self._op, np.arange(max(lengths), dtype=INT64)
        rows, start, stored = op.value(places), op.value([0]), 0
        for each in node.inputs:
            found, size = self.lists.get(each.name), self._value(each).fixed(axis, f"the size of {each.name!r}")
            rows = op.Where(start <= places, places - start + stored, rows)
            start, stored = start + (self._length(found.lengths, node) if found else size), stored + size
        self._lengths.setdefault(lengths, start)
        return op.Gather(op.concat(axis, *map(self._value, node.inputs)), op.Min(rows, stored - 1), axis=axis)

    def _pad(self, node: Node, found: Padded, lengths: Series) -> Value:
        op, rank, axis = self._op, found.value.rank, found.axis
        require(node.attrs.get("mode", "constant") == "constant" and node.operand(3) is None, self._why_not(node))
        pads = np.stack([self._known(node.inputs[1], probe) for probe in self._probes])  # type: ignore[misc]
        require(not np.delete(pads, rank + axis, 1).any(), self._why_not(node))
        fill = self._value(each) if (each := node.operand(2)) else np.zeros((), found.value.dtype)
        length, places = self._length(found.lengths, node), np.arange(max(lengths), dtype=INT64)
        self._lengths.setdefault(lengths, length + op.Gather(self._value(node.inputs[1]), [rank + axis]))
        rows = op.Gather(found.value, np.minimum(places, max(found.lengths) - 1), axis=axis)
        return op.Where((length > places).trailing(rank - 1 - axis), rows, fill)

    def _scatter(self, node: Node) -> Value:
        """The padding's rows go to a spare place, which is then cut off."""
        op, (table, places, rows) = self._op, map(self._value, node.inputs)
        found = [self.lists.get(each.name) for each in node.inputs[1:]]
        require(found[0] and found[1] and found[0].axis == found[1].axis < places.rank - 1, self._why_not(node))
        assert found[0]
        size = table.fixed(0, f"the size of {node.inputs[0].name!r}")
        is_real = self._length(found[0].lengths, node) > np.arange(max(found[0].lengths), dtype=INT64)
        spare = np.array([size, *[0] * (places.fixed(-1, "the depth of its indices") - 1)], INT64)
        places = op.Where(is_real.trailing(places.rank - 1 - found[0].axis), places, spare)
        return op.ScatterND(op.concat(0, table, table.slice(0, 0, 1)), places, rows, **node.attrs).slice(0, 0, size)
