"""What the check-model scripts share: their arguments, and their tables of a model's operations."""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from localneuron import differences

differences.Harmless(
    "The check-model scripts have the manual's tables and totals, under shorter notes.", "manual"
)
differences.Harmless("`tf_neuron_check_model.py` reads TensorFlow 2's SavedModels too.", "manual")


class Operation(NamedTuple):
    name: str
    type: str
    is_supported: bool


class Subgraph(NamedTuple):
    name: str
    cores: int
    operations: Sequence[Operation]


def arguments(prog: str, path_help: str, words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=prog, description="List a model's operations, and which Inf1 takes."
    )
    parser.add_argument("model_path", help=path_help)
    parser.add_argument("--show_names", action="store_true", help="a line for each operation, not each type")
    parser.add_argument("--expand_subgraph", action="store_true", help="also list what each sub-graph holds")
    return parser.parse_args(words)


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    cells = [heads, ["-" * len(head) for head in heads], *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "   ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _operations(operations: Sequence[Operation], show_names: bool, indent: str = "") -> list[str]:
    """Tabulate operations. Those of a sub-graph are indented, and have no column for support."""
    heads = [*(["Op Name", "Op Type"] if show_names else ["Op Type", "Num Instances"]), "Neuron Supported ?"]
    counts = Counter((each.type, each.is_supported) for each in operations)
    rows = operations if show_names else [(type, count, ok) for (type, ok), count in counts.items()]
    width = 2 if indent else 3
    return _table(heads[:width], ([a, b, "Yes" if ok else "No"][:width] for a, b, ok in rows), indent)


def report(
    operations: Sequence[Operation],
    subgraphs: Sequence[Subgraph],
    excluded: Sequence[str],
    subgraph_type: str,
    show_names: bool,
    expand: bool,
) -> str:
    """Build the report. `excluded` are the types that compute nothing, which `operations` leaves out."""
    found = f"* Found {len(subgraphs)} Neuron subgraph(s) ({subgraph_type}(s)) in this compiled model."
    lines = [
        found if subgraphs else "* This model is not compiled.",
        f"* Types left out: {list(excluded)}",
        "",
    ]
    lines += [*_operations(operations, show_names), ""]
    if not subgraphs:
        total, supported = len(operations), sum(each.is_supported for each in operations)
        percent = 100 * supported / (total or 1)
        return "\n".join(
            [
                *lines,
                f"* Total inference operations: {total}",
                f"* Total Neuron supported inference operations: {supported}",
                f"* Percent of total inference operations supported by Neuron: {percent:.1f}",
            ]
        )
    most = max(each.cores for each in subgraphs)
    lines += [f"* Please run this model on Inf1 instance with at least {most} NeuronCore(s).", ""]
    table = _table(["Subgraph Name", "Num Pipelined NeuronCores"], (each[:2] for each in subgraphs))
    lines += table[:2]
    for row, subgraph in zip(table[2:], subgraphs, strict=True):
        lines += [row, *(_operations(subgraph.operations, show_names, "    ") if expand else ())]
    return "\n".join(lines)
