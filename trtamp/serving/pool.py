"""Lends a fixed set of execution contexts to any number of threads, in order of arrival."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from queue import SimpleQueue

from trtamp.errors import InputError

CLOSED = "The engine is closed. Open it again, or keep it open for as long as calls may come."


class Pool[Item]:
    def __init__(self, items: Iterable[Item]) -> None:
        self._idle = list(items)
        self._keys: list[object] = [None] * len(self._idle)
        self.size = len(self._idle)
        self._waiting: deque[SimpleQueue[Item]] = deque()
        self._lock = threading.Lock()
        self._closed = False

    def take(self, key: object = None) -> Item:
        """The item last used for `key`, whose graph may still serve, or else the one that has been idle longest."""
        with self._lock:
            if self._closed:
                raise InputError(CLOSED)
            if self._idle:
                index = self._keys.index(key) if key in self._keys else 0
                del self._keys[index]
                return self._idle.pop(index)
            turn: SimpleQueue[Item] = SimpleQueue()
            self._waiting.append(turn)
        try:
            return turn.get()
        except BaseException:  # interrupted
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
            if not turn.empty():
                self.give(turn.get())
            raise

    def give(self, item: Item, key: object = None) -> None:
        """A waiting thread gets it directly. Otherwise the giver could take it again at once, and starve the rest."""
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(item)
            else:
                self._idle.append(item)
                self._keys.append(key)

    def close(self) -> list[Item]:
        """Refuse new calls, wait for those that have come, and hand over the items."""
        with self._lock:
            if self._closed:
                return []
            self._closed = True
            items, self._idle, self._keys = self._idle, [], []
            turn: SimpleQueue[Item] = SimpleQueue()
            self._waiting.extend([turn] * (self.size - len(items)))
        return items + [turn.get() for _ in range(self.size - len(items))]
