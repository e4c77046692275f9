"""The calls that do not depend on a framework: `init`, `shutdown`, `rank` and their kin."""

import atexit
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from localneuron import differences, settings
from localneuron.libraries.byteps.job import JobError, RankInfo, required
from localneuron.libraries.byteps.worker.engine import Engine
from localneuron.libraries.byteps.worker.observer import NO_SPEED
from localneuron.settings import byteps

differences.Harmless(
    "`init(lazy=True)` joins in the background, and not at the first transfer.", "real library"
)
differences.Matched(
    "`version` of `push_pull` and `context` of `bps.resume` have no effect, as in BytePS.", "real library"
)

_LONGEST_NAME = 4096


@dataclass
class _State:
    engine: Engine | None = None
    generation: int = 0
    declared: dict[str, None] = field(default_factory=dict)  # In order.


_state = _State()
before_shutdown: list[Callable[[], None]] = []


def engine() -> Engine:
    if _state.engine is None:
        raise ValueError("BytePS has not been initialized; use bps.init().")
    return _state.engine


def init(lazy: bool = True) -> None:
    """Read the environment, and join the job in the background. Unless `lazy`, wait for all its roles."""
    if _state.engine is None:
        _start(RankInfo.from_environment())
    if not lazy:
        engine().wait_for_everyone()


def shutdown() -> None:
    """Wait until every rank has called this, after which the servers and the scheduler exit."""
    try:
        suspend()
    finally:
        _state.declared.clear()


def suspend() -> None:
    """Shut down, but remember the declared names for `resume`."""
    _stop(failure=None)


def resume(num_workers: int, num_servers: int, global_rank: int = -1, context: Any = None) -> None:
    """Join a new job, whose scheduler and servers the user starts. A negative rank keeps the old one."""
    if _state.engine is not None:
        raise ValueError("BytePS is still running; use bps.suspend() before bps.resume().")
    local_size = required(settings.BYTEPS_LOCAL_SIZE)
    if global_rank >= num_workers * local_size:
        raise ValueError(f"global_rank is {global_rank}, but the job has {num_workers * local_size} ranks.")
    os.environ[byteps.DMLC_NUM_WORKER.name] = str(num_workers)
    os.environ[byteps.DMLC_NUM_SERVER.name] = str(num_servers)
    if global_rank >= 0:
        os.environ[byteps.BYTEPS_GLOBAL_RANK.name] = str(global_rank)
    rank = byteps.BYTEPS_GLOBAL_RANK.get()
    _start(RankInfo.from_environment(worker=None if rank is None else rank // local_size))
    engine().wait_for_everyone()


def rank() -> int:
    return engine().place.rank


def size() -> int:
    return engine().place.size


def local_rank() -> int:
    return engine().place.local_rank


def local_size() -> int:
    return engine().place.local_size


def declare(name: str) -> int:
    """Reserve the next key for a name. It may come before `init`."""
    if checked(name) not in _state.declared:
        _state.declared[name] = None
        if _state.engine is not None:
            _state.engine.reserve(name)
    return 0


def checked(name: str) -> str:
    if not isinstance(name, str) or len(name) > _LONGEST_NAME:
        raise ValueError(f"A tensor's name must be a string of at most {_LONGEST_NAME} characters.")
    return name


def get_pushpull_speed() -> tuple[int, float]:
    """Return the oldest unread (Unix time in ms, MB/s over ten seconds) sample, or `(0, -5.0)`."""
    return NO_SPEED if _state.engine is None else _state.engine.observer.take_speed()


class BytePSBasics:
    """The same calls, as the class in `byteps.common`."""

    def __init__(self, *paths: str) -> None:
        """Ignore the arguments, which locate BytePS's native library."""

    init, shutdown = staticmethod(init), staticmethod(shutdown)
    suspend, resume = staticmethod(suspend), staticmethod(resume)
    rank, size = staticmethod(rank), staticmethod(size)
    local_rank, local_size = staticmethod(local_rank), staticmethod(local_size)
    get_pushpull_speed = staticmethod(get_pushpull_speed)


def _start(place: RankInfo) -> None:
    _state.engine = Engine(place, _state.generation)
    _state.generation += 1
    for name in _state.declared:
        _state.engine.reserve(name)


def _stop(failure: str | None) -> None:
    running = _state.engine
    if running is None or running.is_inherited:
        return
    try:
        for call in before_shutdown if failure is None else ():
            call()
    finally:
        _state.engine = None
        running.close(failure)


@atexit.register
def _at_exit() -> None:
    if _state.engine is None:
        return
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    place = _state.engine.place
    try:
        _stop(error and f"{place.describe(place.local_rank).capitalize()} stopped with {repr(error)[:1000]}")
    except JobError:
        # The cause has been logged. Only this can change the exit status so late.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
