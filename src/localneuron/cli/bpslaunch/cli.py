"""`bpslaunch COMMAND`, also named `launcher.py`: start the role that `DMLC_ROLE` names."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from localneuron import differences, settings
from localneuron.cli.bpslaunch import ranks
from localneuron.cli.bpslaunch.supervisor import Process, supervise
from localneuron.cli.command import run_command
from localneuron.errors import LocalNeuronError
from localneuron.libraries.byteps.job import Job, index_below, required
from localneuron.settings import byteps

differences.NotBuilt(
    "BytePS's `dist_launcher.py`",
    "It is not shipped. Run `bpslaunch` on each host.",
)

_USAGE = """\
usage: bpslaunch [COMMAND ...]

Start the BytePS role that DMLC_ROLE names. A worker runs COMMAND once for each entry of
NVIDIA_VISIBLE_DEVICES, else of NEURON_RT_VISIBLE_CORES, else once. A single argument goes to the shell.
A server or the scheduler needs no COMMAND. For a whole job on this host, see `localneuron ps --help`."""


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
        from localneuron.libraries.byteps import (
            roles,  # Here, since a worker's launcher has no use for NumPy.
        )

        return roles.serve()
    job = Job.from_environment()
    worker = index_below(settings.DMLC_WORKER_ID, job.workers, byteps.DMLC_NUM_WORKER)
    if not any(command):
        print(_USAGE, file=sys.stderr)
        return 2
    processes = ranks.of_worker(command, worker, ranks.local_size(), os.environ)

    def on_end(process: Process) -> None:
        print(f"BytePS launcher: joined local rank  {processes.index(process)}", flush=True)

    return supervise(processes, on_end, lambda cause: _tell_scheduler(job, cause))


def _tell_scheduler(job: Job, cause: str) -> None:
    """A rank that failed before it joined would leave the others waiting for the whole join timeout."""
    if job.servers:
        from localneuron.libraries.byteps import roles

        with suppress(LocalNeuronError):
            roles.report_failure(job, cause)


if __name__ == "__main__":
    sys.exit(main())
