"""A least-recently-used cache bounded by item count and total size."""

from collections.abc import Callable, Hashable
from itertools import accumulate


class LRUCache[T]:
    """The entry list is replaced atomically, so neither threads nor forks need a lock."""

    def __init__(self, max_items: int, max_size: int) -> None:
        self._max_items, self._max_size = max_items, max_size
        self._entries: list[tuple[Hashable, int, T]] = []

    def get(self, key: Hashable, size: int, build: Callable[[], T]) -> T:
        if size > self._max_size:
            return build()
        matches = [value for entry_key, _, value in self._entries if entry_key == key]
        value = matches[0] if matches else build()
        entries = [(key, size, value), *(entry for entry in self._entries if entry[0] != key)][: self._max_items]
        totals = accumulate(entry[1] for entry in entries)
        self._entries = [entry for entry, total in zip(entries, totals, strict=True) if total <= self._max_size]
        return value

    def clear(self) -> None:
        self._entries = []
