"""Start the programs beside this file as jobs."""

from pathlib import Path

from support import EXACT, command
from torch_xla.utils.utils import get_free_tcp_ports

PROGRAMS = Path(__file__).with_name("programs")
QUIET = {"NEURON_CC_FLAGS": f"{EXACT} --log_level=ERROR"}


def free_port():
    return get_free_tcp_ports()[0]


def torchrun_words(ranks, program, *arguments):
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return ["torchrun", f"--nproc_per_node={ranks}", *address, PROGRAMS / program, *arguments]


def torchrun(ranks, program, *arguments, **keywords):
    return command(*torchrun_words(ranks, program, *arguments), **QUIET | keywords)


def forked(ranks, program, *arguments, **keywords):
    """Through `torch_xla.launch`, whose forked workers spare an import each."""
    variables = QUIET | {"NEURONCORE_NUM_DEVICES": str(ranks)} | keywords
    return command("python", PROGRAMS / program, *arguments, **variables)


def succeeded(result):
    assert result.returncode == 0, result.stderr[-6000:]
    return result
