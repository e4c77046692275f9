"""Track each of our errors and each exit, and journal whether the error was fatal or was caught.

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
from functools import cache, partial, wraps
from types import TracebackType
from typing import Any, NamedTuple

from localneuron import errors, handlers
from localneuron.device.collectives.hangs import HangError
from localneuron.errors import DeviceError, HostError, LocalNeuronError, NotBuiltError, Source
from localneuron.observe import stack
from localneuron.observe.journal.entries import LONGEST_TEXT, Entry, JournalWriter

FATAL = "fatal"  # It ended a process or a thread.
TASK = "task"  # It ended a request, or a task of a pool, whose owner may yet catch it.
CAUGHT = "caught"  # The program caught it. Whether it then went on with its work is judged later.
INTERNAL = "internal"  # localneuron went on, and the program never saw it.
PROBED = "probed"  # A library tried a call of its own, and caught the error to take another path.
FATES = FATAL, TASK, CAUGHT, INTERNAL, PROBED

_MARK = "[localneuron]"
_MEMORY_FAILURES = ("XCG815", "exceeds HBM limit", "Failed to alloc")
_OURS, _STANDARD = os.path.dirname(errors.__file__), sysconfig.get_path("stdlib")
_END_WORKERS = f"{_STANDARD}/threading.py", f"{_STANDARD}/multiprocessing/process.py"
# These catch an error only to say that a command, or one of its workers, has failed.
_REPORTING_FILES = (
    "cli/command.py cli/nccom_test/ cli/neuron_parallel_compile/ libraries/neuronperf/copies.py"
)
_END_COMMANDS = tuple(f"{_OURS}/{path}" for path in _REPORTING_FILES.split())
_END_TASKS = f"{_STANDARD}/multiprocessing/pool.py", f"{_STANDARD}/concurrent/", f"{_STANDARD}/asyncio/"
# These catch whatever the program's handler of a request or a job lets go, as a thread's end does.
_SERVERS = re.compile(
    r"-packages/(aiohttp|celery|django|fastapi|flask|gradio|grpc|gunicorn|joblib|ray|starlette|tornado"
    r"|uvicorn|waitress|werkzeug)/|/wsgiref/handlers\.py|/socketserver\.py"
)
_DROPS_TRACEBACKS = f"{_STANDARD}/concurrent/futures/process.py"
_TEST_RUNNERS = "/_pytest/runner.py", "/unittest/case.py"
_MOST_PROBE_FRAMES = 3  # A library that catches from further away is guarding a whole job.
_KILLED = 128  # A status from here on stands for a signal.


class Crash(NamedTuple):
    """An exception that nothing caught."""

    error: BaseException
    is_thread: bool


class Exit(NamedTuple):
    """The process's exit, which is about to happen."""

    status: int
    handled: BaseException | None  # What was being handled when it chose to.
    is_worker: bool  # Of multiprocessing, which turns an uncaught exception into status 1.


def _passed_through(trace: TracebackType) -> bool:
    """Return whether an exception also left the first frame of its traceback, uncaught by Python code."""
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
    if_untraced: str  # Its fate if it never gets a traceback.
    fate: str
    is_final: bool = False


def _category(error: LocalNeuronError) -> str:
    if isinstance(error, DeviceError):
        return "refusal"
    return "stop" if isinstance(error, NotBuiltError | HostError) else "mistake"


def _handler_kind(files: set[str]) -> str:
    """Classify the code that would catch an error now, from the files on the stack.

    A test asserts for itself whether an error is right. A catch-all outside any server or pool is the
    mark of a program that logs its failure and gives up.
    """
    if any(file.endswith(_TEST_RUNNERS) for file in files):
        return "test"
    is_in_task = any(file.startswith(_END_TASKS) or _SERVERS.search(file) for file in files)
    return "catch-all" if not is_in_task and handlers.would_catch(Exception) else "other"


