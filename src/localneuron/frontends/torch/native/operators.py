"""Compile one operator for its shapes, which gives its refusals and its predicted time and memory."""

import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron import differences, settings
from localneuron.compiler import cost, pipeline
from localneuron.compiler.codes.rules import downcast_kind
from localneuron.compiler.cost.timing import host_seconds, queued_seconds
from localneuron.compiler.flags import Options
from localneuron.compiler.passes.expand import expand
from localneuron.compiler.program import Program
from localneuron.device.counters import Cost
from localneuron.device.instance import Instance
from localneuron.device.ledger import Category
from localneuron.device.simulation import Simulation
from localneuron.errors import LocalNeuronError, Source
from localneuron.frontends.common import default_options
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dispatch import fragments
from localneuron.frontends.torch.dtypes import TORCH_DTYPES
from localneuron.frontends.torch.lazy import sources
from localneuron.frontends.torch.lazy.recording import NeedsValuesError
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.lowerings.registry import UnloweredError
from localneuron.frontends.torch.native import flash, lowering
from localneuron.frontends.torch.private import Op
from localneuron.graph import rewrite
from localneuron.graph.ir import Graph
from localneuron.observe import journal

differences.Harmless(
    "Eager operators of the `neuron` device are compiled in memory, and leave nothing in "
    "`TORCH_NEURONX_NEFF_CACHE_DIR`."
)

_TYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_MOST_DESCRIBED = 4


class Compiled(NamedTuple):
    cost: Cost
    memory: dict[Category, int]  # Beside its operands and results.
    results: list[torch.dtype]
    elsewhere: Callable[[cost.Machine], Cost] | None = None
    result_bytes: int = 0
    rounds_integers: bool = False  # The chip has no datapath for them, and computes in float32.


@cache
def number_inputs(op: Op) -> frozenset[str]:
    """Name the arguments whose Python numbers are inputs of the graph, and so cause no recompile."""
    if private.base_name(op) in ("arange", "range"):  # Their shape comes from them.
        return frozenset()
    arguments = private.schema(op).arguments
    return frozenset(x.name for x in arguments if re.search("number|float|Tensor", str(x.type)))


def signature(op: Op, args: tuple, kwargs: dict[str, Any]) -> Hashable:
    """Return what one compile of an operator depends on."""

    def of(x: Any, is_input: bool) -> Any:
        if isinstance(x, Tensor):
            return x.shape, x.dtype
        if isinstance(x, list | tuple):
            return tuple(of(item, is_input) for item in x)
        return type(x) if is_input or isinstance(x, torch.Generator) else x

    given = private.by_name(op, args, kwargs)
    return tuple((name, of(x, name in number_inputs(op))) for name, x in given.items())


def describe(tensors: list[Tensor]) -> str:
    shown = [f"{_TYPE_NAMES.get(x.dtype, x.dtype)}{list(x.shape)}" for x in tensors[:_MOST_DESCRIBED]]
    return ", ".join(shown) + (f" and {len(tensors) - len(shown)} more" if len(tensors) > len(shown) else "")


def machine_of(instance: Instance) -> cost.Machine:
    return cost.Machine(instance.type, instance.lnc_size)


def _launched(seconds: float, flops: float, machine: cost.Machine) -> Cost:
    return Cost(seconds, queued_seconds(seconds, host_seconds(0, machine)), flops)


def transfers(nbytes: int, count: int, instance: Instance) -> Cost:
    """The cost of moving bytes between the host and the device, in `count` trips."""
    return Cost(0.0, host_seconds(nbytes, machine_of(instance), count), 0.0)


def _by_traffic(tensors: Iterable[Tensor], machine: cost.Machine) -> Compiled:
    """Time an operator that has no graph as reading its operands, and writing as much."""
    rate = float(machine.rates[-1]) * machine.calibration.dma_efficiency
    return Compiled(_launched(2 * sum(x.nbytes for x in tensors) / rate, 0.0, machine), {}, [])


def cost_on(program: Program, machine: cost.Machine) -> Cost:
    schedule = cost.estimate(program, machine)[1]
    return _launched(schedule.seconds, float(schedule.flops), machine)


@lru_cache(maxsize=8)
def _options(instance: Instance, release: str, flags: tuple[str, ...]) -> Options:
    """The compiler gets int64 only from the operators that are exact, and those ask it to keep all bits."""
    return replace(default_options(), native_int64="enabled")


def options_of(simulation: Simulation) -> Options:
    return _options(simulation.instance, simulation.release.name, tuple(settings.CC_FLAGS.get()))


def _after_passes(program: Program, simulation: Simulation) -> Program:
    with journal.suspended():
        # `wide_types` stands for the pass that narrows 64-bit types.
        for step in (expand, pipeline.legality, pipeline.auto_cast, pipeline.simplify):
            program = step(program, options_of(simulation))
    return program


def cost_of_graph(program: Program, simulation: Simulation) -> Cost:
    return cost_on(_after_passes(program, simulation), machine_of(simulation.instance))


def compile_call(op: Op, args: tuple, kwargs: dict[str, Any], simulation: Simulation) -> Compiled:
    """Compile an operator that the device has. Raise `CompileError` if these arguments are refused."""
    machine, fragment = machine_of(simulation.instance), None
    if op is torch.ops.aten.argsort.stable:  # The compiler would refuse the sort in our graph of it.
        return _by_traffic(args[:1], machine)
    try:
        # A shape that depends on values has no graph. Nor have bad arguments, of which the kernel will tell.
        with journal.suspended(), suppress(NeedsValuesError):
            fragment = lowering.lower(flash.LOWERINGS.get(op, op), args, kwargs)
    except UnloweredError as failure:
        name = private.schema(op).name
        raise fragments.UNLOWERED.error(
            f"The operator {name} is not built",
            cause=str(failure),
            fix="Express that step with other operators, or run it on the CPU.",
            source=sources.source_of(name),
        ) from None
    except LocalNeuronError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
        pass
    # The device has complex numbers and Fourier transforms, which our graphs hold only by name.
    if fragment is None or any(node.op == "custom_call" for node in fragment.graph.nodes):
        return _by_traffic((x for x in leaves((args, kwargs)) if isinstance(x, Tensor)), machine)
    # The compiler's rules tell the program's own operator from a part of its lowering by the source.
    graph, source = fragment.graph, Source("", 0, "", private.schema(op).name)
    program = _after_passes(
        Program.of(Graph(graph.inputs, rewrite.apply(graph, graph.inputs, source))), simulation
    )
    plan, schedule = cost.estimate(program, machine)
    return Compiled(
        _launched(schedule.seconds, float(schedule.flops), machine),
        {Category.MODEL_CODE: plan.code, Category.SCRATCHPAD: plan.scratchpad},
        [TORCH_DTYPES[node.dtype] for node in fragment.graph.outputs],
        partial(cost_on, program) if simulation.events.journal else None,
        sum(node.type.nbytes for node in fragment.graph.outputs[len(fragment.written) :]),
        any(downcast_kind(x, options_of(simulation)) not in (None, "pow") for x in program.graph.walk()),
    )
