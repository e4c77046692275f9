"""The graph partitioner: trace a model whose unsupported operators are to run on the CPU."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from localneuron import events
from localneuron.compiler import flags
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.inference.assembly import assemble
from localneuron.frontends.torch.inference.operator_graph import OpCall, operator_graph
from localneuron.frontends.torch.inference.partitions import Partition, split_graph
from localneuron.frontends.torch.inference.support import Support, check_support, log
from localneuron.frontends.torch.tracing import tracer_rules
from localneuron.frontends.torch.tracing.batching import WITH_STATE
from localneuron.frontends.torch.tracing.modules import checkpoint_keys
from localneuron.frontends.torch.tracing.pipeline import trace_whole
from localneuron.simulations import current_events

_UNCHECKED = -1
_TRACE_KEYWORDS = "compiler_args", "compiler_workdir", "cpu_backend", "inline_weights_to_neff"
_ANALYZE_KEYWORDS = "additional_ignored_ops", "compiler_workdir", "max_workers"


class PartitionerConfig:
    """Given to `trace`, lets the operators that the device refuses run on the CPU.

    Args:
        trace_kwargs: Keywords of `trace` for the device's partitions. They win over those of the call.
        model_support_percentage_threshold: The share of operators, from 0 to 1, that must be supported.
        min_subgraph_size: The fewest operators that a partition may have, or -1.
        max_subgraph_count: The most partitions that there may be, the CPU's included, or -1.
        ops_to_partition: Names such as "aten::softmax", which run on the CPU even if they are supported.
        analyze_parameters: `compiler_workdir`, `additional_ignored_ops` and `max_workers` of `analyze`.
        min_operator_percentage_threshold: Another name for `model_support_percentage_threshold`.
    """

    def __init__(
        self,
        *,
        trace_kwargs: Mapping[str, Any] | None = None,
        model_support_percentage_threshold: float = 0.5,
        min_subgraph_size: int = _UNCHECKED,
        max_subgraph_count: int = _UNCHECKED,
        ops_to_partition: Collection[str] | None = None,
        analyze_parameters: Mapping[str, Any] | None = None,
        min_operator_percentage_threshold: float | None = None,
    ) -> None:
        if min_operator_percentage_threshold is not None:
            model_support_percentage_threshold = min_operator_percentage_threshold
        if not 0 <= model_support_percentage_threshold <= 1:
            raise _invalid("model_support_percentage_threshold", "a number from 0 to 1")
        for name, limit in {
            "min_subgraph_size": min_subgraph_size,
            "max_subgraph_count": max_subgraph_count,
        }.items():
            if limit < 1 and limit != _UNCHECKED:
                raise _invalid(name, "at least 1, or -1 for no limit")
        if not all(isinstance(name, str) and "::" in name for name in ops_to_partition or ()):
            raise _invalid("ops_to_partition", 'a set of names such as "aten::sort"')
        if not set(trace_kwargs or ()) <= set(_TRACE_KEYWORDS):
            raise _invalid("trace_kwargs", f"a dict with keys from {', '.join(_TRACE_KEYWORDS)}")
        if not set(analyze_parameters or ()) <= set(_ANALYZE_KEYWORDS):
            raise _invalid("analyze_parameters", f"a dict with keys from {', '.join(_ANALYZE_KEYWORDS)}")
        self.trace_kwargs = dict(trace_kwargs or {})
        self.model_support_percentage_threshold = model_support_percentage_threshold
        self.min_subgraph_size = min_subgraph_size
        self.max_subgraph_count = max_subgraph_count
        self.ops_to_partition = set(ops_to_partition or ())
        self.analyze_parameters = dict(analyze_parameters or {})


def _invalid(name: str, legal: str) -> DeviceValueError:
    return DeviceValueError(f"Invalid {name} in PartitionerConfig", cause=f"it must be {legal}")


def partition(
    func: Callable[..., Any], inputs: tuple, config: PartitionerConfig, keywords: Mapping[str, Any]
) -> torch.jit.ScriptModule:
    """Trace `func` in partitions. `keywords` are the other keyword arguments of `trace`."""
    if not isinstance(config, PartitionerConfig):
        raise TypeError(f"partitioner_config must be a PartitionerConfig, not {type(config).__name__}")
    keywords = {**keywords, **config.trace_kwargs}
    with torch.inference_mode(False):
        tracer_rules.check_inputs(inputs)
        graph = operator_graph(func, inputs)
        tracer_rules.check_results(graph.returned, graph.structure, func)
        support = check_support(
            graph,
            flags.split(keywords["compiler_args"]),
            config.analyze_parameters.get("additional_ignored_ops") or (),
            config.analyze_parameters.get("compiler_workdir"),
            may_be_unbuilt=config.ops_to_partition,
            weights_vary=not keywords["inline_weights_to_neff"],
        )
        _log_support(support)
        partitions, reasons = split_graph(graph, support, config.ops_to_partition)
        _check_limits(config, support, partitions)
        _log_partitions(partitions, reasons)
        for op in reasons:
            current_events().record(events.Fallback(op.kind, op.source))
        if not reasons:
            return trace_whole(func, inputs, is_checked=True, **keywords)
        if keywords["input_output_aliases"]:
            raise WITH_STATE.error(
                "State in a partitioned model is not built",
                cause="input_output_aliases was given, and some operators must run on the CPU",
                fix="Trace the part with state by itself, and call the other operators from Python.",
            )
        keys = {} if keywords["inline_weights_to_neff"] else checkpoint_keys(func)

        def trace_part(number: int, part: nn.Module, examples: tuple) -> torch.jit.ScriptModule:
            folder, name = keywords["compiler_workdir"], f"partition_{number}"
            own = {**keywords, "compiler_workdir": folder and Path(folder, name)}
            return trace_whole(part, examples, keys, name=name, **own)

        return assemble(graph, inputs, partitions, support.variables, keys, trace_part)


def _check_limits(config: PartitionerConfig, support: Support, partitions: list[Partition]) -> None:
    hint = "Set the 'Neuron' logger to INFO to see the partitions."
    if support.fraction < (threshold := config.model_support_percentage_threshold):
        raise DeviceValueError(
            f"The model is {support.fraction:.2%} supported, which is below the specified threshold of "
            f"{threshold:.2%}.",
            cause=f"the device does not support {', '.join(sorted({s.kind for s in support.refused}))}",
            fix="Replace those operators, or lower model_support_percentage_threshold.",
        )
    if _UNCHECKED != config.max_subgraph_count < len(partitions):
        raise DeviceValueError(
            f"The partitioner has found {len(partitions)} subgraphs which exceeds the specified max "
            f"subgraph count of {config.max_subgraph_count}.",
            cause="each run of operators on the device or on the CPU is a subgraph",
            fix=f"Raise max_subgraph_count, or join runs with ops_to_partition. {hint}",
        )
    for number, each in enumerate(partitions, 1):
        if len(each.ops) < config.min_subgraph_size:
            raise DeviceValueError(
                f"The partitioner has found a subgraph of {len(each.ops)} operators which is below the "
                f"specified min subgraph size of {config.min_subgraph_size}.",
                cause=f"partition #{number} holds only {', '.join(op.kind for op in each.ops)}",
                fix=f"Lower min_subgraph_size, or join runs with ops_to_partition. {hint}",
            )


def _log_support(support: Support) -> None:
    log.info("The following operations are currently supported:")
    for kind in support.counts:
        log.info("%s", kind)
    if support.refused:
        log.info("The following operations are currently not supported:")
    for op in support.refused:
        log.info("%s, %s", op.kind, op.call.strip())
    support.log_share()


def _log_partitions(partitions: list[Partition], reasons: Mapping[OpCall, str]) -> None:
    log.info("Num Partitions: %d", len(partitions))
    for number, each in enumerate(partitions, 1):
        log.info(
            "Creating Partition #%d for device: Device.%s", number, "NEURON" if each.on_device else "CPU"
        )
        log.info("The following operators will be included in this partition:")
        for kind, count in Counter(op.kind for op in each.ops).items():
            log.info("%s:%d", kind, count)
    # A warning, so that it shows at the logger's default level.
    for reason in dict.fromkeys(reasons.values()):
        kinds = Counter(op.kind for op in reasons if reasons[op] == reason)
        for kind, count in kinds.items():
            log.warning("[localneuron] %s (%d in all) will run on the CPU: %s", kind, count, reason)
