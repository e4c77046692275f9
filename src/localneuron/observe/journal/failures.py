"""Follow each of our errors, and journal what became of it.

A traceback grows as its error rises, so its first frame is the one that caught the error. Until that is
known, the handlers on the stack give a forecast, which is what a process that is killed leaves behind.
"""

import atexit
import builtins
import dis
import inspect
import linecache
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, wraps
from types import TracebackType
from typing import Any, NamedTuple

from localneuron import errors, handlers
from localneuron.errors import DeviceError, HostError, LocalNeuronError, NotBuiltError, Source
from localneuron.observe.journal.entries import LONGEST_TEXT, Entry, JournalWriter

FATAL = "fatal"  # It ended a process or a thread.
TASK = "task"  # It ended a request, or a task of a pool, whose owner may yet catch it.
CAUGHT = "caught"  # The program, or a library of its, went on.
INTERNAL = "internal"  # localneuron went on, and the program never saw it.
FATES = FATAL, TASK, CAUGHT, INTERNAL

_MARK = "[localneuron]"
_MEMORY_FAILURES = ("XCG815", "Failed to alloc")
_OURS, _STANDARD = os.path.dirname(errors.__file__), sysconfig.get_path("stdlib")
_END_WORKERS = f"{_STANDARD}/threading.py", f"{_STANDARD}/multiprocessing/process.py"
# These catch an error only to say that a command, or one of its workers, has failed.
_REPORTERS = "cli/command.py cli/nccom_test/ cli/neuron_parallel_compile/ libraries/neuronperf/copies.py"
_END_COMMANDS = tuple(f"{_OURS}/{path}" for path in _REPORTERS.split())
_END_TASKS = f"{_STANDARD}/multiprocessing/pool.py", f"{_STANDARD}/concurrent/", f"{_STANDARD}/asyncio/"
# These catch whatever the program's handler of a request or a job lets go, as a thread's end does.
_SERVERS = re.compile(
    r"-packages/(aiohttp|celery|django|fastapi|flask|gradio|grpc|gunicorn|joblib|ray|starlette|tornado"
    r"|uvicorn|waitress|werkzeug)/|/wsgiref/handlers\.py|/socketserver\.py"
)
_DROPS_TRACEBACKS = f"{_STANDARD}/concurrent/futures/process.py"
_KILLED = 128  # A status from here on stands for a signal.


class Crash(NamedTuple):
    """Nothing caught this exception."""

    error: BaseException
    is_thread: bool


class Exit(NamedTuple):
    """The process is about to end."""

    status: int
    handled: BaseException | None  # What was being handled when it chose to.
    is_worker: bool  # Of multiprocessing, which turns an uncaught exception into status 1.


def _passed_through(trace: TracebackType) -> bool:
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
def watch_exits(tell: Callable[[Crash | Exit], None]) -> None:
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
        was_obeyed = trace is not None and _passed_through(trace)
        tell_exit(_status_of(exits[-1].code) if was_obeyed else 0)

    sys.excepthook, threading.excepthook = process_crashed, thread_crashed
    os._exit = exiting_at_once  # type: ignore[assignment]
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, noting(getattr(module, name)))
    atexit.register(exiting)


@dataclass
class _TrackedError:
    error: "weakref.ref[LocalNeuronError]"
    slots: dict[str, int]  # By fate.
    if_untraced: str  # Its fate if it has no traceback.
    fate: str
    is_final: bool = False


def _nature(error: LocalNeuronError) -> str:
    if isinstance(error, DeviceError):
        return "refusal"
    return "stop" if isinstance(error, NotBuiltError | HostError) else "mistake"


def _describe(error: LocalNeuronError, fate: str) -> Entry:
    text, mark, _ = error.text.partition(_MARK)
    return {
        "kind": "error",
        "fate": fate,
        "nature": _nature(error),
        "topic": "memory" if any(words in text for words in _MEMORY_FAILURES) else "",
        "text": text.strip()[:LONGEST_TEXT] or type(error).__name__,
        "cause": error.cause[:LONGEST_TEXT],
        "fix": error.fix,
        "source": error.source,
        "note": str(error).rpartition(_MARK)[2][:LONGEST_TEXT],  # The same in a copy.
        "is_copy": bool(mark),  # Unpickled, from another process.
        "time": time.time(),
    }


