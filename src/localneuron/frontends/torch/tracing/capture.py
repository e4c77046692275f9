"""Run a function once on the lazy device, and capture its graph."""

import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Integral
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.compiler.flags import Options
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.errors import DeviceValueError, LocalNeuronError, Notice, warn
from localneuron.frontends.torch.dispatch.recorder import node_of
from localneuron.frontends.torch.dtypes import to_numpy
from localneuron.frontends.torch.lazy import recording
from localneuron.frontends.torch.lazy.cells import Leaf
from localneuron.frontends.torch.lazy.materialize import graph_of
from localneuron.frontends.torch.lazy.tensor import is_lazy, wrap
from localneuron.frontends.torch.tracing import structure
from localneuron.frontends.torch.tracing.frozen_reads import FrozenRead, frozen_reads
from localneuron.frontends.torch.tracing.frozen_state import (
    LostState,
    lost_state,
    repeated_noise,
    updates_of,
)
from localneuron.frontends.torch.tracing.modules import (
    Substitution,
    held_addresses,
    modules_of,
    swapped_tensors,
)
from localneuron.graph.ir import Graph

differences.Matched(
    "A shape that depends only on constants, such as `x[buffer > 0]`, is fixed and so compiles.", "inferred"
)


@dataclass(frozen=True)
class Capture:
    program: Program
    inputs: tuple  # The example, for its structure.
    outputs: Any  # Likewise.
    tensors: dict[int, Tensor]  # The state and the separated weights, by parameter position.
    returned: Any  # The outputs as the function gave them.
    call_checks: Sequence[FrozenRead | LostState] = ()  # Under `check`, each is shown a call's inputs.
    noise: Notice | None = None  # Of a random operator.


def _leaf(tensor: Tensor) -> Leaf:
    return Leaf(tensor.detach().cpu() if is_lazy(tensor) else tensor.detach())


