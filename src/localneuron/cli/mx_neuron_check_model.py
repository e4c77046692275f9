"""`mx_neuron_check_model.py`: list the operations of an MXNet model, compiled or not."""

import sys
from collections.abc import Sequence

from localneuron.cli.check_model import Operation, Subgraph, arguments, report
from localneuron.cli.command import run_command
from localneuron.frontends.mxnet import symbol
from localneuron.frontends.mxnet.symbol import CORES, SUBGRAPH, VARIABLE

_SUFFIX = "-symbol.json"


def _operations(graph: symbol.Graph) -> list[Operation]:
    return [Operation(node.name, node.op, node.is_supported) for node in graph.operators]


def _cores(node: symbol.Node) -> int:
    text = node.attrs.get(CORES, "")
    return int(text) if text.isdecimal() and len(text) < 4 else 1


def _run(words: Sequence[str] | None) -> int:
    given = arguments("mx_neuron_check_model.py", f"the model's prefix: what comes before {_SUFFIX}", words)
    graph = symbol.load(given.model_path.removesuffix(_SUFFIX) + _SUFFIX)
    subgraphs = [Subgraph(x.name, _cores(x), _operations(x.subgraph)) for x in graph.nodes if x.subgraph]
    print(
        report(_operations(graph), subgraphs, [VARIABLE], SUBGRAPH, given.show_names, given.expand_subgraph)
    )
    return 0


def main(words: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(words))


if __name__ == "__main__":
    sys.exit(main())
