"""Make TorchScript's tracer see through what it would record as one call, down to the operators."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.frontends.torch import private
from localneuron.frontends.torch.inference.specializing import scripted_logic, specialized
from localneuron.frontends.torch.tracing.operators import bindings_in

COMPILED_PART = differences.NotBuilt("`analyze` or the partitioner on a model with a part that is compiled")


@contextmanager
def without_fused_layers() -> Iterator[None]:
    """On the CPU alone, `nn.TransformerEncoderLayer` and its kin would each be one operator."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def open_script_modules(modules: Sequence[tuple[str, nn.Module]]) -> None:
    """The tracer refuses a ScriptModule that it does not own. `swapped_tensors` undoes this."""
    scripted = [module for _, module in modules if isinstance(module, torch.jit.ScriptModule)]
    inner = {child for module in scripted for child in module.children()}
    for module in (module for module in scripted if module not in inner):
        if bindings_in(module):
            raise COMPILED_PART.error(
                "A model with a part that is compiled for Neuron cannot be analyzed or partitioned",
                cause="that part's operators are inside its NEFF",
                fix="Pass the original model.",
            )
        try:
            vars(module)["forward"] = private.as_function(module)
        except RuntimeError:
            raise scripted_logic("attributes that change, or are objects") from None


def flat_graph(traced: Any, arguments: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """The traced function's graph, with no call in it."""
    graph = traced.inlined_graph
    _inline_autograd_functions(graph)
    calls = (traced.graph.findNode(f"prim::Call{kind}") for kind in ("Function", "Method"))
    return specialized(graph, arguments, weights) if any(calls) else graph


def _replace(old: Sequence[Any], new: Sequence[Any]) -> None:
    for value, replacement in zip(old, new, strict=True):
        value.replaceAllUsesWith(replacement)


def _inline_autograd_functions(graph: Any) -> None:
    """The tracer keeps the operators of a custom function's `forward` in a graph within its node."""
    while node := next((x for x in graph.nodes() if x.kind() == "prim::PythonOp"), None):
        with graph.insert_point_guard(node):
            results = graph.insertGraph(node.g("Subgraph"), list(node.inputs()))
        outputs = list(node.outputs())
        unpacker = outputs[0].uses()[0].user if isinstance(outputs[0].type(), torch.TupleType) else None
        if unpacker:
            outputs = list(unpacker.outputs())
        _replace(outputs, results)
        for each in filter(None, (unpacker, node)):
            each.destroy()
