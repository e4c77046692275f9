"""The files that `TORCH_NEURONX_PRESERVE_COMPILATION_ARTIFACTS` keeps for debugging."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import fx

from localneuron.compiler.errors import CompileError
from localneuron.compiler.program import Program
from localneuron.files import atomic_write, make_folder
from localneuron.frontends.torch.native.compile import metrics
from localneuron.graph import printer
from localneuron.settings import torch_compile


def _keep(folder: str, name: str, data: Callable[[], bytes]) -> None:
    if torch_compile.PRESERVE_ARTIFACTS.get():
        with atomic_write(make_folder(Path(torch_compile.DEBUG_DIR.get(), folder)) / name) as file:
            file.write(data())


def _text(program: Program) -> bytes:
    return printer.to_text(program.graph, aliases=program.aliases).encode()


def keep_graph(name: str, module: fx.GraphModule, program: Program) -> None:
    name = name.replace("/", "_")  # A model's name is often that of a repository.
    folder = f"neuron_dynamo_backend/rank{metrics.get_rank()}/{name}"
    _keep(f"{folder}/fx_graphs", f"{name}.txt", lambda: module.print_readable(print_output=False).encode())
    _keep(f"{folder}/stablehlo", f"{name}.mlir", lambda: _text(program))


@contextmanager
def of_compile(key: str, program: Program, flags: Sequence[str]) -> Iterator[Callable[[bytes], None]]:
    """Keep a compile's input and its log, and yield the function that keeps its NEFF."""
    folder = f"neuronx-cc/{key}"

    def keep_log(outcome: str) -> None:
        command = shlex.join(["neuronx-cc", "compile", "module.mlir", "--framework=XLA", *flags])
        _keep(folder, "log-neuron-cc.txt", f"{command}\n{outcome}\n".encode)

    _keep(folder, "module.mlir", lambda: _text(program))
    try:
        yield lambda neff: _keep(folder, "module.neff", lambda: neff)
    except CompileError as error:
        keep_log(f"{error}\nCompiler status ERROR")
        raise
    keep_log("Compiler status PASS")
