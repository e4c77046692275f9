"""`libneuronxla.neuron_cc_wrapper.main`: `neuronx-cc compile`, behind the compile cache."""

import sys
from collections.abc import Sequence
from pathlib import Path

from localneuron import differences
from localneuron.cli.command import run_command
from localneuron.compiler import flags
from localneuron.files import atomic_write
from localneuron.frontends.libneuronxla import neuron_xla_compile

differences.Harmless(
    "Graphs compile inside the process, which never starts a `neuron_cc_wrapper` command. That module's "
    "`main` takes the arguments of `neuronx-cc compile` and the cache's flags.",
    "inferred",
)


def _run(arguments: list[str]) -> int:
    parser = flags.Parser(prog="neuron_cc_wrapper", allow_abbrev=False)
    parser.add_argument("--framework", choices=["XLA"])
    parser.add_argument("--target", required=True)
    parser.add_argument("--output", default="file.neff")
    given, words = parser.parse_known_args(arguments[arguments[:1] == ["compile"] :])
    models = flags.parse_exactly(words)[1]
    if len(models) != 1:
        raise flags.usage_error(f"name one HLO file, not {len(models)}")
    try:
        module = Path(models[0]).read_bytes()
    except OSError as error:
        raise flags.usage_error(f"cannot read {models[0]}: {error.strerror}") from None
    words.remove(models[0])
    neff = neuron_xla_compile(module, words, platform_target=given.target)
    with atomic_write(given.output) as file:
        file.write(neff)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(list(sys.argv[1:] if arguments is None else arguments)))
