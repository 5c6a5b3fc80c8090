"""Work on the elements that a mask picks, whose number TensorRT-RTX cannot know. It is done on all of them instead."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, producer
from trtamp.graph.op_table import POINTWISE
from trtamp.numerics import is_float
from trtamp.rewrites.expressions import INT64, DeclinedError, Ops, Value, require

_DEEPEST_COMPARISON = 8


def _made_by(tensor: gs.Tensor, *kinds: str) -> Node | None:
    return maker if (maker := producer(tensor)) and maker.kind in kinds else None


def _mask_behind(places: gs.Tensor) -> gs.Tensor | None:
    """The mask whose true elements these are the coordinates of, one in each row."""
    if (join := _made_by(places, "Concat")) and join.attrs["axis"] in (1, -1):  # as after torch.where(mask)
        tables, columns = zip(*map(_column, join.inputs), strict=True)
        whole = all(each is tables[0] for each in tables) and columns == tuple(range(len(columns)))
        mask = _mask_behind(tables[0]) if whole else None
        return mask if mask is not None and len(mask.shape or ()) == len(columns) else None
    turn = _made_by(places, "Transpose")
    search = turn and turn.attrs.get("perm", [1, 0]) == [1, 0] and _made_by(turn.inputs[0], "NonZero")
    return search.inputs[0] if search else None


def _column(tensor: gs.Tensor) -> tuple[gs.Tensor, int | None]:
    """The table that it is one column of, and which."""
    while maker := _made_by(tensor, "Unsqueeze", "Squeeze", "Expand"):
        tensor = maker.inputs[0]
    if (split := _made_by(tensor, "Split")) and split.attrs.get("axis") == 1 and (tensor.shape or [0])[-1] == 1:
        return split.inputs[0], [each is tensor for each in split.outputs].index(True)
    cut = _made_by(tensor, "Slice")
    settings = [
        each.item() for slot in (1, 2, 3) if cut and (each := cut.constant(slot)) is not None and each.size == 1
    ]
    return (cut.inputs[0], settings[0]) if cut and settings[1:] == [sum(settings[:1]) + 1, 1] else (tensor, None)


def assigns_through_a_mask(node: Node) -> bool:
    return _mask_behind(node.inputs[1]) is not None and node.attrs.get("reduction", "none") in ("none", "add")


def masked_assignment(op: Ops, data: Value, places: Value, updates: Value, *, reduction: str = "none") -> Value:
    mask, new = op.value(_mask_behind(places.tensor)), updates.tensor
    # PyTorch flattens the new values, and takes as many as there are places.
    if (cut := _made_by(new, "Slice")) and _counts_places(cut, places.tensor):
        new = cut.inputs[0]
        flat = _made_by(new, "Reshape")
        new = flat.inputs[0] if flat else new
        if not _is_picked(new):
            return _in_turn(op, data, mask, op.value(new))
    chosen = mask.cast(bool).trailing(data.rank - mask.rank)
    if _is_picked(new) or op.value(new).tensor.shape in ([], [1]):
        values = _Spreader(op, mask.tensor, data).spread(new)
    else:
        values = _rows_in_turn(op, mask, op.value(new))
    return op.Where(chosen, data + values if reduction == "add" else values, data)


def _first_pick(tensor: gs.Tensor) -> Node | None:
    """The GatherND through a mask that it comes from by pointwise work."""
    while (maker := producer(tensor)) and maker.kind in POINTWISE:
        tensor = next(filter(_is_picked, maker.inputs), gs.Variable(""))
    return maker if maker and maker.kind == "GatherND" and _mask_behind(maker.inputs[1]) is not None else None


def reduces_picked_elements(node: Node) -> bool:
    axes = node.attrs.get("axes", node.constant(1) if node.operand(1) else [0])
    return len(node.inputs[0].shape or ()) == 1 and axes is not None and _first_pick(node.inputs[0]) is not None


def masked_reduction(op: Ops, picked: Value, axes: Value | None = None, *, keepdims: int = 1) -> Value:
    """As x[mask].mean()."""
    pick, kind = _first_pick(picked.tensor), op.source.kind
    assert pick is not None
    require(is_float(picked.dtype), "it reduces integers")
    mask = op.value(_mask_behind(pick.inputs[1]))
    values, chosen = _Spreader(op, mask.tensor, op.value(pick.inputs[0])).spread(picked.tensor), mask.cast(bool)
    with op.exact():
        values = op.Where(chosen, values, {"ReduceMax": -np.inf, "ReduceMin": np.inf}.get(kind, 0)).reshape(-1)
        result = op.add(kind.replace("Mean", "Sum"), values, keepdims=keepdims)
        return result / chosen.cast(picked.dtype).reshape(-1).sum(0) if kind == "ReduceMean" else result


def _counts_places(cut: Node, places: gs.Tensor) -> bool:
    start, count = cut.constant(1), cut.inputs[2]
    while (maker := _made_by(count, "Unsqueeze", "Gather", "Cast", "Reshape")) is not None:
        if maker.kind == "Gather" and ((index := maker.constant(1)) is None or index.any()):
            return False
        count = maker.inputs[0]
    shape = _made_by(count, "Shape")
    return bool(shape and shape.inputs[0] is places and start is not None and start.tolist() == [0])


def _in_turn(op: Ops, data: Value, mask: Value, source: Value) -> Value:
    """As torch.masked_scatter."""
    return op.Where(mask.cast(bool), _rows_in_turn(op, mask, source.reshape(-1)), data)


def _rows_in_turn(op: Ops, mask: Value, source: Value) -> Value:
    """Each true element gets the next row. A row is added for the source that is empty."""
    turns = op.CumSum(mask.cast(bool).cast(np.int32).reshape(-1), np.int64(0))
    return op.Gather(source.pad(0, 1, 0), turns.reshape(*mask.sizes()))


def _is_picked(tensor: gs.Tensor) -> bool:
    """Whether its size may follow from a NonZero."""
    pending, seen = [tensor], set()
    while pending:
        if (maker := producer(pending.pop())) and maker not in seen:
            if maker.kind == "NonZero":
                return True
            seen.add(maker)
            pending += maker.inputs[:1] if maker.kind == "ScatterND" else maker.inputs
    return False


class _Spreader:
    """Gives a tensor with a row for each picked element a row for every element."""

    def __init__(self, op: Ops, mask: gs.Tensor, data: Value) -> None:
        self._op, self._mask, self._data = op, mask, data
        self._known: dict[str, Value] = {}

    def spread(self, tensor: gs.Tensor) -> Value:
        if tensor.name not in self._known:
            self._known[tensor.name] = self._spread(tensor) if _is_picked(tensor) else self._op.value(tensor)
        return self._known[tensor.name]

    def _spread(self, tensor: gs.Tensor) -> Value:
        op, node = self._op, tensor.inputs[0]
        if node.kind == "GatherND" and (mask := _mask_behind(node.inputs[1])) and not _is_picked(node.inputs[0]):
            require(_same(_plain(mask), _plain(self._mask)), "it reads through one mask and writes through another")
            whole, chosen = op.value(node.inputs[0]), op.value(mask)
            alike = (
                whole.rank == self._data.rank
                and whole.tensor.shape[: chosen.rank] == self._data.tensor.shape[: chosen.rank]
            )
            require(alike, "it reads a tensor of another shape than it writes")
            # The rest is thrown away, and must not give NaN or set a range first.
            return op.Where(chosen.cast(bool).trailing(whole.rank - chosen.rank), whole, 1)
        if node.kind == "Expand" or (node.kind == "Reshape" and _made_by(node.inputs[0], "Expand")):
            return self.spread(node.inputs[0])
        if node.kind == "ConstantOfShape":
            return op.ConstantOfShape([1], **node.attrs)
        others = [op.value(each) for each in node.inputs if each.name and not _is_picked(each)]
        if node.kind in POINTWISE and all(_is_one_row(each, op.value(tensor)) for each in others):
            return op.add(node.kind, *(self.spread(each) if each.name else None for each in node.inputs), **node.attrs)
        if node.kind == "MatMul" and op.value(tensor).rank > 1 and others and others[0].tensor is node.inputs[1]:
            return self.spread(node.inputs[0]) @ others[0]
        if (
            node.kind == "Gemm"
            and not node.attrs.get("transA")
            and len(others) == len(node.inputs) - 1
            and _is_picked(node.inputs[0])
        ):
            rows = self.spread(node.inputs[0])
            flat = op.Gemm(rows.reshape(-1, rows.size(-1)), *others, **node.attrs)
            return flat.reshape(*rows.sizes()[:-1], flat.size(1))
        raise DeclinedError(f"{node.name!r} ({node.kind}) works across the elements that its mask picks")


def _is_one_row(operand: Value, result: Value) -> bool:
    return operand.rank == 0 or operand.size(0) == 1 or operand.rank < result.rank


def _plain(mask: gs.Tensor) -> gs.Tensor:
    """Without the steps by which PyTorch brings a mask to the data's shape."""
    while maker := _made_by(mask, "Expand", "Unsqueeze", "Identity", "Cast"):
        axes = maker.constant(1) if maker.kind == "Unsqueeze" else None
        trailing = (
            axes is not None
            and maker.inputs[0].shape is not None
            and (axes % len(mask.shape)).min() >= len(maker.inputs[0].shape)
        )
        if (maker.kind == "Unsqueeze" and not trailing) or (maker.kind == "Cast" and mask.dtype != bool):
            break
        mask = maker.inputs[0]
    return mask


def _same(one: gs.Tensor, other: gs.Tensor, depth: int = _DEEPEST_COMPARISON) -> bool:
    """Exporters compute a mask again for each use."""
    if one is other or not (one.name or other.name):
        return True
    if isinstance(one, gs.Constant) and isinstance(other, gs.Constant):
        return np.array_equal(one.values, other.values)
    first, second = _made_by(one, *POINTWISE, "And", "Or", "IsNaN", "IsInf"), producer(other)
    if not (
        depth
        and first
        and second
        and (first.kind, first.attrs, len(first.inputs)) == (second.kind, second.attrs, len(second.inputs))
    ):
        return False
    return all(_same(*pair, depth - 1) for pair in zip(first.inputs, second.inputs, strict=True))


def compress(op: Ops, x: Value, mask: Value, *, axis: int | None = None) -> Value:
    chosen = np.flatnonzero(mask.values("condition")).astype(INT64)
    return op.Gather(x.reshape(-1), chosen) if axis is None else op.Gather(x, chosen, axis=axis)
