"""Fetching the next batch at a moment when there is nothing else to do."""

from collections.abc import Iterator
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")


class Lookahead(Generic[T]):
    def __init__(self, items: Iterator[T]) -> None:
        self._items, self._next = items, list[T]()

    def fetch(self) -> None:
        self._next = self._next or list(islice(self._items, 1))

    def __iter__(self) -> Iterator[T]:
        self.fetch()
        while self._next:
            yield self._next.pop()
            self.fetch()
