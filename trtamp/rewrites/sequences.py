"""Lists of tensors, which TensorRT lacks. Each reader is traced back to the tensors that the list holds."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, Variable, producer
from trtamp.rewrites.expressions import INT64, DeclinedError, Ops, Size, Value, require


class _Cut(NamedTuple):
    """A tensor in equal parts, however many. Only the last may be shorter."""

    whole: Value
    axis: int
    width: Size | None
    """None: the parts lack the axis."""

    def length(self) -> Size:
        size = self.whole.size(self.axis)
        return size if self.width is None else (size + self.width - 1) // self.width

    def at(self, position: Size) -> Value:
        op = self.whole.op
        if self.width is None:
            index = np.int64(position) if isinstance(position, int) else position.squeeze(0)
            return op.Gather(self.whole, index, axis=self.axis)
        start = (
            position if isinstance(position, int) and position >= 0 else op.value([position]) % self.length()
        ) * self.width
        return self.whole.slice(self.axis, start, start + self.width)


def _traced(op: Ops, sequence: gs.Tensor) -> list[Value] | _Cut:
    edits = []
    while (node := producer(sequence)) and node.kind in ("SequenceInsert", "SequenceErase", "Identity"):
        edits += [node] * (node.kind != "Identity")
        sequence = node.inputs[0]
    if node is None or node.kind not in ("SequenceEmpty", "SequenceConstruct", "SplitToSequence"):
        raise DeclinedError(f"the list {sequence.name!r} is an input, or changes in control flow")
    found = _cut(op, node) if node.kind == "SplitToSequence" else list(map(op.value, node.inputs))
    for edit in reversed(edits):
        found, slot = _listed(found), 2 if edit.kind == "SequenceInsert" else 1
        position = op.value(edit.inputs[slot]).values("position").item() if edit.operand(slot) else None
        if edit.kind == "SequenceInsert":
            found.insert(len(found) if position is None else position, op.value(edit.inputs[1]))
        else:
            require(
                -len(found) <= (position := -1 if position is None else position) < len(found),
                "its position is out of range",
            )
            del found[position]
    return found


def _cut(op: Ops, node: Node) -> list[Value] | _Cut:
    whole, axis = op.value(node.inputs[0]), node.attrs.get("axis", 0)
    if node.operand(1) is None:
        return _Cut(whole, axis, 1 if node.attrs.get("keepdims", 1) else None)
    widths = op.value(node.inputs[1])
    widths = widths.cast(INT64) if widths.known is None else widths
    if not widths.rank:
        return _Cut(whole, axis, widths.entry(0))
    ends = itertools.accumulate(map(widths.entry, range(widths.fixed(0, "the number of parts"))), initial=0)
    return [whole.slice(axis, start, stop) for start, stop in itertools.pairwise(ends)]


def _listed(found: list[Value] | _Cut) -> list[Value]:
    if isinstance(found, list):
        return found
    count = found.length()
    if not isinstance(count, int):
        raise DeclinedError("the length of its list is not fixed in the model")
    return list(map(found.at, range(count)))


def _length(found: list[Value] | _Cut) -> Size:
    return len(found) if isinstance(found, list) else found.length()


def sequence_length(op: Ops, sequence: Value) -> Value:
    return op.value([_length(_traced(op, sequence.tensor))]).squeeze(0)


def sequence_at(op: Ops, sequence: Value, position: Value) -> Value:
    found = _traced(op, sequence.tensor)
    index = (position.cast(INT64) if position.known is None else position).entry(0)
    if isinstance(found, _Cut):
        return found.at(index)
    if isinstance(index, int):
        require(-len(found) <= index < len(found), "its position is out of range")
        return found[index]
    shapes = [each.tensor.shape for each in found]
    alike = all(each == shapes[0] and each is not None and None not in each for each in shapes)
    require(found and alike, "its position varies, and the tensors in its list may differ in shape")
    return _Cut(op.concat(0, *(each.unsqueeze(0) for each in found)), 0, None).at(index)


def concat_from_sequence(op: Ops, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    found = _traced(op, sequence.tensor)
    if isinstance(found, _Cut) and found.width is None:
        stacked = found.whole.move(found.axis, axis if new_axis else axis % (found.whole.rank - 1))
        if new_axis:
            return stacked
        sizes, axis = stacked.sizes(), axis % (stacked.rank - 1)
        return stacked.reshape(*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])
    if isinstance(found, _Cut) and not new_axis and (axis - found.axis) % found.whole.rank == 0:
        return found.whole
    require(parts := _listed(found), "its list is empty")
    return op.concat(axis, *(each.unsqueeze(axis) if new_axis else each for each in parts))


def optional_has_element(op: Ops, optional: Value | None = None) -> Value:
    return op.value(np.asarray(optional is not None and _content(op, optional) is not None))


def optional_get_element(op: Ops, optional: Value) -> Value | None:
    return _content(op, optional)


def _content(op: Ops, optional: Value) -> Value | None:
    if (maker := producer(optional.tensor)) and maker.kind == "Optional":
        return op.value(maker.inputs[0]) if maker.operand(0) else None
    require(optional.tensor.dtype is not None, "whether its input is there is known only at run time")
    return optional


def _appended(loop: Node) -> dict[int, list[gs.Tensor]]:
    """By the index of a carried list, what each trip appends to it, where the body does nothing else with it."""
    body, found = loop.attrs["body"], {}
    for index, (before, after) in enumerate(zip(body.inputs[2:], body.outputs[1:], strict=False)):
        items: list[gs.Tensor] = []
        while (maker := producer(after)) and maker.kind in ("Identity", "SequenceInsert") and not maker.operand(2):
            after, items = maker.inputs[0], [*maker.inputs[1:2], *items]
            if len(after.outputs) > 1:
                break
            if after is before and items:
                found[index] = items
    return found


def _may_stop_early(loop: Node) -> bool:
    body = loop.attrs["body"]
    again = body.outputs[0]
    while (maker := producer(again)) and maker.kind in ("Identity", "Cast"):
        again = maker.inputs[0]
    conditions = [loop.operand(1), None if again is body.inputs[1] else again]
    return not loop.operand(0) or not all(
        each is None or (isinstance(each, gs.Constant) and each.values.all()) for each in conditions
    )


def needs_a_plainer_loop(node: Node) -> bool:
    gathers = len(node.outputs) > len(node.inputs) - 2
    return bool(_appended(node)) or not node.operand(1) or (gathers and _may_stop_early(node))


def loop(op: Ops, trips: Value | None, condition: Value | None, *states: Value, body: gs.Graph) -> list[Value]:
    """A list that grows on each trip becomes a scan output."""
    appended = _appended(op.source)
    require(
        not (_may_stop_early(op.source) and (appended or len(op.source.outputs) > len(states))),
        "it may stop early, and TensorRT would still give its outputs a row for every trip",
    )
    starts = {index: _listed(_traced(op, states[index].tensor)) for index in appended}
    kept = [index for index in range(len(body.outputs) - 1) if index not in appended]
    carried = [index for index in kept if index < len(states)]
    require(
        all(each.shape == own[0].shape for own in appended.values() for each in own),
        "it appends tensors of different shapes to one list",
    )
    sources = [each for own in appended.values() for each in own]
    items = [op.builder.variable(f"{each.name}/item", each.dtype, each.shape) for each in sources]
    copies = [
        Node("Identity", op.builder.node_names.fresh(f"{item.name}/Identity"), {}, [each], [item])
        for each, item in zip(sources, items, strict=True)
    ]
    inputs = [*body.inputs[:2], *(body.inputs[2 + index] for index in carried)]
    outputs = [body.outputs[0], *(body.outputs[1 + index] for index in kept), *items]
    plain = gs.Graph([*body.nodes, *copies], inputs, outputs, body.name)
    results = [op.builder.variable(f"{op.source.name}/result", each.dtype) for each in outputs[1:]]
    for result, item in zip(results[len(kept) :], items, strict=True):
        result.shape = None if item.shape is None else [None, *item.shape]
    operands = [trips, condition or op.value(np.asarray(True)), *(states[index] for index in carried)]
    op.adopt(Node("Loop", "", {"body": plain}, [each.tensor if each else Variable("") for each in operands], results))
    values = map(op.value, results)
    found = {index: next(values) for index in kept}
    for index, first in starts.items():
        stacked, *others = itertools.islice(values, len(appended[index]))
        if others:
            stacked = op.concat(1, *(each.unsqueeze(1) for each in (stacked, *others))).reshape(
                -1, *stacked.sizes()[1:]
            )
        whole = op.concat(0, *(each.unsqueeze(0) for each in first), stacked)
        found[index] = op.SplitToSequence(whole, axis=0, keepdims=0)
    return [found[index] for index in range(len(op.source.outputs))]
