"""Spreads work that releases the GIL over the cores."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel[Item, Outcome](
    work: Callable[[Item], Outcome], items: Iterable[Item], workers: int | None = None
) -> Iterator[Outcome]:
    """Map in order. Only a few items are drawn ahead, so that a long stream takes constant memory."""
    workers = workers or core_count()
    pending: deque[Future[Outcome]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
