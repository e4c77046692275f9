"""What the command line asks for, checked before any core is taken."""

import argparse
import re
from pathlib import Path

from localneuron import settings
from localneuron.errors import DeviceError, InputError
from localneuron.files import read_text
from localneuron.simulations import current_simulation

OPERATIONS = {
    **dict.fromkeys(("all_reduce", "allr"), "all_reduce"),
    **dict.fromkeys(("all_gather", "allg"), "all_gather"),
    **dict.fromkeys(("reduce_scatter", "redsct"), "reduce_scatter"),
    "sendrecv": "collective_permute",
    "alltoall": "all_to_all",
}
DATATYPES = {
    **{f"{sign}int{bits}": f"{sign}i{bits}" for bits in (8, 16, 32) for sign in ("u", "")},
    "fp16": "f16",
    "bf16": "bf16",
    "fp32": "f32",
}
STATISTIC = re.compile(r"avg|min|max|p(100|\d\d?(\.\d+)?)")
_LARGEST, _MOST_SIZES = 2**40, 10_000
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) *([kmgt]?)i?b?", re.IGNORECASE)


def size(text: str) -> int:
    """Every unit is a power of 1,024."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is no size such as 8, 512kb or 1G")
    nbytes = int(float(match[1]) * 1024 ** " kmgt".index(match[2].lower() or " "))
    if not 0 < nbytes <= _LARGEST:
        raise argparse.ArgumentTypeError(f"{text} is not from 1 byte to 1T")
    return nbytes


def statistic(text: str) -> str:
    if not STATISTIC.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not avg, min, max or a percentile such as p99")
    return text


def sizes(args: argparse.Namespace) -> list[int]:
    if args.minbytes > args.maxbytes:
        cause = f"--minbytes, {args.minbytes}, is above --maxbytes, {args.maxbytes}"
        raise InputError("Invalid sizes", cause=cause, fix="Give both: each is 32M by default.")
    if args.stepfactor == 1:
        raise InputError("Invalid --stepfactor", cause="a factor of 1 never reaches the end")
    step, found = args.stepbytes or max((args.maxbytes - args.minbytes) // 10, 1), [args.minbytes]
    while (
        following := found[-1] * args.stepfactor if args.stepfactor else found[-1] + step
    ) <= args.maxbytes:
        found.append(following)
        if len(found) > _MOST_SIZES:
            raise InputError(
                "Too many sizes", cause=f"there are over {_MOST_SIZES:,}", fix="Take longer steps."
            )
    return found


def check_nodes(args: argparse.Namespace) -> None:
    here = current_simulation().instance.type
    if here.chip.uses_neuron_cc or (not here.chip.training_degrees and args.nnodes > 1):
        raise DeviceError(
            f"nccom-test does not support {'several nodes of ' * bool(here.target)}{here.name}",
            cause="it runs on one Inf2 instance, or on any number of Trn1 or Trn2",
            fix=f"Choose another instance type with {settings.INSTANCE.name}.",
        )
    if args.nworkers % args.nnodes:
        raise InputError(
            "Invalid --nworkers", cause=f"{args.nnodes} nodes cannot share {args.nworkers} equally"
        )
    if args.nnodes == 1:
        return
    if (root := settings.RT_ROOT_COMM_ID).get() is None:
        fix = "Set it to this host and a free port, such as 127.0.0.1:44444."
        raise InputError(f"Several nodes need {root.name}", cause="it is not set", fix=fix)
    listed = Path.home() / "hosts"
    lines = read_text(listed, "hosts file").splitlines() if not args.hosts and listed.exists() else []
    hosts = args.hosts or [line for line in lines if line.partition("#")[0].strip()]
    if len(hosts) < args.nnodes:
        cause = f"{args.nnodes} nodes need as many hosts, and {len(hosts)} are named"
        raise InputError("Too few hosts", cause=cause, fix="Name them with --hosts, or in ~/hosts.")
