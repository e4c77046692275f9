"""Tell the journal how this process and its threads end. Nothing else would, since a parent may not look."""

import atexit
import builtins
import dis
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from types import TracebackType
from typing import Any, NamedTuple


class Crash(NamedTuple):
    """Nothing caught this exception."""

    error: BaseException
    is_thread: bool


class Exit(NamedTuple):
    """The process is about to end."""

    status: int
    handled: BaseException | None  # What was being handled when it chose to.
    is_worker: bool  # Of multiprocessing, which turns an uncaught exception into status 1.


def passed_through(trace: TracebackType) -> bool:
    """Whether an exception left the first frame of its traceback too, and no Python code caught it."""
    frame = trace.tb_frame
    opcode, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    is_raised_again = dis.opname[opcode] == "RERAISE" or (dis.opname[opcode], argument) == (
        "RAISE_VARARGS",
        0,
    )
    return frame.f_lasti == trace.tb_lasti or is_raised_again


def _status_of(code: Any) -> int:
    return code if isinstance(code, int) else int(code is not None)


def _is_worker() -> bool:
    module = sys.modules.get("multiprocessing.process")
    return module is not None and module.parent_process() is not None


@cache
def watch(tell: Callable[[Crash | Exit], None]) -> None:
    process_hook, thread_hook, exit_at_once = sys.excepthook, threading.excepthook, os._exit
    exits: list[SystemExit] = []  # The last two: multiprocessing answers a worker's with one of its own.

    def process_crashed(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        tell(Crash(error, is_thread=False))
        process_hook(kind, error, trace)

    def thread_crashed(arguments: Any) -> None:
        tell(Crash(arguments.exc_value, is_thread=True))
        thread_hook(arguments)

    def noting(leave: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(leave)
        def noted(*args: Any, **kwargs: Any) -> None:
            try:
                leave(*args, **kwargs)
            except SystemExit as error:
                exits[:] = [*exits[-1:], error]
                raise

        return noted

    def tell_exit(status: int) -> None:
        handled = (each.__context__ for each in exits if _status_of(each.code) == status)
        tell(Exit(status, sys.exception() or next(filter(None, handled), None), _is_worker()))

    @wraps(exit_at_once)
    def exiting_at_once(status: int) -> None:
        try:
            tell_exit(status)
        finally:
            exit_at_once(status)

    def exiting() -> None:
        trace = exits[-1].__traceback__ if exits else None
        was_obeyed = trace is not None and passed_through(trace)
        tell_exit(_status_of(exits[-1].code) if was_obeyed else 0)

    sys.excepthook, threading.excepthook = process_crashed, thread_crashed
    os._exit = exiting_at_once  # type: ignore[assignment]
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, noting(getattr(module, name)))
    atexit.register(exiting)
