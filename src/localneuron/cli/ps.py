"""`localneuron ps`: a whole BytePS job on this host, in one line."""

import argparse
import os
import secrets
import sys

from localneuron import network, settings, system
from localneuron.cli.bpslaunch.cli import local_size, rank_processes
from localneuron.cli.bpslaunch.supervisor import Process, supervise
from localneuron.cli.command import whole_number
from localneuron.libraries.byteps.job import MOST_LOCAL_RANKS, Job
from localneuron.settings import byteps

_JOIN_SECONDS = "1800"  # A role that dies is seen to, so a script may take its time before `init`.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    nodes = whole_number(1, byteps.MOST_PS_NODES)
    parser.add_argument("--workers", type=nodes, default=2, metavar="W", help="(default: %(default)s)")
    parser.add_argument("--servers", type=nodes, default=1, metavar="S", help="(default: %(default)s)")
    parser.add_argument(
        "--local-size",
        type=whole_number(1, MOST_LOCAL_RANKS),
        metavar="L",
        help=f"ranks of each worker (default: the entries of ${byteps.NVIDIA_VISIBLE_DEVICES.name}, "
        f"else of ${settings.RT_VISIBLE_CORES.name}, else 1)",
    )
    parser.add_argument("command_line", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="what ranks run")


def run(args: argparse.Namespace) -> int:
    command = args.command_line[1:] if args.command_line[:1] == ["--"] else args.command_line
    if not any(command):
        print("localneuron ps: name a command, as in: localneuron ps -- python train.py", file=sys.stderr)
        return 2
    size = args.local_size or local_size()
    with network.reserved_port() as port:
        _describe_job(args.workers, args.servers, size, port)
        roles = ["scheduler", *["server"] * args.servers] if Job.from_environment().servers else []
        processes = [_service(role) for role in roles]
        for worker in range(args.workers):
            processes += rank_processes(command, worker, size, _variables_of(worker), pins=False)
        return supervise(processes)


def _describe_job(workers: int, servers: int, ranks_per_worker: int, port: int) -> None:
    for setting in (byteps.DMLC_PORT, byteps.DMLC_KUBERNETES, byteps.BYTEPS_GLOBAL_RANK):
        os.environ.pop(setting.name, None)
    os.environ.update(
        {
            byteps.DMLC_ROLE.name: "worker",
            byteps.DMLC_NUM_WORKER.name: str(workers),
            byteps.DMLC_NUM_SERVER.name: str(servers),
            byteps.DMLC_ROOT_URI.name: network.LOOPBACK,
            byteps.DMLC_ROOT_PORT.name: str(port),
            byteps.DMLC_NODE_HOST.name: network.LOOPBACK,
            byteps.PS_SECRET.name: secrets.token_hex(32),
        }
    )
    os.environ.setdefault(byteps.PS_JOIN_TIMEOUT.name, _JOIN_SECONDS)
    threads = max(1, len(system.cpus()) // (workers * ranks_per_worker))
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def _service(role: str) -> Process:
    # With -P, a `byteps.py` or `secrets.py` in the current folder cannot stand in for the real one.
    arguments = [sys.executable, "-P", "-c", "import byteps.server"]
    return Process(f"the {role}", arguments, {**os.environ, byteps.DMLC_ROLE.name: role}, is_service=True)


def _variables_of(worker: int) -> dict[str, str]:
    variables = {**os.environ, settings.DMLC_WORKER_ID.name: str(worker)}
    if worker:  # On hosts of their own, the workers' timelines would not collide.
        variables[byteps.BYTEPS_TRACE_DIR.name] = os.path.join(
            byteps.BYTEPS_TRACE_DIR.get(), f"worker{worker}"
        )
    return variables