def _fate(trace: TracebackType | None, if_untraced: str) -> str:
    if trace is None:
        return if_untraced
    frame = trace.tb_frame
    file = frame.f_code.co_filename
    if file in _END_WORKERS or file.startswith(_END_COMMANDS):
        return FATAL
    if file.startswith(_END_TASKS) or _SERVERS.search(file):
        return TASK
    if _passed_through(trace):
        return TASK if frame.f_code.co_flags & inspect.CO_COROUTINE else CAUGHT
    if file.startswith(_OURS + os.sep):
        return INTERNAL
    return FATAL if "raise SystemExit" in linecache.getline(file, frame.f_lineno or 0) else CAUGHT


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    pending, seen = [error], set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [each.__cause__ or each.__context__]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


class ErrorTracker:
    def __init__(self, book: Callable[[], JournalWriter]) -> None:
        self._book = book
        self._alive: dict[int, _TrackedError] = {}  # By the error's `id`.
        self._latest: _TrackedError | None = None  # Unless the program has used the device since.
        self._has_ended = False

    def raised(self, error: LocalNeuronError) -> None:
        book, key = (
            self._book(),
            (type(error).__name__, error.source, error.fix or error.text.rpartition(_MARK)[2]),
        )

        def slot(fate: str) -> int:
            return book.slot((key, fate), lambda: _describe(error, fate), is_vital=True)

        files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
        # A copy from another process may never be raised here.
        if_untraced = INTERNAL if _MARK in error.text else TASK if _DROPS_TRACEBACKS in files else CAUGHT
        uncaught = TASK if any(file.startswith(_END_TASKS) for file in files) else FATAL
        forecast = CAUGHT if handlers.would_catch(type(error)) else uncaught
        slots = {fate: slot(fate) for fate in FATES}
        followed = _TrackedError(
            weakref.ref(error), slots, if_untraced, INTERNAL if _MARK in error.text else forecast
        )
        book.add_at(slots[followed.fate])
        self._alive[id(error)] = self._latest = followed

    def _move(self, followed: _TrackedError, fate: str, is_final: bool = False) -> None:
        if not followed.is_final:
            earlier, followed.fate, followed.is_final = followed.fate, fate, is_final
            self._book().add_at(followed.slots[earlier], -1)
            self._book().add_at(followed.slots[fate])

    def released(self, error: LocalNeuronError) -> None:
        """The garbage collector may call this at any time, so it takes no lock and writes no entry."""
        if followed := self._alive.pop(id(error), None):
            self._move(followed, _fate(error.__traceback__, followed.if_untraced))

    def review(self) -> None:
        """Look at the errors that the program, or a reference cycle, still holds."""
        for followed in list(self._alive.values()):
            if error := followed.error():
                self._move(followed, _fate(error.__traceback__, followed.if_untraced))

    def went_on(self) -> None:
        self._latest = None
        self.review()

    def _blame(self, error: BaseException | None) -> bool:
        """Mark as fatal the error of ours that is behind this one, if there is any."""
        for each in _chain(error):
            if isinstance(each, LocalNeuronError) and id(each) not in self._alive:
                self.raised(each)  # It began where nothing was journaled.
            # A framework may have raised an error of its own, with the text of ours.
            followed = self._alive.get(id(each)) or (self._latest if _MARK in str(each) else None)
            if followed:
                self._move(followed, FATAL, is_final=True)
                return True
        return False

    def _note_crash(self, text: str, source: Source | None, is_thread: bool) -> None:
        entry = {"kind": "crash", "text": text[:LONGEST_TEXT], "source": source, "is_thread": is_thread}
        book = self._book()
        book.add_at(book.slot(("crash", source, is_thread), lambda: entry, is_vital=True))

    def crashed(self, crash: Crash) -> None:
        error = crash.error
        self._has_ended |= not crash.is_thread
        if isinstance(error, Exception) and not self._blame(error):
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if not errors.is_internal(f.filename)
            ]
            own = [frame for frame in frames if not errors.is_library(frame.filename)] or frames
            source = Source(own[-1].filename, own[-1].lineno or 0) if own else None
            self._note_crash(f"{type(error).__name__}: {str(error).strip()}", source, crash.is_thread)

    def exited(self, exit: Exit) -> None:
        self.review()
        if not self._has_ended and 0 < exit.status % 256 < _KILLED and not self._blame(exit.handled):
            self._gave_up(exit)
        self._alive.clear()  # Python frees them after the modules that `released` needs.

    def _gave_up(self, exit: Exit) -> None:
        if self._latest and self._latest.fate != INTERNAL:
            self._move(self._latest, FATAL, is_final=True)
        elif exit.is_worker and exit.status == 1:
            self._note_crash("a worker of multiprocessing ended with status 1", None, is_thread=False)
