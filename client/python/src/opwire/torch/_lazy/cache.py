"""A bounded cache."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Drops the least recently used entry past `capacity`. Not thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, T] = {}

    def get_or_build(self, key: Hashable, build: Callable[[], T]) -> T:
        entry = self._entries.pop(key, None)
        if entry is None:
            entry = build()
            if len(self._entries) >= self._capacity:
                del self._entries[next(iter(self._entries))]
        self._entries[key] = entry
        return entry
