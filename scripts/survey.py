"""Find the modules, functions, commands, flags and variables that the manual names, and check each one.

`python scripts/survey.py MANUAL` reads the manual as plain text, and rewrites the table behind the
compatibility page. It exits with 1 if a name is absent and does not say so. Install every extra first.
"""

import csv
import importlib
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from localneuron import settings
from localneuron.cli.compatibility import manual
from localneuron.errors import NotBuiltError
from localneuron.frontends.torch.xla.unbuilt import is_unbuilt

PACKAGES = """
    byteps jax_neuronx libneuronxla mx_neuron neuronperf neuronx_distributed neuronx_distributed_inference
    neuronx_distributed_training neuronxcc tensorflow.neuron tensorflow_neuronx torch.neuron torch_neuron
    torch_neuronx torch_xla transformers_neuronx
""".split()
ALIASES = {
    "ncc": "neuronxcc.nki.compiler",
    "nisa": "neuronxcc.nki.isa",
    "nki": "neuronxcc.nki",
    "nl": "neuronxcc.nki.language",
    "nxd": "neuronx_distributed",
    "tfn": "tensorflow.neuron",
    "tfnx": "tensorflow_neuronx",
    "xm": "torch_xla.core.xla_model",
    "xmp": "torch_xla.distributed.xla_multiprocessing",
    "xp": "torch_xla.debug.profiler",
    "xr": "torch_xla.runtime",
}
# For each command: what its --help takes before it, and the first and last words of its reference.
COMMANDS = {
    "inference_demo": (["--model-type llama --task-type causal-lm run"], None),
    "mx_neuron_check_model.py": ([], None),
    "nccom-test": ([], ("## Using nccom-test", "## Examples")),
    "neuron-cc": (["compile", "list-operators"], ("## Neuron Compiler CLI\n", "### Mixed precision and")),
    "neuron-gatherinfo.py": ([], ("## 6.5.2 Using Neuron GatherInfo", "This document is relevant")),
    "neuron-ls": ([], ("### neuron-ls CLI", "Examples")),
    "neuron-monitor": ([], ("#### neuron-monitor CLI", "\n##")),
    "neuron-monitor-cloudwatch.py": ([], None),
    "neuron-monitor-k8s-info.py": ([], None),
    "neuron-monitor-prometheus.py": ([], None),
    "neuron-profile": (["capture", "inspect", "view"], ("## CLI reference\n", "FAQ")),
    "neuron-top": ([], None),
    "neuron_parallel_compile": ([], None),
    "neuronx-cc": (
        ["compile", "list-operators"],
        ("#### Neuron Compiler CLI Reference", "This document is relevant"),
    ),
    "tf-neuron-auto-multicore": ([], None),
    "tf_neuron_check_model.py": ([], None),
}
NOT_NAMES = Path(__file__).with_name("survey_misprints.txt")
_FLAG = r"(?<![\w-])--[a-zA-Z][\w-]+"


def python_names(text: str) -> Iterator[str]:
    roots = "|".join(map(re.escape, [*sorted(PACKAGES, key=len, reverse=True), *ALIASES]))
    for root, rest in re.findall(rf"(?<![\w./-])({roots})((?:\.[A-Za-z_]\w*)+)", text):
        yield ALIASES.get(root, root) + rest
    for module, names in re.findall(rf"from ((?:{roots})[\w.]*) import +(\([^)]*\)|.*)", text):
        root, dot, rest = module.partition(".")
        for name in re.findall(r"(?:^|[,(])\s*(\w+)", re.sub(r"#.*", "", names)):
            yield f"{ALIASES.get(root, root)}{dot}{rest}.{name}"


def flags(text: str) -> Iterator[str]:
    lines = re.sub(r"\\\s*\n", " ", text)
    for command, (_, reference) in COMMANDS.items():
        passages = re.findall(
            rf"(?m)^[\s$]*{re.escape(command)} ((?:(?!\s-- |python|torchrun)[^|\n])*)", lines
        )
        if reference:
            passages.append(text.split(reference[0], 1)[1].split(reference[1], 1)[0])
        yield command
        yield from (f"{command} {flag}" for flag in re.findall(_FLAG, " ".join(passages)))


def names_in(text: str) -> list[tuple[str, str]]:
    text = re.sub(r"\n\s*↪ ?", "", text).replace("\\_", "_")  # Wrapped lines, and Markdown's escapes.
    variables = re.findall(r"(?<![\w$])\$?((?:NEURON|NEURONCORE|NEURONX|XLA)_[A-Z0-9_]*[A-Z0-9])\b", text)
    found = {"python": python_names(text), "command": flags(text), "variable": variables}
    skipped = {word for line in NOT_NAMES.read_text().splitlines() for word in line.partition("#")[0].split()}
    named = ((kind, name) for kind, names in found.items() for name in names)
    return sorted({(kind, name) for kind, name in named if name.replace(" ", ":") not in skipped})


def _python_status(name: str) -> str:
    words = name.split(".")
    found = None
    try:
        for count, word in enumerate(words, 1):
            has_it = found is not None and hasattr(found, word)
            found = getattr(found, word) if has_it else importlib.import_module(".".join(words[:count]))
            if is_unbuilt(found):
                return manual.NOT_BUILT
    except NotBuiltError:
        return manual.NOT_BUILT
    except ImportError:
        return manual.MISSING
    return manual.BUILT


@cache
def _help_of(command: str) -> str:
    calls = (
        [Path(sys.executable).with_name(command), *words.split(), "--help"]
        for words in ["", *COMMANDS[command][0]]
    )
    return " ".join(subprocess.run(call, capture_output=True, text=True).stdout for call in calls)


def _command_status(name: str) -> str:
    command, _, flag = name.partition(" ")
    is_installed = command in metadata.distribution("localneuron").entry_points.names
    is_known = is_installed and (not flag or flag in re.findall(_FLAG, _help_of(command)))
    return manual.BUILT if is_known else manual.MISSING


def _variable_status(name: str) -> str:
    effect = next((setting.effect for setting in settings.declared() if setting.name == name), None)
    return (
        manual.MISSING
        if effect is None
        else manual.NO_EFFECT
        if effect.startswith("No effect")
        else manual.BUILT
    )


def status(kind: str, name: str) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {"python": _python_status, "command": _command_status, "variable": _variable_status}[kind](
            name
        )


if __name__ == "__main__":
    rows = [(kind, name, status(kind, name)) for kind, name in names_in(Path(sys.argv[1]).read_text())]
    with manual.TABLE.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    missing = [name for _, name, found in rows if found == manual.MISSING]
    print(f"{len(rows)} names, {len(missing)} missing", *missing, sep="\n")
    sys.exit(bool(missing))
