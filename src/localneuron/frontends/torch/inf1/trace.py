"""`torch_neuron.trace`."""

import subprocess
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, events
from localneuron.compiler.errors import CompileError
from localneuron.compiler.flags import split
from localneuron.compiler.inf1 import flags
from localneuron.errors import DeviceError, DeviceValueError, listing
from localneuron.frontends.torch.inf1 import float16, packed
from localneuron.frontends.torch.inf1.float16 import Optimization
from localneuron.frontends.torch.inf1.partitions import (
    Limits,
    enable_dynamic_batching,
    fixed_embeddings,
    split_graph,
)
from localneuron.frontends.torch.inf1.support import (
    arguments_of,
    counts_of,
    graph_of,
    info_logging,
    log,
    name_of,
    place_of,
    support_of,
)
from localneuron.frontends.torch.inference.assembly import assemble
from localneuron.frontends.torch.inference.operator_graph import OpCall, OperatorGraph, Value
from localneuron.frontends.torch.inference.partitions import Partition, data_dependent_ops
from localneuron.frontends.torch.inference.support import Support
from localneuron.frontends.torch.tracing import tracer_rules
from localneuron.frontends.torch.tracing.pipeline import Folder, trace_whole
from localneuron.simulations import current_events

DICT_OUTPUT = differences.Refusal(
    "`torch.neuron.trace` refuses a dict as an output, unless `strict=False`.",
    "manual",
    fix="Pass strict=False, or return a tuple (return_dict=False).",
)
NOTHING_COMPILED = differences.Refusal(
    "A sub-graph that fails to compile runs on the CPU. If none compiles, the trace is aborted.", "public log"
)
LARGE_SUBGRAPH = differences.Refusal(
    "A sub-graph with 2 GiB of weights needs `separate_weights=True`.", "manual"
)
SHAPED_BY_DATA = differences.PossibleRefusal(
    "What follows an operator whose shape depends on data stays on the CPU. The real SDK may compile it for "
    "the example's shape.",
    fix="Keep the shape fixed with a mask, or leave these operators out with subgraph_builder_function.",
)
SMALL_MODEL = differences.PossibleRefusal("A whole model below `minimum_segment_size`, which we compile.")
TIMEOUT = differences.IgnoredOption(
    "`compiler_timeout` of `torch.neuron.trace`",
    "It is compared with this compiler's time, and the real one takes far longer.",
)
differences.Matched(
    "`torch.neuron.trace` compiles the listed operators, and leaves the others to the CPU.", "manual"
)
differences.Matched(
    "A `subgraph_builder_function`'s node has `name` and `type`; its name is a string.", "inferred"
)
differences.Harmless(
    "`compiler_workdir` has `graph_def.neff` and HLO for each sub-graph, and no GraphDef.", "public log"
)
differences.Harmless(
    "`check_trace`, `check_inputs`, `check_tolerance` and `optimize` of `torch.neuron.trace` have no effect: "
    "the model is traced once.",
    "manual",
)

MAX_INLINE_BYTES = 2**31 - 1  # Of a protobuf, in which the real compiler gets a sub-graph with its weights.
_UNSUPPORTED, _UNCHOSEN = "Inf1 does not support it", "subgraph_builder_function left it out"
_WITHOUT_EFFECT = frozenset({"check_inputs", "check_tolerance", "check_trace", "optimize"})


class UnsupportedOperatorError(DeviceError, AttributeError):
    """An unsupported operator. The real SDK raises AttributeError when it looks up the lowering."""


@dataclass(frozen=True)
class OperatorNode:
    """The argument of a `subgraph_builder_function`."""

    name: str  # As in "Net[]/Conv2d[stem.conv]/aten::_convolution_3": classes, paths, and the operator.
    type: str

    def kind(self) -> str:
        return self.type


