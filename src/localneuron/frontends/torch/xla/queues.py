"""`utils.keyd_queue`: bounded queues between threads, which can be closed."""

import itertools
import threading
from collections import Counter
from collections.abc import Hashable
from typing import Any


class QueueBase:
    def __init__(self, maxsize: int = 1024) -> None:
        self._maxsize, self._changed = maxsize, threading.Condition()
        self._items: dict[Hashable, Any] = {}
        self._wanted = Counter[Hashable]()
        self._takes_items = self._may_grow = True

    def max_size(self) -> int:
        return self._maxsize

    def close_write(self) -> None:
        """From now on, `get` gives None where it would wait."""
        with self._changed:
            self._may_grow = False
            self._changed.notify_all()

    def close(self) -> None:
        """As `close_write`, and `put` drops its item."""
        with self._changed:
            self._takes_items = False
            self.close_write()

    def _put(self, key: Hashable, item: Any) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._items) < self._maxsize or self._wanted[key] or not self._takes_items
            )
            if self._takes_items:
                self._items[key] = item
                self._changed.notify_all()

    def _get(self, key: Hashable) -> Any:
        with self._changed:
            self._wanted[key] += 1  # Its writer may then pass a full queue.
            self._changed.notify_all()
            self._changed.wait_for(lambda: key in self._items or not self._may_grow)
            self._wanted -= Counter([key])
            self._changed.notify_all()
            return self._items.pop(key, None)


class KeydQueue(QueueBase):
    def put(self, key: Hashable, item: Any) -> None:
        self._put(key, item)

    def get(self, key: Hashable) -> Any:
        return self._get(key)


class Queue(QueueBase):
    """First in, first out: an item's key is its number."""

    def __init__(self, maxsize: int = 1024) -> None:
        super().__init__(maxsize)
        self._written, self._read = itertools.count(), itertools.count()

    def put(self, item: Any) -> None:
        self._put(next(self._written), item)

    def get(self) -> Any:
        return self._get(next(self._read))
