"""Times the stages of a job, and shows them on a terminal when asked to."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], object]


class Progress:
    def __init__(self, show: bool = False) -> None:
        self.show = show
        self.seconds: dict[str, float] = {}

    @classmethod
    def of(cls, progress: bool | Progress) -> Progress:
        return progress if isinstance(progress, Progress) else cls(progress)

    @contextmanager
    def stage(self, name: str, total: int | None = None, unit: str = "sample") -> Iterator[Advance]:
        """Run one stage. The caller reports finished work through the function that it is given."""
        start = time.perf_counter()
        try:
            if not self.show:
                yield lambda count: None
                return
            from tqdm import tqdm

            layout = None if total else "{desc}: {elapsed}"
            with tqdm(desc=name, total=total, unit=unit, bar_format=layout, leave=False, miniters=0) as bar:
                yield bar.update
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start, 3)