def _describe(error: LocalNeuronError) -> Entry:
    text, mark, _ = error.text.partition(_MARK)
    return {
        "kind": "error",
        "category": _category(error),
        "topic": "memory" if any(words in text for words in _MEMORY_FAILURES) else "",
        "finding": getattr(error, "finding", "refused"),
        "follows_lost_rank": isinstance(error, HangError) and error.follows_lost_rank,
        "text": text.strip()[:LONGEST_TEXT] or type(error).__name__,
        "cause": error.cause[:LONGEST_TEXT],
        "fix": error.fix,
        "note": str(error).rpartition(_MARK)[2][:LONGEST_TEXT],  # The same in a copy.
        "is_copy": bool(mark),  # Unpickled, from another process.
        "time": time.time(),
    }


def _is_library_probe(trace: TracebackType) -> bool:
    """Return whether a library caught the error near its source, with no line of the user's between."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace)]
    outside = [file for file in files if not errors.is_internal(file)]
    return len(outside) <= _MOST_PROBE_FRAMES and all(map(errors.is_library, outside))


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
    if "raise SystemExit" in linecache.getline(file, frame.f_lineno or 0):
        return FATAL
    return PROBED if _is_library_probe(trace) else CAUGHT


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and the errors that led to it."""
    pending, seen = [error], set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += [each.__cause__ or each.__context__]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _is_our_bug(error: Exception) -> bool:
    """Return whether our code failed in a way that no argument of the user's explains."""
    last = traceback.extract_tb(error.__traceback__)[-1:]
    if (
        not last
        or not last[0].filename.startswith(_OURS + os.sep)
        or (last[0].line or "").startswith("raise")
    ):
        return False
    if isinstance(error, AttributeError):
        owner = error.obj.__name__ if inspect.ismodule(error.obj) else type(error.obj).__module__
        return owner.startswith("localneuron.") and f".{error.name}" in (last[0].line or "")
    return isinstance(error, AssertionError | NameError)


