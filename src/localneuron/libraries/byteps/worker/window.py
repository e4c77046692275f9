"""Priority and credit, free of I/O: which of a worker's waiting parts is sent next."""

import heapq
from typing import Generic, TypeVar

from localneuron import differences

differences.Harmless(
    "Credit returns with the pull, and a part that other workers wait for needs none.",
    "real library",
)

T = TypeVar("T")


class Window(Generic[T]):
    """Parts leave by priority, then by key, while the bytes in flight stay within the credit."""

    def __init__(self, credit_bytes: int) -> None:
        self._credit = credit_bytes
        self._waiting: dict[int, tuple[int, int, T]] = {}
        self._order: list[tuple[int, int, int]] = []
        self._wanted: dict[int, int] = {}
        self._urgent: list[int] = []

    def add(self, key: int, round: int, priority: int, nbytes: int, part: T) -> None:
        self._waiting[key] = round, nbytes, part
        heapq.heappush(self._order, (-priority, key, round))
        if self._wanted.pop(key, None) == round:
            self._urgent.append(key)

    def want(self, key: int, round: int) -> None:
        """Other workers wait for this part, so it goes as soon as it is here, whatever the credit."""
        if self._holds(key, round):
            self._urgent.append(key)
        else:
            self._wanted[key] = round

    def release(self, nbytes: int) -> None:
        self._credit += nbytes

    def take(self) -> T | None:
        while self._urgent:
            if (key := self._urgent.pop()) in self._waiting:
                return self._admit(key)
        while self._order and not self._holds(*self._order[0][1:]):
            heapq.heappop(self._order)  # It went out of turn.
        if self._order and self._waiting[self._order[0][1]][1] <= self._credit:
            return self._admit(heapq.heappop(self._order)[1])
        return None

    def _holds(self, key: int, round: int) -> bool:
        return key in self._waiting and self._waiting[key][0] == round

    def _admit(self, key: int) -> T:
        _, nbytes, part = self._waiting.pop(key)
        self._credit -= nbytes
        return part
