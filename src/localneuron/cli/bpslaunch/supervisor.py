"""Run a group of processes. If one fails the others are ended, and none is left behind."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from localneuron import system
from localneuron.settings import byteps

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.05
_OWN_EXIT_SECONDS = 3.0  # After a failure the others usually end by themselves, and say why.
_TERMINATE_SECONDS = 5.0


@dataclass(eq=False)
class Process:
    name: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    cpus: set[int] | None = None
    is_service: bool = False  # A service is ended once the other processes have finished.


def supervise(
    processes: Sequence[Process],
    on_end: Callable[[Process], None] = lambda process: None,
    on_failure: Callable[[str], None] = lambda cause: None,
) -> int:
    """Run the processes, and return the first failure's exit status as a shell reports it, or 0."""
    system.process_control(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans stay within reach.
    received: list[int] = []
    heeded = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]  # As by nohup.
    handlers = {number: signal.signal(number, lambda n, _: received.append(n)) for number in heeded}
    running: dict[subprocess.Popen, Process] = {}
    status, deadline, has_cause = 0, None, False
    finished = system.SharedFile("byteps-finished")  # So that no rank waits for one that has ended.

    def fail(code: int, cause: str) -> None:
        nonlocal status, deadline
        status, deadline = code, time.monotonic() + _OWN_EXIT_SECONDS
        print(f"BytePS launcher: {cause}", file=sys.stderr, flush=True)
        on_failure(cause)

    try:
        try:
            for process in processes:
                running[_start(process, finished.path)] = process
        except OSError as error:
            has_cause, code = True, 127 if isinstance(error, FileNotFoundError) else 126
            fail(code, f"{process.name} cannot run {process.arguments[0]!r}: {error.strerror}")
        while running and (deadline is None or time.monotonic() < deadline):
            time.sleep(_POLL_SECONDS)
            while received:
                _forward(received.pop(0), running)
            ended = [child for child in running if child.poll() is not None]
            # One that a signal ended is more likely the cause than those that noticed.
            for child in sorted(ended, key=lambda child: child.returncode):
                process, code = running.pop(child), child.returncode
                on_end(process)
                if not code and not process.is_service:
                    os.write(finished.fd, f"{process.name}\n".encode())
                if code and not has_cause:
                    has_cause = not process.is_service  # A service often fails first, at a rank's word.
                    how = f"exited with status {code}" if code > 0 else f"was killed by {_signal_name(-code)}"
                    fail(code if code > 0 else 128 - code, f"{process.name} {how}")
            if deadline is None and all(process.is_service for process in running.values()):
                deadline = time.monotonic() + _OWN_EXIT_SECONDS
    finally:
        finished.close()
        if running or status:
            _end_descendants()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status


def _start(process: Process, finished: str) -> subprocess.Popen:
    prepare = partial(_prepare, os.getpid(), process.cpus)
    environment = {**process.environment, byteps.PS_FINISHED.name: finished}
    return subprocess.Popen(process.arguments, env=environment, preexec_fn=prepare)


def _prepare(parent: int, cpus: set[int] | None) -> None:
    # Even a launcher that is killed takes its children along.
    system.process_control(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    if cpus:
        system.pin(cpus)


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _forward(number: int, running: Mapping[subprocess.Popen, Process]) -> None:
    # The terminal has sent its Ctrl-C to the children too, and a second would cut their clean-up short.
    if number in (signal.SIGINT, signal.SIGQUIT) and system.is_in_foreground():
        return
    for child, process in running.items():
        if not process.is_service:  # They end with the workers, which may want to save first.
            child.send_signal(number)


def _end_descendants() -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + _TERMINATE_SECONDS
        try:
            while time.monotonic() < deadline:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(_POLL_SECONDS)
        except ChildProcessError:
            return
