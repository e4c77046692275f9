"""`torch_neuronx.analyze`: find the supported operators, by compiling each with its actual arguments."""

import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from localneuron import differences
from localneuron.compiler import workdir
from localneuron.compiler.errors import CompileError
from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import run_passes
from localneuron.errors import DeviceWarning, NotBuiltError
from localneuron.frontends.common import default_options
from localneuron.frontends.torch.inference.inlining import copy_nodes
from localneuron.frontends.torch.inference.operator_graph import OpCall, OperatorGraph, Value, operator_graph
from localneuron.frontends.torch.tracing.capture import capture
from localneuron.frontends.torch.tracing.pipeline import Folder, arguments_of
from localneuron.observe import journal
from localneuron.targets import releases

log = logging.getLogger("Neuron")


class _Console(logging.Handler):
    """Prints the `Neuron` log if nothing else would. Scripts set only its level, and expect its lines."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not (log.propagate and logging.root.handlers):
            print(f"{record.name}: {self.format(record)}", file=sys.stderr)


log.addHandler(_Console())


LOWERING, COMPILING = "Lowering to HLO", "neuronx-cc"


@dataclass
class Support:
    """Which operators of a graph the device supports."""

    variables: set[Value]  # The tensors that can differ from call to call.
    supported: list[OpCall] = field(default_factory=list)
    refused: dict[OpCall, str] = field(default_factory=dict)  # With the stage that refuses it.

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(op.kind for op in self.supported))

    @property
    def total(self) -> int:
        return len(self.supported) + len(self.refused)

    @property
    def fraction(self) -> float:
        return len(self.supported) / self.total if self.total else 1.0

    def log_share(self) -> None:
        counts = len(self.supported), self.total
        log.info("%.2f%% of arithmetic operations (%d of %d) are supported", 100 * self.fraction, *counts)


def variables_of(graph: OperatorGraph, weights_vary: bool) -> set[Value]:
    """Return the values that can differ from call to call."""
    overwritten = graph.overwritten_storages()
    variables = {x for x in graph.examples if x not in graph.glue and graph.storage(x) in overwritten}
    variables.update(graph.inputs, graph.weights if weights_vary else ())
    for op in graph.ops:
        read = [*graph.operands(op), *(x for x, only_size in graph.scalar_sources(op) if not only_size)]
        if op.node.isNondeterministic() or not variables.isdisjoint(read):
            variables.update(op.outputs)
    return variables


def check_support(
    graph: OperatorGraph,
    compiler_args: Sequence[str],
    ignored: Collection[str],
    folder: Folder | None,
    *,
    may_be_unbuilt: Collection[str] = (),
    weights_vary: bool = False,
    options: Options | None = None,
    among: Collection[OpCall] | None = None,
) -> Support:
    """Compile each operator by itself, with `options` if given and else with `compiler_args`.

    `folder` receives the HLO of each distinct operator. `among` limits which operators are checked.
    """
    options = options or default_options(compiler_args)
    support = Support(variables_of(graph, weights_vary))
    verdicts: dict[Hashable, str | None] = {}
    for op in graph.ops:
        if op.kind in ignored or (among is not None and op not in among):
            continue
        key = op.kind, *(_signature(graph, x, support.variables) for x in op.node.inputs())
        if key not in verdicts:
            kept = Path(folder, f"{len(verdicts)}_{op.kind.partition('::')[2]}") if folder else None
            try:
                verdicts[key] = _failing_stage(graph, op, support.variables, options, compiler_args, kept)
            except NotBuiltError as error:
                if op.kind in may_be_unbuilt:
                    continue
                raise NotBuiltError(
                    f"Whether the device supports {op.kind} is not known here",
                    cause=f"{error.text}. It is called from {op.call.partition(chr(10))[0]}",
                    fix="List it in additional_ignored_ops, or in the partitioner's ops_to_partition.",
                ) from None
        if stage := verdicts[key]:
            support.refused[op] = stage
        else:
            support.supported.append(op)
    return support


def _signature(graph: OperatorGraph, value: Value, variables: set[Value]) -> Any:
    if value.node().kind() == "prim::ListConstruct":
        return tuple(_signature(graph, item, variables) for item in value.node().inputs())
    example = graph.examples[value]
    return (
        (example.shape, example.dtype, value in variables) if isinstance(example, Tensor) else repr(example)
    )


def _failing_stage(
    graph: OperatorGraph,
    op: OpCall,
    variables: set[Value],
    options: Options,
    compiler_args: Sequence[str],
    folder: Path | None,
) -> str | None:
    """Compile one operator. Returns the stage that refuses it, or None."""
    inputs = [x for x in dict.fromkeys(graph.operands(op)) if x in variables]

    def alone(*tensors: Tensor) -> list[Tensor]:
        return graph.run_on_device(op, dict(zip(inputs, tensors, strict=True)))

    stage = LOWERING
    with warnings.catch_warnings(), journal.suspended():
        warnings.simplefilter("ignore", DeviceWarning)  # They would be about this operator in isolation.
        try:
            program = capture(alone, tuple(graph.examples[x] for x in inputs), options).program
            stage = COMPILING
            if folder:
                workdir.write_inputs(workdir.create(folder), program, options, compiler_args)
            run_passes(program, options)
        except CompileError:
            return stage
    return None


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