def trace(
    model: Callable[..., Any],
    example_inputs: Any,
    fallback: bool = True,
    op_whitelist: Collection[str] | None = None,
    minimum_segment_size: int = 2,
    subgraph_builder_function: Callable[[OperatorNode], bool] | None = None,
    *,
    compiler_args: str | Sequence[str] | None = None,
    compiler_timeout: float | None = None,
    compiler_workdir: Folder | None = None,
    single_fusion_ratio_threshold: float = 0.6,
    dynamic_batch_size: bool = False,
    optimizations: Collection[Optimization] | None = None,
    separate_weights: bool = False,
    allow_no_ops_on_neuron: bool = False,
    strict: bool = True,
    verbose: int | str = 0,
    **jit_keywords: Any,
) -> torch.jit.ScriptModule:
    """Compile the operators of `model` that Inf1 takes, and return a ScriptModule that runs all of them.

    Args:
        model: A module or a function. A module is left as it was.
        example_inputs: A tensor, or a tuple or list of arguments. Their shapes and types are then fixed.
        fallback: Run the other operators on the CPU. If false, they raise an AttributeError.
        op_whitelist: Compile no operators but these, such as "aten::linear".
        minimum_segment_size: A sub-graph of fewer operators is left to the CPU.
        subgraph_builder_function: Says of each `OperatorNode` whether it may be compiled.
        compiler_args: Flags for `neuron-cc`, which apply to each sub-graph.
        compiler_timeout: Raise `subprocess.TimeoutExpired` if a sub-graph took more seconds to compile.
        compiler_workdir: A folder in which each sub-graph leaves a numbered folder with its NEFF.
        single_fusion_ratio_threshold: A sub-graph with a larger share of the operators is compiled alone.
        dynamic_batch_size: Take any size in dimension 0.
        optimizations: A list that may hold `Optimization.FLOAT32_TO_FLOAT16`.
        separate_weights: Allow a sub-graph to have 2 GiB of weights or more.
        allow_no_ops_on_neuron: Return a module even if all of it runs on the CPU.
        strict: If false, the model may return dicts.
        verbose: Print the compiler's log.
        jit_keywords: The checks of `torch.jit.trace`, which have no effect.
    """
    if unknown := sorted(jit_keywords.keys() - _WITHOUT_EFFECT):
        raise TypeError(f"trace() got an unexpected keyword argument {unknown[0]!r}")
    limits = Limits(minimum_segment_size, single_fusion_ratio_threshold)
    _check_arguments(limits, optimizations or ())
    args = split(compiler_args)
    if verbose:
        args = [f"--verbose={verbose if isinstance(verbose, str) else 'info'}", *args]
    compiler = _Compiler(args, compiler_workdir, compiler_timeout, separate_weights)
    inputs = originals = arguments_of(model, example_inputs)
    tracer_rules.check_inputs(inputs)
    if compiler_timeout is not None:
        TIMEOUT.note("compiler_timeout")
    if optimizations:
        model = float16.Float16Model(model, inputs)
        inputs = model.examples
    with torch.inference_mode(False), info_logging():
        graph = graph_of(model, inputs)
        _check_dicts(graph.structure, strict)
        tracer_rules.check_outputs(graph.structure)
        support = support_of(graph, compiler.options, op_whitelist)
        reasons = (
            _reasons(graph, support, subgraph_builder_function) if fallback else _refuse_unsupported(support)
        )
        while True:
            partitions = split_graph(graph, support.variables, reasons, limits)
            if not allow_no_ops_on_neuron and not any(each.on_device for each in partitions):
                raise _nothing_compiled(reasons)
            try:
                traced = compiler.module(model, inputs, graph, partitions, support.variables, reasons)
                break
            except CompileError as error:
                if not fallback:
                    raise error.of_inf1() from None
                log.warning("A sub-graph failed to compile, and will run on the CPU: %s", error.of_inf1())
                reasons.update(dict.fromkeys(compiler.latest, f"its sub-graph failed: {error.cause}"))
        _report(graph, support, partitions, reasons, limits)
        if dynamic_batch_size:
            enable_dynamic_batching(traced)
        return float16.with_input_casts(traced, originals) if optimizations else traced


def _check_arguments(limits: Limits, optimizations: Collection[Any]) -> None:
    size, ratio = limits
    for name, is_valid, legal in (
        ("minimum_segment_size", isinstance(size, int) and size >= 0, "a number of operators"),
        (
            "single_fusion_ratio_threshold",
            isinstance(ratio, int | float) and ratio >= 0,
            "a share, such as 0.6",
        ),
        (
            "optimizations",
            isinstance(optimizations, Collection) and all(isinstance(x, Optimization) for x in optimizations),
            "a list of members of torch_neuron.Optimization",
        ),
    ):
        if not is_valid:
            raise DeviceValueError(f"Invalid {name}", cause=f"it must be {legal}")


def _check_dicts(outputs: Any, strict: bool) -> None:
    """Refuse dict outputs under `strict`, as the real SDK's call of `torch.jit.trace` does."""
    if strict and isinstance(outputs, dict):
        DICT_OUTPUT.refuse(
            "Encountering a dict at the output of the tracer might cause the trace to be incorrect",
            cause="the model returns a dict, as those of transformers do by default",
        )
    for item in outputs if isinstance(outputs, tuple | list) else ():
        _check_dicts(item, strict)


def _reasons(
    graph: OperatorGraph, support: Support, chooses: Callable[[OperatorNode], bool] | None
) -> dict[OpCall, str]:
    reasons = data_dependent_ops(graph, support)
    if op := next((x for x in reasons if x not in support.refused), None):
        SHAPED_BY_DATA.warn(
            f"{name_of(op)} takes a tensor whose size depends on data",
            cause="it runs on the CPU here, and the real SDK may compile it for the example's size alone",
            source=op.source,
        )
    for number, op in enumerate(graph.ops):
        name = f"{op.node.scopeName()}/{name_of(op)}_{number}".removeprefix("/")
        if chooses and not chooses(OperatorNode(name, name_of(op))):
            reasons[op] = _UNCHOSEN
    return reasons | dict.fromkeys(support.refused, _UNSUPPORTED)


