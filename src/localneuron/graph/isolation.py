"""Run one of XLA's or MLIR's readers in a child process, because bad input can crash them."""

import os
import resource
import subprocess
import sys
from collections.abc import Callable

from localneuron.errors import HostError

_REFUSED = 3
_LEAST_SECONDS, _BYTES_PER_SECOND = 60, 2**20
_LEAST_MEMORY, _MEMORY_PER_BYTE = 2**31, 200  # A damaged count must not make the reader fill the host.


class UnreadableGraphError(ValueError):
    """The bytes or text are not a graph."""


def _environment() -> dict[str, str] | None:
    """If this interpreter ignores the `PYTHON*` variables, as it does in a C program, so must the child."""
    if not sys.flags.ignore_environment:
        return None
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return kept | {"PYTHONPATH": os.pathsep.join(sys.path)}


def run_in_child(module: str, data: bytes) -> bytes:
    """Run `module` as a script on `data`, and return its output. The script must call `serve`."""
    seconds = _LEAST_SECONDS + len(data) // _BYTES_PER_SECOND
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", module],
            input=data,
            capture_output=True,
            timeout=seconds,
            env=_environment(),
        )
    except subprocess.TimeoutExpired:
        raise HostError("Reading the graph took too long", cause=f"over {seconds} s") from None
    except OSError as error:
        raise HostError("Cannot start a process to read the graph", cause=str(error.strerror)) from None
    if child.returncode == _REFUSED:
        raise UnreadableGraphError(child.stdout.decode(errors="replace"))
    if child.returncode < 0:
        raise UnreadableGraphError("XLA's own reader gave up on it")
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HostError("The process that reads graphs failed", cause=cause or f"status {child.returncode}")
    return child.stdout


def serve(convert: Callable[[bytes], bytes]) -> None:
    """In the child process, convert standard input to standard output under a memory limit."""
    import psutil  # Only the child pays for this import.

    data = sys.stdin.buffer.read()
    in_use = psutil.Process().memory_info().vms  # Libraries reserve some for each of the host's CPUs.
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_DATA, in_use + _LEAST_MEMORY + _MEMORY_PER_BYTE * len(data))
    try:
        sys.stdout.buffer.write(convert(data))
    except Exception as refusal:
        sys.stdout.buffer.write((str(refusal) or type(refusal).__name__).encode(errors="replace"))
        sys.exit(_REFUSED)


def _lower_limit(kind: int, most: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or most < soft:
        resource.setrlimit(kind, (most, hard))
