"""The small helpers of `torch_xla.utils`: `utils`, `keyd_queue` and `checkpoint_tagger`."""

import itertools
import json
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Self

from localneuron.frontends.torch.xla import nested

Printer = Callable[..., Any]


def getenv_as(name: str, type: Callable[[Any], Any], defval: Any = None) -> Any:
    """Read an environment variable as `type`. A `bool` must be written as a number."""
    text = os.environ.get(name)
    return defval if text is None else type(int(text) if type is bool else text)


def check_env_flag(name: str, default: str = "") -> bool:
    text = os.environ.get(name, default)
    return int(text) > 0 if text.isdecimal() else text == "true"


def get_free_tcp_ports(n: int = 1) -> list[int]:
    with ExitStack() as held:  # Each stays bound until all are known, so that no two are equal.
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(n)]
        return [server.getsockname()[1] for server in servers]


def as_list(t: Any) -> Any:
    return t if isinstance(t, list | tuple) else [t]


def list_copy_append(ilist: Iterable[Any], item: Any) -> list[Any]:
    return [*ilist, item]


def flatten_nested_tuple(inputs: Any) -> tuple[Any, ...]:
    if not isinstance(inputs, list | tuple):
        return (inputs,)
    return tuple(leaf for item in inputs for leaf in flatten_nested_tuple(item))


def shape(inputs: Any) -> list[int]:
    """Return the shape of nested lists, which must not be ragged."""
    if not isinstance(inputs, list | tuple):
        return []
    inner = {tuple(shape(item)) for item in inputs}
    if len(inner) > 1:
        raise AssertionError(f"The items differ in shape: {sorted(inner)}")
    return [len(inputs), *next(iter(inner), ())]


def parallel_work(num_workers: int, fn: Callable[..., Any], *args: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(num_workers) as pool:
        return list(pool.map(fn, *args))


def eprint(*args: Any, **kwargs: Any) -> None:
    print(*args, file=sys.stderr, **kwargs)


def null_print(*args: Any, **kwargs: Any) -> None:
    """Print nothing."""


def get_print_fn(debug: Any = None) -> Printer:
    return eprint if (getenv_as("DEBUG", bool) if debug is None else debug) else null_print


class TimedScope:
    """Prints the milliseconds that its block took, unless `set_error` was called."""

    def __init__(self, msg: str = "", printfn: Printer | None = eprint) -> None:
        self._message, self._print, self._error = msg, printfn or get_print_fn(), None

    def __enter__(self) -> "TimedScope":
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: Any) -> None:
        if self._error is None:
            self._print(f"{self._message}{(time.perf_counter() - self._started) * 1e3:.3f}ms")

    def set_error(self, error: Any) -> None:
        self._error = error


def timed(fn: Callable[[], Any], msg: str = "", printfn: Printer | None = eprint) -> Any:
    with TimedScope(msg, printfn):
        return fn()


class Cleaner:
    """Calls `func` when it is freed."""

    def __init__(self, func: Callable[[], Any]) -> None:
        self.func = func
        weakref.finalize(self, func)


class TmpFolder:
    """A temporary folder, `name`, that is removed when this object is freed."""

    def __init__(self) -> None:
        self.name = name = tempfile.mkdtemp()
        self.cleaner = Cleaner(lambda: shutil.rmtree(name, ignore_errors=True))


class LazyProperty:
    def __init__(self, gen_fn: Callable[[], Any]) -> None:
        self._make = gen_fn

    @cached_property
    def value(self) -> Any:
        return self._make()


def for_each_instance_rewrite(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]) -> Any:
    return nested.replace(value, select_fn, lambda selected: [fn(each) for each in selected], simplifies=True)


def for_each_instance(value: Any, select_fn: Callable[[Any], bool], fn: Callable[[Any], Any]) -> None:
    for each in nested.search(value, select_fn)[0]:
        fn(each)


class _Batches:
    """A loader that calls `make` for each batch. Each loop over it starts anew."""

    def __init__(self, make: Callable[[], Any], count: int) -> None:
        self._make, self._count, self._given = make, count, 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "_Batches":
        return _Batches(self._make, self._count)

    def __next__(self) -> Any:
        if self._given >= self._count:
            raise StopIteration
        self._given += 1
        return self._make()

    next = __next__


class SampleGenerator(_Batches):
    """A loader that yields the same batch `sample_count` times."""

    def __init__(self, data: Any, sample_count: int) -> None:
        super().__init__(lambda: data, sample_count)


class FnDataGenerator(_Batches):
    """A loader that yields `count` pairs of `gen_tensor(batch_size, *dims)` and `func` of that."""

    def __init__(
        self,
        func: Callable[[Any], Any],
        batch_size: int,
        gen_tensor: Callable[..., Any],
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        super().__init__(lambda: (data := gen_tensor(batch_size, *(dims or [1])), func(data)), count)


class RateTracker:
    """Measures throughput in samples per second, by the host's clock."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smooth_factor = 0.4 if smooth_factor is None else smooth_factor
        self._started = self._last_read = time.perf_counter()
        self._total = self._unread = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count
        self._unread += count

    def rate(self) -> float:
        """Return the rate since the last call, smoothed with the earlier rate."""
        now = time.perf_counter()
        latest = self._unread / max(now - self._last_read, 1e-9)
        before = latest if self._rate is None else self._rate
        self._rate = self._smooth_factor * before + (1 - self._smooth_factor) * latest
        self._last_read, self._unread = now, 0.0
        return self._rate

    def global_rate(self) -> float:
        return self._total / max(time.perf_counter() - self._started, 1e-9)


class QueueBase:
    """A bounded queue between threads, which can be closed."""

    def __init__(self, maxsize: int = 1024) -> None:
        self._maxsize, self._changed = maxsize, threading.Condition()
        self._items: dict[Hashable, Any] = {}
        self._wanted = Counter[Hashable]()
        self._takes_items = self._may_grow = True

    def max_size(self) -> int:
        return self._maxsize

    def close_write(self) -> None:
        """Make `get` return None where it would have waited."""
        with self._changed:
            self._may_grow = False
            self._changed.notify_all()

    def close(self) -> None:
        """Do as `close_write` does, and also make `put` drop its item."""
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
            self._wanted[key] += 1  # A put of this key may then exceed the bound.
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
    """A first-in, first-out queue. An item's key is its sequence number."""

    def __init__(self, maxsize: int = 1024) -> None:
        super().__init__(maxsize)
        self._written, self._read = itertools.count(), itertools.count()

    def put(self, item: Any) -> None:
        self._put(next(self._written), item)

    def get(self) -> Any:
        return self._get(next(self._read))


Remover = Callable[[str], Any] | None


class CheckpointTagger:
    """Gives checkpoints tags such as "best" and "last", and removes those that lose their last tag."""

    def __init__(self, remover: Remover = None) -> None:
        self._remover = remover
        self._paths: dict[str, str] = {}

    @property
    def tags(self) -> dict[str, str]:
        return self._paths

    def tag(self, name: str, path: str) -> None:
        old, self._paths[name] = self._paths.get(name, path), path
        if self._remover and old not in self._paths.values():
            self._remover(old)

    def save_to_json(self) -> str:
        return json.dumps(self._paths)

    @classmethod
    def load_from_json(cls, str_json: str, remover: Remover = None) -> Self:
        tagger = cls(remover)
        tagger._paths.update(json.loads(str_json))
        return tagger
