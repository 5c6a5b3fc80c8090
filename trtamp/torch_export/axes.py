"""Which axes of a module's inputs are dynamic, and which of the samples show the most of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from trtamp.artifacts.shapes import Profile
from trtamp.data.batch_layout import Feed
from trtamp.data.catalog import evenly
from trtamp.data.profiles import DEFAULT_BATCHES, resized
from trtamp.data.samples import Samples
from trtamp.errors import InputError
from trtamp.torch_export.inputs import BATCH, batched_columns, feed_of

Axis = tuple[str, int]

_SHAPES_TRIED, _SAMPLES_TRIED = 4, 4


def dynamic_axes(sets: Mapping[str, Samples], profiles: Sequence[Profile]) -> dict[Axis, str]:
    """The batch axis, and each whose size varies in the data or the profiles. Those that vary together share a name."""
    tables = [table for samples in sets.values() for table in samples.tables]
    axes, symbols = {}, dict[object, str]()
    for columns in zip(*(table.columns for table in tables), strict=True):
        name, seen = columns[0].variable.name, [each.shape for each in columns]
        spans = [profile[name] for profile in profiles if name in profile]
        asked = [shape for span in spans for shape in (span.min, span.max)]
        if len({len(shape) for shape in (*seen, *asked)}) > 1:
            raise InputError(f"The data and the shapes give {name!r} different numbers of axes. Make them agree.")
        for axis, sizes in enumerate(zip(*seen, strict=True)):
            is_padded = axis == 1 and any(table.mask for table in tables)
            if axis == 0 and all(name in batched_columns(table) for table in tables):
                axes[name, axis] = BATCH
            elif is_padded or len({*sizes, *(shape[axis] for shape in asked)}) > 1:
                # Equal sizes that never change, such as a square image's, do not show that two axes are tied.
                key = sizes if is_padded or len(set(sizes)) > 1 else (name, axis)
                axes[name, axis] = symbols.setdefault(key, f"{name}_dim{axis}")
    return axes


def trial_feeds(sets: Mapping[str, Samples]) -> list[Feed]:
    """Single samples from the largest shape down to the smallest, and a batch of several."""
    tables = [table for samples in sets.values() for table in samples.tables]
    by_shape = {tuple(each.shape for each in table.columns): table for table in tables}
    ordered = [by_shape[key] for key in sorted(by_shape, key=lambda shapes: -sum(map(math.prod, shapes)))]
    chosen = [*(ordered[index] for index in evenly(len(ordered) - 1, _SHAPES_TRIED - 1)), ordered[-1]]
    count = max(1, _SAMPLES_TRIED // len(chosen))
    feeds = [feed_of(table, [unit]) for table in chosen for unit in evenly(table.units, count)]
    if chosen[-1].joins and all(each.joins for each in sets.values()):
        feeds.append(feed_of(chosen[-1], list(evenly(chosen[-1].units, 3))))
    return feeds


def edge_feeds(
    feeds: Sequence[Feed], axes: Mapping[Axis, str], profiles: Sequence[Profile], bounds: Collection[int]
) -> Iterator[Feed]:
    """Sizes that the engine may take and the data may lack, at which the module may do something else.

    `bounds` lie just outside the ranges that the exporter assumed. It also assumes that no size is 1.
    """
    small = min(feeds, key=lambda feed: sum(each.size for each in feed.values()))
    for symbol in dict.fromkeys(axes.values()):
        tied = [axis for axis in axes if axes[axis] == symbol]
        name, axis = tied[0]
        asked = [profile[name].max[axis] for profile in profiles if name in profile]
        most = max(*asked, *(feed[name].shape[axis] for feed in feeds), DEFAULT_BATCHES[-1] * (symbol == BATCH))
        own = small[name].shape[axis]
        for size in sorted(each for each in {1, own + 1, own + 2, *bounds} - {own} if 0 < each <= most):
            yield resized(small, dict.fromkeys(tied, size))