class _Leaves:
    """The graph inputs that stand for the user's tensors. Tied weights share one."""

    def __init__(self) -> None:
        self.inputs: list[Leaf] = []
        self.labels: dict[Leaf, str] = {}  # Of the module's tensors.
        self.unregistered: dict[int, Tensor] = {}  # By `id`, for state that is no module's attribute.
        self._of_input: dict[int, Leaf] = {}
        self._of_module: dict[int, tuple[Leaf, Tensor]] = {}

    def argument(self, tensor: Tensor) -> Tensor:
        self.inputs.append(_leaf(tensor))
        self._of_input.setdefault(id(tensor), self.inputs[-1])
        return wrap(self.inputs[-1])

    def member(self, tensor: Tensor, label: str) -> Tensor:
        if id(tensor) not in self._of_module:
            leaf = _leaf(tensor)
            lazy = wrap(leaf)
            lazy = nn.Parameter(lazy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else lazy
            self._of_module[id(tensor)], self.labels[leaf] = (leaf, lazy), label
        return self._of_module[id(tensor)][1]

    def aliased(self, tensor: Tensor, active: recording.Recording) -> Leaf:
        if id(tensor) in self._of_input:
            return self._of_input[id(tensor)]
        if id(tensor) not in self._of_module:
            self.unregistered[id(tensor)] = self.member(tensor, "")
        leaf = self._of_module[id(tensor)][0]
        if tensor.is_cpu:  # TorchScript code takes no substitute, and reaches the state on the CPU.
            active.constants[recording.identity(tensor)] = tensor, leaf
        return leaf


def capture(
    func: Callable[..., Any],
    example_inputs: tuple,
    options: Options,
    aliases: Mapping[Tensor, int] | None = None,
    separate_weights: bool = False,
) -> Capture:
    """Run `func` on device copies of the inputs and weights, and return its program.

    `torch.jit.is_tracing()` is true meanwhile, so that libraries skip shortcuts that depend on values. Some
    code then refuses to run, or takes sizes for tensors. On the real SDK it is false, so such a failure is
    ours: we try again, and answer False to the function that failed.
    """
    answers: dict[CodeType, bool] = {}
    while True:
        try:
            return _capture(func, example_inputs, options, _checked(aliases or {}), separate_weights, answers)
        except (LocalNeuronError, Warning):
            raise
        except Exception as error:
            stack = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
            if not (told := [function for function in stack if answers.get(function)]):
                raise
            answers[told[-1]] = False


def _capture(
    func: Callable[..., Any],
    example_inputs: tuple,
    options: Options,
    aliases: Mapping[Tensor, int],
    separate_weights: bool,
    is_tracing_for: dict[CodeType, bool],
) -> Capture:
    modules, leaves = modules_of(func), _Leaves()
    names = {id(module): name for name, module in modules}
    active = recording.Recording(options, names, is_tracing_for=is_tracing_for)
    active.movable = held_addresses(func, [module for _, module in modules])
    arguments = structure.map_inputs(leaves.argument, example_inputs)
    with swapped_tensors(modules, leaves.member, also=aliases):
        overwritten = [(index, leaves.aliased(tensor, active)) for tensor, index in aliases.items()]
        states = [leaf for _, leaf in overwritten if leaf in leaves.labels]
        separated = [leaf for leaf in leaves.labels if leaf not in states] if separate_weights else []
        active.variables.update(leaves.inputs, states, separated)
        with recording.activate(active), torch.no_grad(), torch.jit.optimized_execution(False):
            substitution = Substitution(leaves.unregistered)
            with substitution if leaves.unregistered else nullcontext():
                outputs = structure.plain_outputs(returned := func(*arguments))
            results = [node_of(substitution.of(tensor)) for tensor in structure.tensors_of(outputs)]
            updates = updates_of(modules, leaves.labels)

    graph, needed = graph_of(results)
    used = set(needed)
    roles = {
        **dict.fromkeys(leaves.inputs, Role.INPUT),
        **dict.fromkeys(states, Role.STATE),
        **dict.fromkeys(filter(used.__contains__, separated), Role.SEPARATED),
        **dict.fromkeys((leaf for leaf in needed if leaf not in active.variables), Role.WEIGHT),
    }
    kept = {i: leaf.data for i, leaf in enumerate(roles) if roles[leaf] in (Role.STATE, Role.SEPARATED)}
    program = _program(Graph(roles, graph.outputs), roles, leaves.labels, overwritten)
    inputs = structure.map_inputs(lambda x: x, example_inputs)
    checks: list[FrozenRead | LostState] = [*frozen_reads(active, leaves.inputs)]
    checks += lost_state(active, leaves.inputs, results, updates)
    return Capture(program, inputs, outputs, kept, returned, checks, repeated_noise(results, modules))


def _program(
    graph: Graph, roles: dict[Leaf, Role], labels: dict[Leaf, str], overwritten: list[tuple[int, Leaf]]
) -> Program:
    parameters, weights, numbers = [], {}, {"input": itertools.count(), "weight": itertools.count()}
    for leaf, role in roles.items():
        kind = "weight" if role is Role.WEIGHT else "input"
        parameters.append(Parameter(f"{kind}{next(numbers[kind])}", leaf.type, role, labels.get(leaf, "")))
        if role is Role.WEIGHT and not leaf.data.is_meta:
            weights[parameters[-1].name] = to_numpy(leaf.data)
    aliases = dict(_alias(index, leaf, graph) for index, leaf in overwritten)
    return Program(graph, tuple(parameters), weights, aliases)


def _invalid_aliases(cause: str) -> DeviceValueError:
    fix = "Map each state tensor to the position of its new value among all the returned tensors."
    return DeviceValueError("Invalid input_output_aliases", cause=cause, fix=fix)


def _checked(aliases: Any) -> dict[Tensor, int]:
    if not isinstance(aliases, Mapping) or not all(
        isinstance(tensor, Tensor) and isinstance(index, Integral) for tensor, index in aliases.items()
    ):
        raise _invalid_aliases("it must be a dict from tensors to ints")
    if len(set(aliases.values())) < len(aliases):
        raise _invalid_aliases("it names one output for two tensors")
    return {tensor: int(index) for tensor, index in aliases.items()}


def _alias(index: int, leaf: Leaf, graph: Graph) -> tuple[int, int]:
    if not 0 <= index < (count := len(graph.outputs)):
        raise _invalid_aliases(f"it names output {index}, and the function returns {count} tensors")
    if (type := graph.outputs[index].type) != leaf.type:
        raise _invalid_aliases(f"output {index} is a {type}, and would overwrite a {leaf.type}")
    return index, graph.inputs.index(leaf)


def warn_of_unused(program: Program) -> None:
    graph: Any = program.graph
    for index in program.unused_inputs():
        data = graph.inputs[index].data
        warn(
            "Received an input tensor that was unused or used in a non-static way when traced so the "
            f"tensor will be ignored. (index={index}, shape={data.shape}, dtype={data.dtype})",
            cause="no output depends on it. Callers must still pass something in its place",
        )