class ErrorTracker:
    def __init__(self, journal: Callable[[], JournalWriter]) -> None:
        self._journal = journal
        self._alive: dict[int, _TrackedError] = {}  # By the error's `id`.
        self._latest: _TrackedError | None = None  # Reset when the program next uses the device.
        self._has_ended = False
        self._clean_ups: set[tuple[str, range]] = set()  # The `finally` blocks around the latest error.
        self._recorded_ns = 0  # When PyTorch last recorded an operator outside those.
        self.trace_lines: set[Source] = set()  # Where the process has traced models.

    def _fallback_source(self) -> Source | None:
        """Choose a line for an error on a pool's thread, whose stack holds no line of the user's."""
        return next(iter(self.trace_lines)) if len(self.trace_lines) == 1 else stack.current_own_line()

    def raised(self, error: LocalNeuronError) -> None:
        journal, files = self._journal(), stack.running_files()
        handler, self._clean_ups = _handler_kind(files), handlers.pending_clean_ups()
        key = type(error).__name__, error.source, error.fix or error.text.rpartition(_MARK)[2], handler
        time_slot = journal.stamp(("raised", key), "raised")

        def describe(fate: str) -> Entry:
            source = error.source or self._fallback_source()
            return _describe(error) | {
                "fate": fate,
                "source": source,
                "handler": handler,
                "time_slot": time_slot,
            }

        # A copy from another process may never be raised here.
        if_untraced = INTERNAL if _MARK in error.text else TASK if _DROPS_TRACEBACKS in files else CAUGHT
        uncaught = TASK if any(file.startswith(_END_TASKS) for file in files) else FATAL
        forecast = CAUGHT if handlers.would_catch(type(error)) else uncaught
        slots = {fate: journal.slot((key, fate), partial(describe, fate), is_vital=True) for fate in FATES}
        tracked = _TrackedError(
            weakref.ref(error), slots, if_untraced, INTERNAL if _MARK in error.text else forecast
        )
        journal.add_at(slots[tracked.fate])
        self._alive[id(error)] = self._latest = tracked

    def _move(self, tracked: _TrackedError, fate: str, is_final: bool = False) -> None:
        if not tracked.is_final:
            earlier, tracked.fate, tracked.is_final = tracked.fate, fate, is_final
            self._journal().add_at(tracked.slots[earlier], -1)
            self._journal().add_at(tracked.slots[fate])

    def released(self, error: LocalNeuronError) -> None:
        """Settle a freed error's fate. The garbage collector calls this, so it must not lock or write."""
        if tracked := self._alive.pop(id(error), None):
            self._move(tracked, _fate(error.__traceback__, tracked.if_untraced))

    def review(self) -> None:
        """Update the fate of the errors that the program, or a reference cycle, still holds."""
        for tracked in list(self._alive.values()):
            if error := tracked.error():
                self._move(tracked, _fate(error.__traceback__, tracked.if_untraced))

    def _is_cleaning_up(self) -> bool:
        if self._clean_ups and not handlers.is_running(self._clean_ups):
            self._clean_ups = set()
        return bool(self._clean_ups)

    def recorded(self) -> None:
        if not self._is_cleaning_up():
            self._recorded_ns = time.time_ns()

    def device_used(self, is_flush: bool) -> None:
        """Note that the program has compiled or run a graph, and so has gone on after every earlier error.

        A clean-up does not count. A flush of PyTorch's lazy graph counts from when its last operator was
        recorded, since what was pending before an error is no new work.
        """
        if is_flush or not self._is_cleaning_up():
            self._journal().stamp("device used", "device used", self._recorded_ns if is_flush else None)
        self._latest = None
        self.review()

    def _mark_fatal(self, error: BaseException | None) -> bool:
        """Mark as fatal the error of ours that is behind this one, if there is any."""
        for each in _chain(error):
            if isinstance(each, LocalNeuronError) and id(each) not in self._alive:
                self.raised(each)  # It began where nothing was journaled.
            # A framework may have raised an error of its own, with the text of ours.
            tracked = self._alive.get(id(each)) or (self._latest if _MARK in str(each) else None)
            if tracked:
                self._move(tracked, FATAL, is_final=True)
                return True
        return False

    def _note_crash(self, text: str, source: Source | None, is_thread: bool) -> None:
        entry: Entry = {
            "kind": "crash",
            "text": text[:LONGEST_TEXT],
            "source": source,
            "is_thread": is_thread,
        }
        entry["time"] = time.time()
        journal = self._journal()
        journal.add_at(journal.slot(("crash", source, is_thread), lambda: entry, is_vital=True))

    def crashed(self, crash: Crash) -> None:
        error = crash.error
        self._has_ended |= not crash.is_thread
        if isinstance(error, Exception) and not self._mark_fatal(error):
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if not errors.is_internal(f.filename)
            ]
            own = [frame for frame in frames if not errors.is_library(frame.filename)] or frames
            source = Source(own[-1].filename, own[-1].lineno or 0) if own else None
            text = f"{type(error).__name__}: {str(error).strip()}"
            if _is_our_bug(error):
                self._mark_fatal(NotBuiltError(text, cause="this is a bug in localneuron", source=source))
            else:
                self._note_crash(text, source, crash.is_thread)

    def exited(self, exit: Exit) -> None:
        self.review()
        if not self._has_ended and 0 < exit.status % 256 < _KILLED and not self._mark_fatal(exit.handled):
            self._mark_latest_fatal(exit)
        self._alive.clear()  # Python frees them after the modules that `released` needs.

    def _mark_latest_fatal(self, exit: Exit) -> None:
        if self._latest and self._latest.fate != INTERNAL:
            self._move(self._latest, FATAL, is_final=True)
        elif exit.is_worker and exit.status == 1:
            self._note_crash("a worker of multiprocessing ended with status 1", None, is_thread=False)
