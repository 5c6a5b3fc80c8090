"""Finds a module's inputs. It declares no types or shapes, so they come from the data and from trying it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from trtamp.data.batch_layout import Feed, Table, lay_out
from trtamp.data.catalog import LABEL_NAMES
from trtamp.data.profiles import with_batch
from trtamp.data.readers.audio_transforms import preset_of
from trtamp.data.readers.first_item import first_item
from trtamp.data.readers.iterables import Arrays, as_arrays
from trtamp.errors import InputError, listed
from trtamp.graph.model import Variable
from trtamp.lazy_arrays import LazyArray
from trtamp.numerics import FP32, is_float
from trtamp.options import DataOptions
from trtamp.torch_export.calls import Flat, Forward, ModuleFails
from trtamp.torch_export.check import LEAST_DB, sqnr

BATCH = "batch"


def find_inputs(module: torch.nn.Module, data: Any, options: DataOptions) -> tuple[list[Variable], Any]:
    """What to read the data for. Also returns the data, since looking at an iterator takes its first item."""
    forward = Forward(module)
    first, data = first_item(data, forward.names)
    if first is None:
        return _decoded_inputs(module, forward, options), data
    item, is_whole = first
    names = _names(item, forward)
    arrays = item if _is_stored(item) else as_arrays(item, [Variable(name) for name in names])
    named = arrays if isinstance(arrays, Mapping) else {names[0]: arrays}
    named = {names[0]: named["arr_0"]} if list(named) == ["arr_0"] else named
    types = {name: FP32 if is_float(named[name].dtype) else named[name].dtype.newbyteorder("=") for name in names}
    batches = [Variable(name, types[name], None) for name in names]
    singles = [Variable(name, types[name], [BATCH, *[None] * len(named[name].shape)]) for name in names]
    if is_whole or (isinstance(data, torch.utils.data.DataLoader) and data.batch_sampler is not None):
        return batches, data
    is_dataset = isinstance(data, torch.utils.data.Dataset) and not isinstance(data, torch.utils.data.IterableDataset)
    choices = [singles, batches] if is_dataset else [batches, singles]
    return max(choices, key=lambda inputs: _fitness(Flat(module, names), named, inputs)), data


def feed_of(table: Table, units: Sequence[int]) -> Feed:
    """One call. It has only the first of the units if they cannot be joined."""
    _, block = next(table.blocks(np.array(units), len(units) if table.joins else 1))
    return table.feed(block)


def _fitness(flat: Flat, arrays: Arrays, inputs: Sequence[Variable]) -> int:
    """An item may be a batch or one sample, and many layers take either. Only real samples leave each other alone."""
    table, passed = lay_out(inputs, arrays, "The first item of the data", one_feed=True), 0
    if not table.units:
        return 0
    with suppress(ModuleFails):
        last = min(1, table.units - 1)
        alone, passed = flat.run(feed_of(table, [last])), 1
        pair, passed = flat.run(with_batch(feed_of(table, sorted({0, last})), batched_columns(table), 2)), 2
        rows = [(each, pair[name][1:]) for name, each in alone.items() if name in pair and each.shape[:1] == (1,)]
        passed += all(one.shape == other.shape and sqnr(one, other) >= LEAST_DB for one, other in rows)
    return passed


def batched_columns(table: Table) -> set[str]:
    return {each.variable.name for each in table.columns if table.joins and each.rows}


def _is_stored(item: Any) -> bool:
    return all(isinstance(each, LazyArray) for each in (item.values() if isinstance(item, Mapping) else [item]))


def _names(item: Any, forward: Forward) -> list[str]:
    if isinstance(item, list | tuple) and item and isinstance(item[0], Mapping):
        item = item[0]
    if isinstance(item, list | tuple):
        return forward.first(_positional_count(item, forward))
    if not isinstance(item, Mapping) or list(item) == ["arr_0"]:
        return forward.first(1)
    # Transformers' models take labels too, and would return a loss.
    keys = [key for key in item if key in forward.required or key not in LABEL_NAMES]
    known = [name for name in forward.names if name in keys]
    arrays = [key for key in keys if isinstance(item[key], LazyArray) or hasattr(item[key], "__array__")]
    if known and set(forward.required) <= set(known):
        return known
    if arrays and not known and len(forward.required) < 2:
        return arrays
    raise InputError(
        f"The data has {listed(item) or 'no arrays'}, and the module's forward takes {listed(forward.names)}. Name "
        "each array after its parameter."
    )


def _positional_count(item: Sequence[Any], forward: Forward) -> int:
    """Past the parameters that need a value, one whole number for each sample is taken for a label."""
    least = max(1, len(forward.required))
    last = item[-1] if item else None
    is_label = isinstance(last, int | np.integer) or (
        getattr(last, "ndim", 2) < 2 and not torch.as_tensor(last).is_floating_point()
    )
    count = max(least, len(item) - is_label)
    return count if forward.takes_more else min(count, max(least, len(forward.names)))


def _decoded_inputs(module: torch.nn.Module, forward: Forward, options: DataOptions) -> list[Variable]:
    """For images, audio and text."""
    if options.tokenizer is not None:
        names = forward.required or (["input_ids"] if "input_ids" in forward.names else forward.first(1))
        # GPT-2 takes token types too, but has no table for them and would look them up as words.
        has_types = any("token_type" in name for name, _ in module.named_modules())
        usual = {"attention_mask", "mask", *["token_type_ids"] * has_types}.difference(names)
        names = [*names, *(name for name in forward.names if name in usual)]
        return [Variable(name, np.dtype(np.int64), [BATCH, None]) for name in names]
    layer = next((each for each in module.modules() if isinstance(each, torch.nn.Conv1d | torch.nn.Conv2d)), None)
    channels = getattr(layer, "in_channels", None)
    name, *others = forward.required or forward.first(1)
    shape: list[Any] | None = None
    if preset := preset_of(options.preprocess):
        shape = [BATCH, channels if isinstance(layer, torch.nn.Conv1d) else None, None] if preset == "whisper" else None
    elif options.preprocess is not None:
        shape = [BATCH, channels if channels in (1, 3, 4) else 3, None, None]
    counters = [Variable(each, np.dtype(np.int64), None) for each in others]
    return [Variable(name, FP32, shape), *counters]
