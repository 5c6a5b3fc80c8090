"""Lines up outputs that another program saved with trtamp's own batches of the same data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from trtamp.data.batch_layout import Feed
from trtamp.data.samples import Samples
from trtamp.errors import InputError
from trtamp.numerics import FP32, amp_cast


def batch_by_batch(iterations: Sequence[Feed], samples: Samples) -> Iterator[Feed]:
    """`iterations` has the outputs of each call on the whole data, in order."""
    total, read_through = int(samples.sizes.sum()), samples.catalog.total is not None
    total = samples.catalog.total or total
    lengths = [{len(each) if each.ndim else 0 for each in outputs.values()} for outputs in iterations]
    ends = np.cumsum([max(each, default=0) for each in lengths])
    by_rows = all(len(each) == 1 for each in lengths) and (ends[-1] == total or (ends[-1] > total and not read_through))
    per_call = int(samples.sizes[0])
    if not by_rows and len(iterations) != -(-total // per_call):
        raise InputError(
            f"The saved outputs have {len(iterations)} iterations with {ends[-1]} rows, and the data has {total} "
            "samples. Give as --data the inputs that Polygraphy saved in the same run."
        )
    for batch in samples:
        if by_rows:
            calls = np.searchsorted(ends, batch.positions, side="right")
            rows = [
                {name: each[position - ends[call] :][:1] for name, each in iterations[call].items()}
                for call, position in zip(calls, batch.positions, strict=True)
            ]
        else:
            rows = [iterations[call] for call in dict.fromkeys(batch.positions // per_call)]
        try:
            joined = {name: np.concatenate([each[name] for each in rows]) for name in rows[0]} if rows[1:] else rows[0]
        except (KeyError, ValueError) as error:
            raise InputError(
                "The saved outputs change their names or shapes where the data does not. Check both paths."
            ) from error
        yield {name: amp_cast(each, FP32) for name, each in joined.items()}
