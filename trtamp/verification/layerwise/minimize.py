"""Finds a small set of nodes whose fallback is enough, in few trials."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

Suffices = Callable[[frozenset[str]], bool]


def pruned(groups: Sequence[Sequence[str]], suffices: Suffices, trials: int) -> frozenset[str]:
    """Drop what is not needed from groups that together suffice, by halving. Earlier groups get the first trials."""
    needed = frozenset(name for group in groups for name in group)
    pending = deque(group for group in groups if group)
    while pending and trials:
        group = pending.popleft()
        trials -= 1
        if suffices(needed.difference(group)):
            needed = needed.difference(group)
        elif len(group) > 1:
            pending += [group[: len(group) // 2], group[len(group) // 2 :]]
    return needed
