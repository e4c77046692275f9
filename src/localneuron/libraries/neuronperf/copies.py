"""Run a job's copies side by side, each on its own cores: as processes, or as threads of this one."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from localneuron import settings
from localneuron.libraries.neuronperf.runner import Job, Outcome, Runner
from localneuron.settings.declare import temporarily
from localneuron.simulations import current_simulation

_PINNING = settings.RT_VISIBLE_CORES


class CopyFailed(Exception):
    pass


def _pinned(job: Job, first: int, count: int) -> str | None:
    """Return `NEURON_RT_VISIBLE_CORES` for `count` copies, within the caller's cores."""
    if job.config["device_type"] != "neuron":
        return os.environ.get(_PINNING.name)
    size, offset = job.config["pipeline_size"], (_PINNING.get() or range(1))[0]
    low, high = offset + first * size, offset + (first + count) * size - 1
    return str(low) if low == high else f"{low}-{high}"


def in_threads(job: Job, count: int) -> list[Outcome]:
    had_cores, runners = bool(current_simulation().cores.held), []
    try:
        for number in range(count):
            with temporarily(_PINNING.name, _pinned(job, 0, count)):
                runners.append(Runner(job, number))
        with ThreadPoolExecutor(count) as pool:
            try:
                return list(pool.map(Runner.run, runners))
            finally:
                for runner in runners:
                    runner.stop.set()
    except Exception:
        raise CopyFailed(traceback.format_exc()) from None
    finally:
        if not had_cores:  # The next configuration may need more of them.
            current_simulation().cores.release()


def _answer(line: Connection) -> Any:
    try:
        answer = line.recv()
    except (EOFError, ConnectionError):
        raise CopyFailed("A model's process ended without a result.") from None
    if isinstance(answer, str):
        raise CopyFailed(answer)
    return answer


def in_processes(job: Job, count: int) -> list[Outcome]:
    """Run each copy in a new interpreter, since a forked child could not use the runtime."""
    pickled, lines = cloudpickle.dumps(job), []
    with ExitStack() as stack:
        for number in range(count):
            ours, theirs = socket.socketpair()
            lines.append(stack.enter_context(Connection(ours.detach())))
            pinned = _pinned(job, number, 1)
            environment = os.environ | ({_PINNING.name: pinned} if pinned else {})
            with theirs:
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
            stack.enter_context(process)
            stack.callback(process.kill)
        try:
            for number, line in enumerate(lines):
                line.send((sys.path, pickled, number))
            for line in lines:
                _answer(line)
            for line in lines:
                line.send("start")
        except ConnectionError:
            raise CopyFailed("A model's process ended before it began.") from None
        return [_answer(line) for line in lines]


def _serve(line: Connection) -> None:
    def leave_with_parent() -> None:
        line.poll(None)
        os._exit(1)

    try:
        sys.path[:], pickled, number = line.recv()
        runner = Runner(pickle.loads(pickled), number)
        line.send(None)
        line.recv()
        threading.Thread(target=leave_with_parent, daemon=True).start()
        answer: Any = runner.run()
    except Exception:
        answer = traceback.format_exc()
    current_simulation().cores.release()  # Its parent kills it as soon as it has answered.
    sys.stdout.flush()
    line.send_bytes(cloudpickle.dumps(answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
