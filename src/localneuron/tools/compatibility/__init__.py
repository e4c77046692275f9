"""`localneuron compatibility`: the compatibility page, made from the code's own tables."""

import argparse
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import ModuleType

from localneuron import settings, versions
from localneuron.tools.compatibility import areas, behaviours, manual

_INTRODUCTION = f"""\
# Compatibility with Neuron {versions.SDK}

`localneuron compatibility` prints this page from the code's tables; do not edit it by hand. The evidence for
a behaviour is the *manual*, a *public log* of a real run, or *inferred* where neither speaks.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    print(page(), end="")
    return 0


def _section(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    table = "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)
    return f"\n## {title}\n\n{table}"


def _code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _modules_of(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def page() -> str:
    from localneuron.compiler import flags, operators

    tables = [behaviours, *_modules_of(areas)]
    refused: dict[operators.Refusal, list[str]] = defaultdict(list)
    for name, refusal in operators.REFUSED.items():
        refused[refusal].append(name)
    refused[operators.CONTROL_FLOW].append("while")
    refused[operators.COMPLEX] += ["complex64", "complex128"]
    refused[operators.DYNAMIC_SHAPE] += ["nonzero", "masked_select", "unique", "x[mask]"]
    internal = _code(f"{prefix}*" for prefix in flags.UNDOCUMENTED_PREFIXES)
    return _INTRODUCTION + "".join(
        [
            _section("Not built", ["Part", "What happens"], (row for t in tables for row in t.NOT_BUILT)),
            _section(
                "The manual's names",
                ["Part", "Named", "Built", "No effect", "Say that they are not"],
                manual.summary(),
            ),
            _section(
                "What the device refuses",
                ["What", "Such as", "Way round", "Evidence"],
                ([r.what.capitalize(), _code(names), r.fix, r.evidence] for r, names in refused.items()),
            ),
            *(
                _section(area, ["Behaviour", "Evidence"], rows)
                for t in tables
                for area, rows in t.BEHAVIOURS.items()
            ),
            _section(
                "Arguments with no effect", ["Argument", "Why"], (row for t in tables for row in t.NO_EFFECT)
            ),
            _section(
                "Compiler flags",
                ["Flag", "Values", "Effect", "Evidence"],
                [
                    *(
                        [_code(f.names), _code(f.keywords.get("choices", ())), f.effect, f.evidence]
                        for f in flags.FLAGS
                    ),
                    [internal, "", "No effect but a warning.", "public log"],
                ],
            ),
            _section(
                "Environment variables",
                ["Variable", "Values", "Effect"],
                ([_code([setting.name]), setting.legal, setting.effect] for setting in settings.declared()),
            ),
        ]
    )
