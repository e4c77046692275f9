"""Find out which operators of a graph the device supports, by compiling each with its actual arguments."""

import logging
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from localneuron.compiler import workdir
from localneuron.compiler.errors import CompileError
from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import run_passes
from localneuron.errors import DeviceWarning, NotBuiltError
from localneuron.frontends.common import default_options
from localneuron.frontends.torch.inference.operator_graph import OperatorGraph, Step, Value
from localneuron.frontends.torch.tracing.capture import capture
from localneuron.frontends.torch.tracing.pipeline import Folder
from localneuron.observe import journal

log = logging.getLogger("Neuron")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not (log.propagate and logging.root.handlers):
            print(f"{record.name}: {self.format(record)}", file=sys.stderr)


log.addHandler(_Console())


LOWERING, COMPILING = "Lowering to HLO", "neuronx-cc"


@dataclass
class Support:
    variables: set[Value]  # The tensors that can differ from call to call.
    supported: list[Step] = field(default_factory=list)
    refused: dict[Step, str] = field(default_factory=dict)  # With the stage that refuses it.

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(step.kind for step in self.supported))

    @property
    def total(self) -> int:
        return len(self.supported) + len(self.refused)

    @property
    def fraction(self) -> float:
        return len(self.supported) / self.total if self.total else 1.0


def variables_of(graph: OperatorGraph, weights_vary: bool) -> set[Value]:
    overwritten = {graph.storage(x) for written in graph.written.values() for x in written}
    variables = {x for x in graph.examples if x not in graph.glue and graph.storage(x) in overwritten}
    variables.update(graph.inputs, graph.weights if weights_vary else ())
    for step in graph.steps:
        read = [*graph.operands(step), *(x for x, only_size in graph.consulted(step) if not only_size)]
        if step.node.isNondeterministic() or not variables.isdisjoint(read):
            variables.update(step.outputs)
    return variables


def check_support(
    graph: OperatorGraph,
    words: Sequence[str],
    ignored: Collection[str],
    folder: Folder | None,
    *,
    may_be_unbuilt: Collection[str] = (),
    weights_vary: bool = False,
    options: Options | None = None,
    among: Collection[Step] | None = None,
) -> Support:
    """`words` are the compiler's flags, or else `options`. `folder` gets each distinct operator's HLO.

    Only the operators `among` those given are asked about, if any are given.
    """
    options = options or default_options(words)
    support = Support(variables_of(graph, weights_vary))
    verdicts: dict[Hashable, str | None] = {}
    for step in graph.steps:
        if step.kind in ignored or (among is not None and step not in among):
            continue
        key = step.kind, *(_signature(graph, x, support.variables) for x in step.node.inputs())
        if key not in verdicts:
            kept = Path(folder, f"{len(verdicts)}_{step.kind.partition('::')[2]}") if folder else None
            try:
                verdicts[key] = _failure(graph, step, support.variables, options, words, kept)
            except NotBuiltError as error:
                if step.kind in may_be_unbuilt:
                    continue
                raise NotBuiltError(
                    f"Whether the device supports {step.kind} is not known here",
                    cause=f"{error.text}. It is called from {step.call.partition(chr(10))[0]}",
                    fix="List it in additional_ignored_ops, or in the partitioner's ops_to_partition.",
                ) from None
        if stage := verdicts[key]:
            support.refused[step] = stage
        else:
            support.supported.append(step)
    return support


def _signature(graph: OperatorGraph, value: Value, variables: set[Value]) -> Any:
    if value.node().kind() == "prim::ListConstruct":
        return tuple(_signature(graph, item, variables) for item in value.node().inputs())
    example = graph.examples[value]
    return (
        (example.shape, example.dtype, value in variables) if isinstance(example, Tensor) else repr(example)
    )


def _failure(
    graph: OperatorGraph,
    step: Step,
    variables: set[Value],
    options: Options,
    words: Sequence[str],
    folder: Path | None,
) -> str | None:
    inputs = [x for x in dict.fromkeys(graph.operands(step)) if x in variables]

    def alone(*tensors: Tensor) -> list[Tensor]:
        return graph.run_on_device(step, dict(zip(inputs, tensors, strict=True)))

    stage = LOWERING
    with warnings.catch_warnings(), journal.suspended():
        warnings.simplefilter("ignore", DeviceWarning)  # They would be about this operator in isolation.
        try:
            program = capture(alone, tuple(graph.examples[x] for x in inputs), options).program
            stage = COMPILING
            if folder:
                workdir.write_inputs(workdir.create(folder), program, options, words)
            run_passes(program, options)
        except CompileError:
            return stage
    return None
