"""Times an open Engine on one feed."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from trtamp.artifacts.document import Record
from trtamp.errors import InputError
from trtamp.runtime.stream_slot import CALLS_BEFORE_A_GRAPH
from trtamp.serving.engine import MOST_CONTEXTS, Engine

LEAST_CALLS = 5
MOST_SECONDS = 3600
_WARM_UP_SHARE = 0.2


class Timing(Record):
    """Wall-clock time as the caller sees it, which includes waiting for a free context."""

    calls: int
    calls_per_second: float
    mean_ms: float
    min_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float


def check_timing(seconds: float, concurrency: int) -> None:
    if not 0 < seconds <= MOST_SECONDS:
        raise InputError(f"--seconds is {seconds}. Give a time above 0, up to {MOST_SECONDS}.")
    if not 1 <= concurrency <= MOST_CONTEXTS:
        raise InputError(f"--concurrency is {concurrency}. Give a number from 1 to {MOST_CONTEXTS}.")


def time_engine(
    engine: Engine, feed: Mapping[str, Any], *, seconds: float = 1.0, concurrency: int = 1, transfers: bool = True
) -> Timing:
    """`concurrency` threads call the engine without pause, for `seconds` and at least five times each.

    A warm-up comes first. Without `transfers`, inputs and outputs stay on the GPU, and each thread needs a context.
    """
    check_timing(seconds, concurrency)
    if not transfers and concurrency > engine.contexts:
        raise InputError(f"Timing without transfers needs a context for each thread. Pass contexts={concurrency}.")
    warm, stop = threading.Barrier(concurrency), threading.Event()

    def work(call: Callable[[], object]) -> array[float]:
        try:
            _repeat(call, seconds * _WARM_UP_SHARE, 1 if engine.simulated else CALLS_BEFORE_A_GRAPH + 1, stop)
        except BaseException:
            stop.set()
            raise
        finally:
            warm.wait()
        return _repeat(call, seconds, LEAST_CALLS, stop)

    with ExitStack() as stack:
        calls = [
            partial(engine.infer, feed) if transfers else stack.enter_context(engine.resident(feed))
            for _ in range(concurrency)
        ]
        threads = stack.enter_context(ThreadPoolExecutor(concurrency))
        stack.callback(warm.abort)
        stack.callback(stop.set)
        ticks = list(threads.map(work, calls))
    took = np.concatenate([np.diff(each) for each in ticks]) * 1e3
    p50, p90, p99 = np.percentile(took, (50, 90, 99)).tolist()
    span = max(each[-1] for each in ticks) - min(each[0] for each in ticks)
    return Timing(
        calls=len(took),
        calls_per_second=len(took) / span,
        mean_ms=took.mean(),
        min_ms=took.min(),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
    )


def _repeat(call: Callable[[], object], seconds: float, least: int, stop: threading.Event) -> array[float]:
    """The time before the first call, and after each."""
    ticks = array("d", [time.perf_counter()])
    end = ticks[0] + seconds
    while (ticks[-1] < end or len(ticks) <= least) and not stop.is_set():
        call()
        ticks.append(time.perf_counter())
    return ticks
