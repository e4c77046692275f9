"""`xu`, and the other small helpers that training scripts borrow from torch-xla."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import repeat
from typing import Any

from localneuron.frontends.torch.training import nested


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    text = os.environ.get(name)
    if text is None:
        return defval
    if type is bool:
        return text == "true" or (text != "false" and bool(int(text)))
    return type(text)


def get_free_tcp_ports(count: int = 1) -> list[int]:
    with ExitStack() as held:  # Each stays bound until all are known, so that no two are equal.
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def as_list(t: Any) -> Any:
    return t if isinstance(t, list | tuple) else [t]


def eprint(*args: Any, **kwargs: Any) -> None:
    print(*args, file=sys.stderr, **kwargs)


def for_each_instance_rewrite(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]) -> Any:
    return nested.replace(value, select_fn, lambda selected: [fn(each) for each in selected])


def for_each_instance(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]) -> None:
    for each in nested.search(value, select_fn)[0]:
        fn(each)


class SampleGenerator:
    """A loader that gives the same batch `sample_count` times."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data, self._sample_count = data, sample_count

    def __iter__(self) -> Iterator[Any]:
        return repeat(self._data, self._sample_count)

    def __len__(self) -> int:
        return self._sample_count


class RateTracker:
    """Samples a second, by the host's clock."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smooth_factor = 0.4 if smooth_factor is None else smooth_factor
        self._started = self._last_read = time.perf_counter()
        self._total = self._unread = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count
        self._unread += count

    def rate(self) -> float:
        """Since the last call, blended with the rate before."""
        now = time.perf_counter()
        latest = self._unread / max(now - self._last_read, 1e-9)
        before = latest if self._rate is None else self._rate
        self._rate = self._smooth_factor * before + (1 - self._smooth_factor) * latest
        self._last_read, self._unread = now, 0.0
        return self._rate

    def global_rate(self) -> float:
        return self._total / max(time.perf_counter() - self._started, 1e-9)
