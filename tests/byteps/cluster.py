"""Start the roles of a job by hand, each a real process, as BytePS documents it."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

BIN = Path(sys.executable).parent
HERE = Path(__file__).parent
PATIENCE = 120  # Seconds, on a loaded machine. Nothing waits that long unless it is broken.


def without_torch(code):
    """A worker's command. It calls the engine through `arrays.py`, which spares seconds of imports."""
    return [sys.executable, "-c", f"from arrays import *\n{textwrap.dedent(code)}"]


class Role(subprocess.Popen):
    def __init__(self, command, environment, log):
        self.log = log
        with open(log, "w") as file:
            keywords = {"stdout": file, "stderr": file, "cwd": log.parent, "start_new_session": True}
            super().__init__(command, env=environment, stdin=subprocess.DEVNULL, **keywords)

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text):
        deadline = time.monotonic() + PATIENCE
        while text not in self.output:
            is_running = self.poll() is None and time.monotonic() < deadline
            assert is_running or text in self.output, self.output
            time.sleep(0.02)
        return self.output

    def succeeds(self):
        assert self.wait(PATIENCE) == 0, self.output
        return self.output

    def fails(self, *texts):
        assert self.wait(PATIENCE) != 0, self.output
        for text in texts:
            assert text in self.output, self.output
        return self.output

    def survivors(self):
        """The live processes of its session."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, ValueError):
                state, _, _, session, *_ = stat.read_text().rpartition(")")[2].split()
                found += [int(stat.parent.name)] if int(session) == self.pid and state != "Z" else []
        return found


class Cluster:
    """`variables` go to every role. One that is None is left unset."""

    def __init__(self, folder):
        self.folder, self.roles = folder, []
        # Bound but not listening, this keeps the port from everyone but the scheduler.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]
        self.variables = {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": self.port,
            "DMLC_NUM_WORKER": 2,
            "XDG_CACHE_HOME": folder / "cache",
            "LOCALNEURON_HOME": folder / "home",
            "LOCALNEURON_PS_JOIN_TIMEOUT": PATIENCE,
            "PYTHONPATH": HERE,
            "PYTHONUNBUFFERED": 1,
            "OMP_NUM_THREADS": 1,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.reservation.close()
        for role in self.roles:
            for pid in role.survivors():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            role.wait()

    def start(self, command, prefix=(), **variables):
        merged = {**os.environ, **self.variables, **variables}
        environment = {name: str(value) for name, value in merged.items() if value is not None}
        log = self.folder / f"role-{len(self.roles)}.log"
        self.roles.append(Role([*prefix, *map(str, command)], environment, log))
        return self.roles[-1]

    def scheduler(self, setup="", **variables):
        command = [sys.executable, "-c", f"{setup}\nimport byteps.server"]
        return self.start(command, DMLC_ROLE="scheduler", **variables)

    def server(self, **variables):
        return self.start([sys.executable, "-c", "import byteps.server"], DMLC_ROLE="server", **variables)

    def worker(self, number, command, **variables):
        place = {
            "DMLC_ROLE": "worker",
            "DMLC_WORKER_ID": number,
            "BYTEPS_LOCAL_RANK": 0,
            "BYTEPS_LOCAL_SIZE": 1,
        }
        return self.start(
            without_torch(command) if isinstance(command, str) else command, **place | variables
        )

    def launch(self, number, *command, launcher="bpslaunch", **variables):
        return self.start(
            [BIN / launcher, *command], **{"DMLC_ROLE": "worker", "DMLC_WORKER_ID": number} | variables
        )

    def whole(self, command, **variables):
        """A scheduler, a server and two workers."""
        self.variables |= variables
        return [self.scheduler(), self.server(), self.worker(0, command), self.worker(1, command)]

    def ps(self, options, command, **variables):
        command = without_torch(command) if isinstance(command, str) else command
        return self.start([BIN / "localneuron", "ps", *options.split(), "--", *command], **variables)

    def all_succeed(self):
        return [role.succeeds() for role in self.roles]

    def all_fail(self, *texts, but=None):
        """Every role ends non-zero and names the cause, and nothing is left running."""
        for role in self.roles:
            role.fails(*(() if role is but else texts))
        assert not any(role.survivors() for role in self.roles)