def _refuse_unsupported(support: Support) -> dict[OpCall, str]:
    if support.refused:
        raise UnsupportedOperatorError(
            f"Operators are not supported by Neuron: {', '.join(counts_of(support.refused))}",
            cause=f"fallback is off, and Inf1 lacks{listing(dict.fromkeys(map(place_of, support.refused)))}",
            fix="Pass fallback=True, so that they run on the CPU, or replace them.",
            source=next(iter(support.refused)).source,
        )
    return {}


def _nothing_compiled(reasons: Mapping[OpCall, str]) -> DeviceError:
    lines = dict.fromkeys(f"{place_of(op)}: {reason}" for op, reason in reasons.items())
    return NOTHING_COMPILED.error(
        "No operations were successfully partitioned and compiled to neuron for this model - aborting trace!",
        cause=f"all would run on the CPU{listing(lines)}" if lines else "no operator reads an input",
        fix="Replace those operators, or lower minimum_segment_size.",
    )


class _Compiler:
    """Compiles the sub-graphs of one `trace` call."""

    def __init__(self, args: list[str], folder: Folder | None, timeout: float | None, is_large: bool) -> None:
        self.options = flags.parse(args)
        self.latest: list[OpCall] = []  # The operators of the sub-graph being compiled.
        self._args, self._folder, self._timeout, self._is_large = args, folder, timeout, is_large

    def module(
        self,
        model: Callable[..., Any],
        inputs: tuple,
        graph: OperatorGraph,
        partitions: list[Partition],
        variables: set[Value],
        on_cpu: Collection[OpCall],
    ) -> torch.jit.ScriptModule:
        def trace_part(number: int, part: Callable[..., Any], examples: tuple) -> torch.jit.ScriptModule:
            self.latest = partitions[number - 1].ops
            self._check_size([graph.examples[x] for x in partitions[number - 1].inputs if x not in variables])
            return self._trace(number, part, examples, "" if part is model else f"partition_{number}")

        if on_cpu or len(partitions) != 1 or any(packed.NAMESPACE in op.kind for op in graph.ops):
            passed = variables | fixed_embeddings(graph, variables, on_cpu)
            return assemble(graph, inputs, partitions, passed, {}, trace_part)
        return trace_part(1, model, inputs)

    def _check_size(self, constants: list[Tensor]) -> None:
        nbytes = sum(
            {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in constants}.values()
        )
        if nbytes > MAX_INLINE_BYTES and not self._is_large:
            raise LARGE_SUBGRAPH.error(
                "Error parsing message with type 'tensorflow.GraphDef'",
                cause=f"a sub-graph has {nbytes:,} bytes of weights, and a protobuf holds less than 2 GiB",
                fix="Pass separate_weights=True.",
            )

    def _trace(
        self, number: int, part: Callable[..., Any], examples: tuple, name: str
    ) -> torch.jit.ScriptModule:
        began, folder = time.monotonic(), self._folder and Path(self._folder, str(number))
        traced = trace_whole(
            part,
            examples,
            compiler_workdir=folder or None,
            compiler_args=self._args,
            options=self.options,
            name=name,
            is_checked=True,
        )
        if self._timeout is not None and time.monotonic() - began > self._timeout:
            raise subprocess.TimeoutExpired(["neuron-cc", "compile", *self._args], self._timeout)
        return traced


def _report(
    graph: OperatorGraph,
    support: Support,
    partitions: list[Partition],
    reasons: Mapping[OpCall, str],
    limits: Limits,
) -> None:
    compiled = [op for op in graph.ops if op not in reasons]
    total, count = len(graph.ops), sum(each.on_device for each in partitions)
    figures = total, len(compiled), 100 * len(compiled) / max(total, 1)
    log.info(
        "Number of arithmetic operators (post-compilation) before = %d, compiled = %d, "
        "percent compiled = %.2f%%",
        *figures,
    )
    log.info("Neuron successfully compiled %d sub-graphs", count)
    log.info("Compiled these operators (and operator counts) to Neuron:")
    for name, times in counts_of(compiled).items():
        log.info(" => %s: %d", name, times)
    if reasons:
        log.info("Not compiled operators (and operator counts) to Neuron:")
    kinds = Counter((name_of(op), op in support.refused, reason) for op, reason in reasons.items())
    for (name, is_refused, reason), times in sorted(kinds.items()):
        log.info(" => %s: %d %s", name, times, "[not supported]" if is_refused else f"[supported] ({reason})")
    for op in support.refused:
        current_events().record(events.Fallback(name_of(op), op.source))
    if count and total < limits.minimum_segment_size:
        SMALL_MODEL.warn(
            "The whole model is below minimum_segment_size",
            cause="it was compiled here, and the real SDK may find nothing to compile",
            fix=f"Pass minimum_segment_size={total}.",
        )
