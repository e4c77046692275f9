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

_VISIBLE_CORES = settings.RT_VISIBLE_CORES


class CopyFailed(Exception):
    pass


def _visible_cores(job: Job, first: int, count: int) -> str | None:
    """Return `NEURON_RT_VISIBLE_CORES` for `count` copies, within the caller's cores."""
    if job.config["device_type"] != "neuron":
        return os.environ.get(_VISIBLE_CORES.name)
    size, offset = job.config["pipeline_size"], (_VISIBLE_CORES.get() or range(1))[0]
    low, high = offset + first * size, offset + (first + count) * size - 1
    return str(low) if low == high else f"{low}-{high}"


def in_threads(job: Job, count: int) -> list[Outcome]:
    had_cores, runners = bool(current_simulation().cores.held), []
    try:
        for number in range(count):
            with temporarily(_VISIBLE_CORES.name, _visible_cores(job, 0, count)):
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


def _receive_result(pipe: Connection) -> Any:
    try:
        answer = pipe.recv()
    except (EOFError, ConnectionError):
        raise CopyFailed("A model's process ended without a result.") from None
    if isinstance(answer, str):
        raise CopyFailed(answer)
    return answer


def in_processes(job: Job, count: int) -> list[Outcome]:
    """Run each copy in a new interpreter, since a forked child could not use the runtime."""
    pickled, pipes = cloudpickle.dumps(job), []
    with ExitStack() as stack:
        for number in range(count):
            ours, theirs = socket.socketpair()
            pipes.append(stack.enter_context(Connection(ours.detach())))
            pinned = _visible_cores(job, number, 1)
            environment = os.environ | ({_VISIBLE_CORES.name: pinned} if pinned else {})
            with theirs:
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
            stack.enter_context(process)
            stack.callback(process.kill)
        try:
            for number, pipe in enumerate(pipes):
                pipe.send((sys.path, pickled, number))
            for pipe in pipes:
                _receive_result(pipe)
            for pipe in pipes:
                pipe.send("start")
        except ConnectionError:
            raise CopyFailed("A model's process ended before it began.") from None
        return [_receive_result(pipe) for pipe in pipes]


def _serve(pipe: Connection) -> None:
    def leave_with_parent() -> None:
        pipe.poll(None)
        os._exit(1)

    try:
        sys.path[:], pickled, number = pipe.recv()
        runner = Runner(pickle.loads(pickled), number)
        pipe.send(None)
        pipe.recv()
        threading.Thread(target=leave_with_parent, daemon=True).start()
        answer: Any = runner.run()
    except Exception:
        answer = traceback.format_exc()
    current_simulation().cores.release()  # Its parent kills it as soon as it has answered.
    sys.stdout.flush()
    pipe.send_bytes(cloudpickle.dumps(answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
