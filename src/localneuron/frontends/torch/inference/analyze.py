"""`torch_neuronx.analyze`."""

from collections.abc import Callable, Collection
from typing import Any

from localneuron import differences
from localneuron.frontends.torch.inference.inlining import copy_nodes
from localneuron.frontends.torch.inference.operator_graph import OpCall, operator_graph
from localneuron.frontends.torch.inference.support import check_support
from localneuron.frontends.torch.tracing.pipeline import Folder, arguments_of
from localneuron.targets import releases

differences.Harmless(
    "`max_workers` and `is_hf_transformers` of `analyze` have no effect: it uses one process.", "manual"
)


def analyze(
    func: Callable[..., Any],
    example_inputs: Any,
    compiler_workdir: Folder | None = None,
    additional_ignored_ops: Collection[str] = frozenset(),
    max_workers: int = 4,
    is_hf_transformers: bool = False,
    cleanup: bool = False,
) -> dict[str, Any]:
    """Report which operators of `func` the device supports, as a dict that can be written as JSON.

    Args:
        func: A module or a function. It is run on the CPU.
        example_inputs: As for `trace`.
        compiler_workdir: A folder in which to leave the HLO of each distinct operator.
        additional_ignored_ops: Names such as "aten::sort", which are neither checked nor counted.
        max_workers: No effect: operators are checked one after another, in this process.
        is_hf_transformers: No effect, for the same reason.
        cleanup: Leave nothing in `compiler_workdir`.
    """
    graph = operator_graph(func, arguments_of(func, example_inputs))
    support = check_support(graph, (), additional_ignored_ops, None if cleanup else compiler_workdir)
    return {
        "torch_neuronx_version": releases.selected().torch_neuronx,
        "neuronx_cc_version": releases.selected().neuronx_cc,
        "support_percentage": f"{support.fraction:.2%}",
        "supported_operators": support.counts,
        "unsupported_operators": [
            {"kind": op.kind, "failureAt": stage, "call": op.call, "opGraph": _graph_text(op)}
            for op, stage in support.refused.items()
        ],
    }


def _graph_text(op: OpCall) -> str:
    graph, copies = copy_nodes(dict.fromkeys(op.node.inputs()), [op.node], keep_shapes=True)
    for value in op.node.outputs():
        graph.registerOutput(copies[value])
    return graph.str(False)
