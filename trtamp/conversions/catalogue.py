"""The conversions that trtamp has."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from trtamp.conversions import batch_size, channel_order, prune_weights, remove_nodes
from trtamp.conversions.conversion import Case, Conversion
from trtamp.errors import InputError, listed, require_choice
from trtamp.graph.edit import WEIGHTED
from trtamp.graph.model import Model
from trtamp.passes.batch_norm import fold_batch_norms
from trtamp.passes.batch_norm_forms import fuse_batch_norms, self_fold_batch_norms, unfuse_batch_norms
from trtamp.passes.batch_norm_forward import fold_batch_norms_forward
from trtamp.passes.context import Context
from trtamp.passes.fold_constants import settle_constants

TWO_OF_FOUR = "2:4"
MAX_BATCH = 2**31 - 1

_CHECKED_BATCH = 5  # stands in for a dynamic or a large one
_MOST_CHECKED = 32

Names = str | Collection[str]


def fold_bn(before: bool = True, after: bool = True) -> Conversion:
    """Fold each BatchNormalization into the layer `before` it, or else into the one `after` it."""

    def edit(model: Model, spare: Container[str]) -> int:
        unfuse_batch_norms(model)
        settle_constants(model, Context())
        folded = fold_batch_norms(model, Context(spare=spare)) if before else 0
        while after and (more := fold_batch_norms_forward(model, Context(spare=spare))):  # one may uncover another
            folded += more
        return folded

    return Conversion("fold BatchNormalization", edit, operator="BatchNormalization")


def self_fold_bn() -> Conversion:
    """Spell each BatchNormalization as a Mul and an Add."""

    def edit(model: Model, spare: Container[str]) -> int:
        unfuse_batch_norms(model)
        settle_constants(model, Context())
        return self_fold_batch_norms(model, Context(spare=spare))

    return Conversion("self-fold BatchNormalization", edit, operator="BatchNormalization")


def fuse_bn() -> Conversion:
    """Make Relu(BatchNormalization(x) + z), with z optional, one node."""
    return Conversion("fuse BatchNormalization", fuse_batch_norms)


def unfuse_bn() -> Conversion:
    return Conversion("unfuse BatchNormalization", unfuse_batch_norms)


def to_test_mode() -> Conversion:
    """BatchNormalization uses its stored statistics, and Dropout goes."""
    return Conversion("switch to test mode", remove_nodes.switch_to_test_mode, keeps_values=False)


def remove(operators: Names) -> Conversion:
    """Bypass every node of these operators."""
    names = _as_tuple(operators)
    return Conversion(f"remove {', '.join(names)}", partial(remove_nodes.remove_operators, operators=names), False)


def channels_last(names: Names = ()) -> Conversion:
    """Take and give images as NHWC. `names` are the inputs and outputs to change; by default, those that are images."""
    return _layout(True, _as_tuple(names))


def channels_first(names: Names = ()) -> Conversion:
    """The reverse of `channels_last`."""
    return _layout(False, _as_tuple(names))


def rebatch(batch: int | str) -> Conversion:
    """`batch` is a size, or the name of a dynamic axis. "dynamic" and -1 both name it "batch"."""
    text = str(batch).strip() if isinstance(batch, str | numbers.Integral) and not isinstance(batch, bool) else ""
    size: int | str
    if text.isascii() and text.isdigit() and len(text) < 12 and 0 < int(text) <= MAX_BATCH:
        size = int(text)
    elif text == "-1" or text.isidentifier():
        size = "batch" if text.lower() in ("-1", "dynamic") else text
    else:
        raise InputError(f"Cannot read --batch {batch!r}. Give a size from 1 to {MAX_BATCH}, or 'dynamic'.")
    edit = partial(batch_size.rebatch, batch=size)
    conversion = Conversion(f"change the batch to {size!r}", edit, adapt=_rebatched)
    return replace(conversion, miniature=replace(conversion, edit=partial(edit, batch=_CHECKED_BATCH)))


def prune(threshold: float | str, operators: Names = ()) -> Conversion:
    """Zero each output channel whose squared weights sum to at most `threshold`; or, with "2:4", two in four."""
    kinds = _as_tuple(operators) or WEIGHTED
    for kind in kinds:
        require_choice("operator to prune", kind, WEIGHTED)
    if str(threshold).strip() == TWO_OF_FOUR:
        return Conversion(
            "prune layers to 2:4", _on_weights(partial(prune_weights.prune_two_of_four, operators=kinds)), False
        )
    try:
        limit = float(threshold)
    except (TypeError, ValueError):
        limit = math.nan
    if not 0 <= limit < math.inf:
        raise InputError(f"Cannot read --prune {threshold!r}. Give a threshold of zero or more, or {TWO_OF_FOUR}.")
    edit = partial(prune_weights.prune_channels, threshold=limit, operators=kinds)
    return Conversion("prune channels", _on_weights(edit), keeps_values=False)


def _as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _on_weights(edit: Callable[[Model], int]) -> Callable[[Model], int]:
    def settled(model: Model) -> int:
        settle_constants(model, Context())
        return edit(model)

    return settled


def _layout(last: bool, names: Collection[str]) -> Conversion:
    def adapt(before: Model, after: Model, cases: Sequence[Case]) -> list[Case]:
        moved = channel_order.images_to_move(before, last, names)

        def turned(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            orders = {name: channel_order.permutation(arrays[name].ndim, last) for name in moved if name in arrays}
            return {**arrays, **{name: arrays[name].transpose(order).copy() for name, order in orders.items()}}

        return [Case(turned(each.feed), turned(each.outputs)) for each in cases]

    edit = partial(channel_order.move_channels, last=last, names=names)
    return Conversion(f"put channels {'last' if last else 'first'}", edit, adapt=adapt)


def _rebatched(before: Model, after: Model, cases: Sequence[Case]) -> list[Case]:
    """Samples must not affect each other, so a new batch of them gives the outputs that each gave before."""
    names, new = [each.name for each in batch_size.batched(before)], batch_size.batched(after)[0].shape[0]
    count, first = new if isinstance(new, int) else _CHECKED_BATCH, cases[0]
    if count > _MOST_CHECKED:
        return []
    alike = [each for each in cases if _differ_only_in(names, first, each)]
    old = len(first.feed[names[0]])
    if len({len(first.feed[name]) for name in names}) > 1:
        raise InputError(f"The inputs {listed(names)} do not share a batch axis. Give their first axes distinct names.")
    rows = np.arange(count) % (old * len(alike))
    feed = {name: np.concatenate([each.feed[name] for each in alike])[rows] for name in names}
    outputs = {}
    for name, shape in ((each.name, each.shape or [None]) for each in after.outputs if each.name in first.outputs):
        axes = [axis for axis, size in enumerate(shape) if size == new] + [0] * (not isinstance(shape[0], int))
        if axes := [axis for axis in axes if first.outputs[name].shape[axis : axis + 1] == (old,)]:
            outputs[name] = np.concatenate([each.outputs[name] for each in alike], axes[0]).take(rows, axes[0])
    return [Case({**first.feed, **feed}, outputs)]


def _differ_only_in(names: Collection[str], first: Case, other: Case) -> bool:
    """In the values of these inputs, and of the outputs."""
    pairs = zip(
        (*first.feed.values(), *first.outputs.values()), (*other.feed.values(), *other.outputs.values()), strict=True
    )
    shared = (np.array_equal(each, other.feed[name]) for name, each in first.feed.items() if name not in names)
    return all(a.shape == b.shape for a, b in pairs) and all(shared)
