"""The backend that Dynamo calls. It checks the arguments of `torch.compile`, and runs AOTAutograd."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.graph_compile import is_opaque_node
from torch._functorch._aot_autograd.logging_utils import get_aot_compilation_context
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.proxy_tensor import is_sym_node

from localneuron import differences
from localneuron.frontends.torch.native.backend import NAME
from localneuron.frontends.torch.native.compile import fx_lowering, metrics, observing
from localneuron.frontends.torch.native.compile.graphs import CompiledGraph, Region
from localneuron.settings import torch_compile

_SAVED_FUNCTIONS = differences.NotBuilt(
    "`TORCH_CACHING_PRECOMPILE`, `aot_compile` and `torch.compiler.save_cache_artifacts` with the `neuron` "
    "backend",
    "The backend's compiled functions cannot be saved, so `aot_compile` raises. Each process traces its "
    "graphs again, and finds their NEFFs in `TORCH_NEURONX_NEFF_CACHE_DIR`.",
)

log = logging.getLogger("torch_neuronx.neuron_dynamo_backend")


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Split as AOTAutograd does by default. Autograd detaches what it saves, which would save it twice."""
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            joint.graph.erase_node(node)
    forward, backward = default_partition(joint, *args, **kwargs)
    _save_objects_last(forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward


def _save_objects_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """PyTorch saves a recomputation's random states after objects such as a mesh, and reads them before."""
    output = forward.graph.output_node()
    values: Any = output.args[0]
    if not any(map(is_opaque_node, values[results:])):
        return
    saved = sorted(values[results:], key=lambda node: (is_sym_node(node), is_opaque_node(node)))
    output.args = ((*values[:results], *saved),)
    inputs = backward.graph.find_nodes(op="placeholder")[: len(saved)]
    for node in sorted(inputs, key=is_opaque_node)[::-1]:
        next(iter(backward.graph.nodes)).prepend(node)
    forward.recompile()
    backward.recompile()


def _compiler(region: Region, kind: str, graph: fx.GraphModule, examples: Sequence[Any]) -> CompiledGraph:
    (context, *_), _, nth = get_aot_compilation_context()
    name = f"{region.model_name}_{context.partition('_')[0]}_{kind}_{nth}"
    # No graph overwrites an activation, so `retain_graph=True` always works.
    if kind == "backward":
        torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs = []  # type: ignore[union-attr]
    fx_lowering.use_seeds_as_rng_states(graph.graph)
    return CompiledGraph(graph, name, kind == "backward", region)


def compile_graph(
    graph: fx.GraphModule, examples: Sequence[Any], mode: str | None, options: dict[str, Any] | None
) -> Callable[..., Any]:
    options = options or {}
    if config.force_autograd_cache and not torch._dynamo.config.caching_precompile:
        raise _SAVED_FUNCTIONS.error(
            "aot_compile is not built for the neuron backend",
            cause="its compiled functions cannot be saved",
            fix="Fill the NEFF cache under torch_neuronx.compiler.compile_only().",
        )
    if mode not in (None, "default"):
        log.warning("torch.compile's mode %r has no effect on Neuron, which uses 'default'.", mode)
    torch.get_device_module(NAME)._lazy_init()
    region = Region(
        options.get("model_name") or metrics.get_model_name(),
        bool(options.get("fallback_execution", not torch_compile.DISABLE_FALLBACK.get())),
        observing.origin_of(graph),
    )
    backend = aot_autograd(
        fw_compiler=partial(_compiler, region, "forward"),
        bw_compiler=partial(_compiler, region, "backward"),
        inference_compiler=partial(_compiler, region, "inference"),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    with config.patch(force_non_lazy_backward_lowering=True):
        return backend(graph, examples)
