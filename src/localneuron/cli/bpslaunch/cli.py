"""`bpslaunch COMMAND`, also named `launcher.py`: start the role that `DMLC_ROLE` names."""

import os
import secrets
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from localneuron import differences, settings, system
from localneuron.cli.bpslaunch.supervisor import Process, supervise
from localneuron.cli.command import run_command
from localneuron.errors import LocalNeuronError
from localneuron.libraries.byteps.job import MOST_LOCAL_RANKS, Job, index_below, invalid, required
from localneuron.settings import byteps

# Through `env`, so that the command may be a script.
_GDB = shlex.split("gdb -q -batch -return-child-result -ex run -ex 'thread apply all bt' --args env")
differences.NotBuilt(
    "BytePS's `dist_launcher.py`",
    "It starts the roles over SSH, and is not shipped. Run `bpslaunch` on each host.",
)

_USAGE = """\
usage: bpslaunch [COMMAND ...]

Start the BytePS role that DMLC_ROLE names. A worker runs COMMAND once for each entry of
NVIDIA_VISIBLE_DEVICES, else of NEURON_RT_VISIBLE_CORES, else once. A single argument goes to the shell.
A server or the scheduler needs no COMMAND. For a whole job on this host, see `localneuron ps --help`."""


def local_size() -> int:
    devices = byteps.NVIDIA_VISIBLE_DEVICES.get()
    count = len(settings.RT_VISIBLE_CORES.get() or [0]) if devices is None else len(devices.split(","))
    if count > MOST_LOCAL_RANKS:
        setting = settings.RT_VISIBLE_CORES if devices is None else byteps.NVIDIA_VISIBLE_DEVICES
        raise invalid(setting, f"a worker has at most {MOST_LOCAL_RANKS} ranks")
    return count


def rank_processes(
    command: Sequence[str], worker: int, size: int, environment: Mapping[str, str], pins: bool = True
) -> list[Process]:
    shared = {
        **environment,
        "PYTHONUNBUFFERED": "1",
        byteps.PS_LAUNCH.name: secrets.token_hex(8),
        settings.BYTEPS_LOCAL_SIZE.name: str(size),
    }
    arguments, threads = _arguments(command), max(1, len(system.cpus()) // size)
    processes = []
    for rank, cpus in enumerate(_cpus(size) if pins and byteps.BYTEPS_NUMA.get() else [None] * size):
        variables = {**shared, settings.BYTEPS_LOCAL_RANK.name: str(rank)}
        if size > 1:  # Or each rank would start a thread for every CPU.
            variables.setdefault("OMP_NUM_THREADS", str(len(cpus) if cpus else threads))
        processes.append(Process(f"worker {worker}'s local rank {rank}", arguments, variables, cpus))
    return processes


def _arguments(command: Sequence[str]) -> list[str]:
    debugger = _GDB if byteps.BYTEPS_GDB.get() else []
    if debugger and shutil.which("gdb") is None:
        raise invalid(byteps.BYTEPS_GDB, "gdb is not installed")
    if len(command) == 1 and not os.path.isfile(command[0]):
        return ["/bin/sh", "-c", f"{shlex.join(debugger)} {command[0]}"]
    return [*debugger, *command]


def _cpus(size: int) -> Sequence[set[int] | None]:
    allowed = system.cpus()
    if (chosen := byteps.BYTEPS_CPUS.get()) is not None:
        sets = [{cpu for cpu in allowed if any(cpu in span for span in spans)} for spans in chosen[:size]]
        if len(sets) < size or not all(sets):
            raise invalid(
                byteps.BYTEPS_CPUS, f"each of {size} ranks needs some of the CPUs {sorted(allowed)}"
            )
        return sets
    usable = {cpu for cpu in allowed if not any(cpu in span for span in byteps.BYTEPS_AVOIDED_CPUS.get())}
    if not usable:
        raise invalid(byteps.BYTEPS_AVOIDED_CPUS, "it leaves no CPU")
    cores = _cores(usable)
    quota, root_quota = byteps.BYTEPS_QUOTA.get(), byteps.BYTEPS_ROOT_QUOTA.get()
    if quota is None:
        quota = len(cores) // size if root_quota is None else (len(cores) - root_quota) // max(1, size - 1)
    taken = quota * (size - 1)
    if (quota < 1 and size > 1) or taken + (root_quota or 1) > len(cores):
        return [usable] * size  # Too few for each rank to have its own.
    shares = [cores[rank * quota : (rank + 1) * quota] for rank in range(size - 1)]
    return [set().union(*share) for share in (*shares, cores[taken:][:root_quota])]


def _cores(cpus: set[int]) -> list[set[int]]:
    """Group CPUs into physical cores, with the cores of one socket together."""
    cores: dict[tuple[int, ...], set[int]] = {}
    for cpu in sorted(cpus):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            package, core = (int((folder / name).read_text()) for name in ("physical_package_id", "core_id"))
        except (OSError, ValueError):
            package, core = 0, cpu
        cores.setdefault((package, core if byteps.BYTEPS_HYPERTHREADS.get() else cpu), set()).add(cpu)
    return [cores[place] for place in sorted(cores)]


def main(arguments: Sequence[str] | None = None) -> int:
    command = list(sys.argv[1:] if arguments is None else arguments)
    if command in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    return run_command(lambda: _launch(command))


def _launch(command: list[str]) -> int:
    role = required(byteps.DMLC_ROLE)
    print(f"BytePS launching {role}", flush=True)
    if role != "worker":
        from localneuron.libraries.byteps import roles  # Late, since a worker's launcher needs no NumPy.

        return roles.serve()
    job = Job.from_environment()
    worker = index_below(settings.DMLC_WORKER_ID, job.workers, byteps.DMLC_NUM_WORKER)
    if not any(command):
        print(_USAGE, file=sys.stderr)
        return 2
    processes = rank_processes(command, worker, local_size(), os.environ)

    def on_end(process: Process) -> None:
        print(f"BytePS launcher: joined local rank  {processes.index(process)}", flush=True)

    return supervise(processes, on_end, lambda cause: _tell_scheduler(job, cause))


def _tell_scheduler(job: Job, cause: str) -> None:
    """Report a failed rank to the scheduler, so that the others do not wait out the join timeout."""
    if job.servers:
        from localneuron.libraries.byteps import roles

        with suppress(LocalNeuronError):
            roles.report_failure(job, cause)


if __name__ == "__main__":
    sys.exit(main())
