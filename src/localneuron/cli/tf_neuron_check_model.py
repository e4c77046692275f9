"""`tf_neuron_check_model.py`: list the operations of a SavedModel, compiled or not."""

import sys
from collections.abc import Sequence
from pathlib import Path

from localneuron.cli.check_model import Operation, Subgraph, arguments, report
from localneuron.cli.command import run_command

_NEURON_OP = "NeuronOp"
_EXCLUDED = """
Placeholder PlaceholderWithDefault NoOp Const Identity IdentityN VarHandleOp VarIsInitializedOp
AssignVariableOp ReadVariableOp StringJoin ShardedFilename SaveV2 MergeV2Checkpoints RestoreV2 PartitionedCall
StatefulPartitionedCall EnsureShape
""".split()


def _run(words: Sequence[str] | None) -> int:
    given = arguments("tf_neuron_check_model.py", "a SavedModel's folder", words)
    from localneuron.frontends.tensorflow import files, neuron_op
    from localneuron.frontends.tensorflow.placement import INF1_OPERATORS

    nodes = files.inference_nodes(files.read_saved_model(Path(given.model_path)))
    types = ((node.name, _NEURON_OP if neuron_op.is_neuron_op(node) else node.op) for node in nodes)
    supported = INF1_OPERATORS | {_NEURON_OP}
    operations = [Operation(name, type, type in supported) for name, type in types if type not in _EXCLUDED]
    subgraphs = [
        Subgraph(each.name, each.pipeline_cores, [Operation(*pair, True) for pair in each.operations.items()])
        for _, each in neuron_op.descriptions_in(nodes)
    ]
    print(report(operations, subgraphs, _EXCLUDED, _NEURON_OP, given.show_names, given.expand_subgraph))
    return 0


def main(words: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(words))


if __name__ == "__main__":
    sys.exit(main())
