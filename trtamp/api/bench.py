"""`trtamp.bench`: latency and throughput of one or more engines."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from trtamp.config import configurable
from trtamp.data.batch_layout import Feed, batched_inputs
from trtamp.data.pixels import read_for
from trtamp.data.profiles import with_batch
from trtamp.errors import InputError
from trtamp.files import PathLike
from trtamp.options import DataOptions, RunOptions
from trtamp.progress import Progress
from trtamp.serving.batching import batch_range, variables
from trtamp.serving.bundle import Bundle
from trtamp.serving.engine import Engine
from trtamp.serving.timing import check_timing, time_engine

MOST_BATCH = 2**16


@configurable(RunOptions)
def bench(
    paths: PathLike | Iterable[PathLike],
    *,
    batch: int | Iterable[int] = (),
    concurrency: int | Iterable[int] = (1, 2),
    seconds: float = 1.0,
    progress: bool | Progress = False,
    **options: Any,
) -> dict[str, Any]:
    """Time each engine at each batch size and concurrency, with and without transfers.

    The batch sizes default to the min, opt and max of the first engine's profiles. The inputs are noise, or the first
    sample of `data`. Each row's `speedup` is its throughput over the first engine's in the same case. `options` are
    `DataOptions`, and `Engine`'s.
    """
    reading = DataOptions.take(options)
    bundles = list(map(Bundle.open, [paths] if isinstance(paths, str | os.PathLike) else paths))
    sizes, threads = _numbers(batch), _numbers(concurrency)
    if not (bundles and threads):
        raise InputError("There is nothing to time. Give at least one engine and one --concurrency.")
    for count in threads:
        check_timing(seconds, count)
    if wrong := [size for size in sizes if not 1 <= size <= MOST_BATCH]:
        raise InputError(f"--batch is {wrong[0]}. Give a number from 1 to {MOST_BATCH}.")
    if not options.get("simulate"):
        options = {"contexts": max(threads), "eager": True} | options
    stages, engines, rows = Progress.of(progress), [], []
    baseline: dict[tuple[object, ...], float] = {}
    sample, specs = None, None
    for bundle in bundles:
        with Engine(bundle.path, **options) as engine:
            engines.append({"path": str(bundle.path), "runs_on": engine.runs_on, "simulated": engine.simulated})
            if reading.data is not None and engine.inputs != specs:  # an iterable may not come twice
                specs = engine.inputs
                pipeline = bundle.manifest.pipeline if bundle.manifest else None
                sample = read_for(pipeline, reading.data, variables(specs), reading.samples or 1, reading).one()
            feeds = _feeds(engine, sizes, sample)
            sizes = [size for size in feeds if size]
            cases = [
                (size, count, transfers)
                for size, count, transfers in itertools.product(feeds, threads, (True, False))
                if transfers or not (engine.simulated or count > engine.contexts)
            ]
            with stages.stage(f"time {bundle.path}", len(cases), "case") as advance:
                for size, count, transfers in cases:
                    timing = time_engine(engine, feeds[size], seconds=seconds, concurrency=count, transfers=transfers)
                    shapes = {name: list(array.shape) for name, array in feeds[size].items()}
                    rate = timing.calls_per_second * (size or _fixed_batch(feeds[size]))
                    first = baseline.setdefault((size, count, transfers), rate)
                    case = {"batch": size or _fixed_batch(feeds[size]), "concurrency": count, "transfers": transfers}
                    rates = {"samples_per_second": rate, "speedup": rate / first}
                    rows.append({"path": str(bundle.path), **case, "shapes": shapes, **timing.as_json(), **rates})
                    advance(1)
    return {"engines": engines, "rows": rows}


def _numbers(given: int | Iterable[int]) -> list[int]:
    return [given] if isinstance(given, int) else list(dict.fromkeys(given))


def _feeds(engine: Engine, sizes: Sequence[int], sample: Feed | None) -> dict[int | None, Feed]:
    """By batch size. The one feed of an engine that has no free batch axis stands under None."""
    batched = batched_inputs(variables(engine.inputs))
    if not batched:
        feed = sample or engine.example(seed=0)
        if wrong := set(sizes) - {_fixed_batch(feed)}:
            raise InputError(
                f"'{engine.path}' has no free batch axis, so it takes no batch of {min(wrong)}. Drop --batch."
            )
        return {sizes[0] if sizes else None: feed}
    ranges = [batch_range(profile, batched) for profile in engine.profiles]
    usual = {profile[name].opt[0] for profile in engine.profiles for name in batched & profile.keys()}
    ends = {size for each in ranges for size in (*each[:1], *each[-1:], *filter(each.__contains__, usual)) if size}
    feeds: dict[int | None, Feed] = {}
    for size in sizes or sorted(ends) or [1]:
        holding = [index for index, each in enumerate(ranges) if size in each]
        if any(ranges) and not holding:
            taken = " or ".join(f"{each[0]} to {each[-1]}" for each in ranges if each)
            raise InputError(f"'{engine.path}' takes batches of {taken}, and not {size}. Choose others with --batch.")
        feeds[size] = with_batch(sample or engine.example(min(holding, default=0), seed=0), batched, size)
    return feeds


def _fixed_batch(feed: Feed) -> int:
    return next((max(1, len(array)) for array in feed.values() if array.ndim > 1), 1)
