"""Start the programs beside this file as jobs."""

from contextlib import ExitStack
from pathlib import Path

from localneuron.network import reserved_port
from support import EXACT, command

PROGRAMS = Path(__file__).with_name("programs")
QUIET = {"NEURON_CC_FLAGS": f"{EXACT} --log_level=ERROR"}
_reservations = ExitStack()


def free_port():
    """It stays reserved, or a test that runs beside this one could take it while the job starts."""
    return _reservations.enter_context(reserved_port())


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
