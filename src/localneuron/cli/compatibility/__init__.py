"""`localneuron compatibility`: the compatibility page, made from the code's own tables."""

import argparse
from collections.abc import Iterable, Iterator, Sequence

from localneuron import differences, settings
from localneuron.cli.compatibility import declarations, manual, release_tables
from localneuron.cli.compatibility.declarations import Declaration
from localneuron.targets import releases

_LABELS: dict[type, str] = {
    differences.Refusal: "refused",
    differences.Removed: "refused",
    differences.Ended: "ended",
    differences.Deprecated: "deprecated",
    differences.WrongResult: "wrong result",
    differences.DeviceFault: "device fault",
    differences.PossibleRefusal: "may be refused",
    differences.Harmless: "harmless",
    differences.Matched: "same",
}

_INTRODUCTION = f"""\
# Compatibility with Neuron {releases.FIRST.name} to {releases.LATEST.name}

`localneuron compatibility` prints this page from declarations in the code; do not edit it by hand. Each
behaviour is of one kind:

| Kind | The real stack | A plain run | `localneuron check` |
| --- | --- | --- | --- |
| refused | raises | raises its error, with the line, the cause and a fix | an error |
| wrong result | silently differs from PyTorch on a CPU | does the same, and warns | an error |
| device fault | hangs, garbles values or loses data | does not, and warns | an error if it is certain |
| may be refused | perhaps refuses | runs, and warns | a warning |
| ended | is no longer supported by AWS | runs if the package is there, and warns | an error |
| deprecated | works, for now | gives the library's own warning, if it has one | a note |
| harmless | differs in nothing that a result depends on | keeps our way | nothing |
| same | does what the row says | does the same | nothing |

The evidence, strongest first, is a *public log* of a real instance, the *manual*, the *real library*
(torch-xla, NxD or BytePS) on a CPU, a *public client* that relies on it, or *inferred*.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def run(args: argparse.Namespace) -> int:
    print(page(), end="")
    return 0


def _section(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    table = "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)
    return f"\n## {title}\n\n{table}"


def _code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _behaviours(declared: Sequence[Declaration]) -> Iterator[str]:
    for area in dict.fromkeys(declarations.AREAS.values()):
        rows = [row for row in declared if row.area == area and row.kind in _LABELS]
        rows.sort(key=lambda row: list(_LABELS).index(row.kind))
        if rows:
            cells = ([row.summary, _LABELS[row.kind], row.detail] for row in rows)
            yield _section(area, ["Behaviour", "Kind", "Evidence"], cells)


def page() -> str:
    from localneuron.compiler import flags, refusals

    declared = declarations.read()

    def pairs(kind: type) -> list[list[str]]:
        return [[row.summary, row.detail] for row in declared if row.kind is kind]

    internal = _code(f"{prefix}*" for prefix in flags.UNDOCUMENTED_PREFIXES)
    return _INTRODUCTION + "".join(
        [
            *(_section(*table) for table in release_tables.tables()),
            _section(
                "Not built",
                ["Part", "Why (it raises `NotImplementedError`, unless this says otherwise)"],
                pairs(differences.NotBuilt),
            ),
            _section(
                "The manual's names",
                ["Part", "Named", "Built", "No effect", "Say that they are not"],
                manual.summary(),
            ),
            _section(
                "What the device refuses",
                ["What", "Such as", "Way round", "Evidence"],
                (
                    [r.what.capitalize(), _code(r.operators + r.examples), r.fix, r.evidence]
                    for r in refusals.REFUSALS
                ),
            ),
            *_behaviours(declared),
            _section(
                "Options that the predictions leave out", ["Option", "Why"], pairs(differences.IgnoredOption)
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
