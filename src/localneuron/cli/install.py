"""`localneuron install`: install a client of the Neuron SDK into this environment, with no CUDA download.

The clients pin AWS's packages, or a CUDA build of an older torch, so pip alone cannot install them here.
"""

import argparse
import importlib
import shlex
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from packaging.requirements import Requirement


class Client(NamedTuple):
    package: str  # Installed without its own requirements.
    # These replace the package's requirements of the same name. Without the pins, pip searches for minutes.
    requirements: tuple[str, ...]
    left_out: tuple[str, ...] = ()  # Requirements that clash with localneuron's, or that only a GPU needs.
    bare: tuple[str, ...] = ()  # Requirements whose own requirements would bring CUDA.


_LIBRARIES = "transformers~=4.57.1", "huggingface_hub==0.36.*"

CLIENTS = {
    "optimum-neuron": Client(
        "optimum-neuron==0.4.5",
        (
            *_LIBRARIES,
            *"accelerate==1.8.1 datasets==4.1.* diffusers==0.35.* evaluate==0.4.3 peft==0.17.0".split(),
            *"sentence-transformers==5.1.* sentencepiece trl==0.24.0".split(),
        ),
    ),
    "optimum-neuron-0.3": Client(
        "optimum-neuron==0.3.0",
        (
            *"datasets==4.1.* diffusers==0.34.0 evaluate==0.4.3 huggingface_hub==0.36.* peft==0.16.0".split(),
            *"protobuf sentence-transformers==5.1.* sentencepiece trl==0.11.4".split(),
        ),
        left_out=("numpy",),
    ),
    "vllm": Client(
        "vllm==0.11.0",
        (*_LIBRARIES, "frozendict", "mistral_common"),
        left_out=tuple(
            "ninja numba opencv-python-headless ray torch torchaudio torchvision xformers".split()
        ),
        bare=("compressed-tensors", "xgrammar"),
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("clients", nargs="+", choices=list(CLIENTS), metavar="CLIENT", help="%(choices)s")
    parser.epilog = "It runs pip, and may replace the environment's transformers with an older one."


def _parse(text: str) -> "Requirement":
    from packaging.requirements import Requirement  # Here, since every command imports this module.

    return Requirement(text)


def requirements_of(package: str, extra: str = "") -> Iterator["Requirement"]:
    """Yield what an installed package needs on this machine, with at most one of its extras."""
    for requirement in map(_parse, metadata.requires(package) or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            yield requirement


def needs(client: Client) -> dict[str, "Requirement"]:
    """Return what an installed client needs here, by package name."""
    from packaging.utils import canonicalize_name

    listed = [*requirements_of(_parse(client.package).name), *map(_parse, client.requirements)]
    named = {str(canonicalize_name(each.name)): each for each in listed}
    return {name: each for name, each in named.items() if name not in client.left_out}


def _pip(*words: str) -> None:
    command = [sys.executable, "-m", "pip", "install", *words]
    print(shlex.join(command), flush=True)
    subprocess.run(command, check=True)


def _install(client: Client) -> None:
    _pip("--no-deps", client.package)
    importlib.invalidate_caches()
    wanted = needs(client)
    bare = [str(wanted.pop(name)) for name in client.bare]
    # These keep pip from replacing NumPy, or a CPU build of torch with a newer one for CUDA.
    kept = [*requirements_of("localneuron"), f"torch=={metadata.version('torch')}"]
    _pip("--no-warn-conflicts", *map(str, [*kept, *wanted.values()]))
    if bare:
        _pip("--no-deps", *bare)


def run(args: argparse.Namespace) -> int:
    try:
        for name in args.clients:
            _install(CLIENTS[name])
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0
