"""Find out which operators of a model Inf1 supports. Unlike later chips, it supports a fixed list."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from localneuron import differences
from localneuron.compiler.flags import Options
from localneuron.compiler.inf1 import flags
from localneuron.compiler.operators import INF1_PYTORCH, INF1_PYTORCH_LIMITED
from localneuron.frontends.torch import private
from localneuron.frontends.torch.inf1 import packed
from localneuron.frontends.torch.inference.operator_graph import OpCall, OperatorGraph, operator_graph
from localneuron.frontends.torch.inference.support import COMPILING, LOWERING, Support, check_support, log
from localneuron.frontends.torch.tracing.modules import modules_of

differences.Matched(
    "In-place forms, and what PyTorch 1.13 recorded as listed operators, count as listed.", "inferred"
)
differences.Matched("`min` and `max` of int64 along dimension 0 stay on the CPU.", "manual")
differences.Matched("`analyze_model` returns the keys of TensorFlow's.", "inferred")
differences.Harmless(
    "The keywords of `trace` have no effect on `analyze_model`, which reports on the operator list."
)

_LISTED = INF1_PYTORCH | INF1_PYTORCH_LIMITED
# Inf1's last PyTorch was 1.13. Where today's records one of these, that recorded listed operators.
_NEWER_NAMES = frozenset(
    """
    aten::alias aten::concat aten::conv1d aten::conv2d aten::conv3d aten::lift_fresh aten::linalg_vector_norm
    aten::relu6 aten::resolve_conj aten::resolve_neg aten::scaled_dot_product_attention aten::unflatten
    """.split()
)


def get_supported_operations() -> list[str]:
    """Return the operators that Inf1 supports, fully or with limits."""
    return sorted(_LISTED)


def name_of(op: OpCall) -> str:
    return op.kind.replace(packed.NAMESPACE, "aten")


def counts_of(ops: Iterable[OpCall]) -> dict[str, int]:
    return dict(sorted(Counter(map(name_of, ops)).items()))


def arguments_of(model: Callable[..., Any], example_inputs: Any) -> tuple:
    """Return the arguments as a tuple. As in `torch.jit.trace`, a list is treated like a tuple."""
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"The model must be a module or a function, not {given}")
    return tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,)


def graph_of(model: Callable[..., Any], inputs: tuple) -> OperatorGraph:
    scopes = {module: f"{type(module).__name__}[{path}]" for path, module in modules_of(model)}
    with private.named_scopes(scopes):
        return operator_graph(model, inputs, packed.keep_padded)


def _is_listed(graph: OperatorGraph, op: OpCall) -> bool:
    name, arguments = name_of(op), [graph.examples[x] for x in op.node.inputs()]
    if op.kind in (packed.PACK, packed.UNPACK) or op.node.schema().startswith(f"{packed.LSTM}.data"):
        return False  # Its packed sequence is seen by another operator.
    if name == "aten::pad":
        return arguments[2] == "constant" or (arguments[2], len(arguments[1])) == ("reflect", 4)
    if name in ("aten::max", "aten::min") and len(arguments) == 3:  # The form with a dimension.
        return arguments[0].dtype != torch.int64 or arguments[1] != 0
    # The real tracer takes in-place operators for their plain forms.
    return not {name, name.removesuffix("_")}.isdisjoint(_LISTED | _NEWER_NAMES)


def support_of(graph: OperatorGraph, options: Options, allowed: Collection[str] | None = None) -> Support:
    """Check each operator against Inf1's list, narrowed to `allowed` if given, and then compile it."""
    listed = {op for op in graph.ops if _is_listed(graph, op) and (allowed is None or name_of(op) in allowed)}
    support = check_support(graph, (), (), None, options=options, among=listed)
    for op in graph.ops:
        if op not in listed:
            varies = not support.variables.isdisjoint(op.outputs)
            support.refused[op] = LOWERING if varies and graph.has_data_dependent_shape(op) else COMPILING
    return support


def place_of(op: OpCall) -> str:
    return f"{name_of(op)} at {op.source or 'an unknown line'}"


def analyze_model(model: Callable[..., Any], example_inputs: Any, **trace_keywords: Any) -> dict[str, Any]:
    """Log which operators of `model` Inf1 takes, and where the others are. Returns the counts."""
    graph = graph_of(model, arguments_of(model, example_inputs))
    support = support_of(graph, flags.parse())
    supported, refused = counts_of(support.supported), counts_of(support.refused)
    with info_logging():
        log.info("The following operations are currently supported in torch-neuron for this model:")
        for name in supported:
            log.info("%s", name)
        if refused:
            log.info("The following operations are currently not supported in torch-neuron for this model:")
        for place in dict.fromkeys(map(place_of, support.refused)):
            log.info("%s", place)
        support.log_share()
    return {
        "percent_supported": 100 * support.fraction,
        "percent_supported_arithmetic": 100 * support.fraction,
        "supported_count": len(support.supported),
        "total_count": support.total,
        "supported_operators": set(supported),
        "unsupported_operators": list(refused),
        "operators": list(counts_of(graph.ops)),
        "operator_count": counts_of(graph.ops),
    }


@contextmanager
def info_logging() -> Iterator[None]:
    """Show the `Neuron` logger's INFO lines, as Inf1's SDK does, unless the script has set a level."""
    level = log.level
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.setLevel(level)
