"""Run a function once on the lazy device, and keep its graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.compiler.flags import Options
from localneuron.compiler.program import Parameter, Program, Role
from localneuron.errors import DeviceValueError, warn
from localneuron.frontends.torch import private
from localneuron.frontends.torch.dtypes import to_numpy
from localneuron.frontends.torch.lazy import recording
from localneuron.frontends.torch.lazy.dispatch import node_of
from localneuron.frontends.torch.lazy.materialize import graph_of, value_of
from localneuron.frontends.torch.lazy.tensor import Leaf, read, wrap
from localneuron.frontends.torch.tracing import structure
from localneuron.graph.ir import Graph


@dataclass(frozen=True)
class Capture:
    program: Program
    inputs: tuple  # The example, for its structure.
    outputs: Any  # Likewise.
    tensors: dict[int, Tensor]  # The state and the separated weights, by parameter position.


class _Leaves:
    """The leaf that stands for each of the module's tensors. Tied tensors share one."""

    def __init__(self) -> None:
        self.by_tensor: dict[int, Leaf] = {}
        self.labels: dict[Leaf, str] = {}
        self._on_device: dict[int, Tensor] = {}

    def leaf(self, tensor: Tensor, label: str) -> Leaf:
        if id(tensor) not in self.by_tensor:
            self.by_tensor[id(tensor)] = leaf = _leaf(tensor)
            self.labels[leaf] = label
        return self.by_tensor[id(tensor)]

    def on_device(self, tensor: Tensor, label: str) -> Tensor:
        if id(tensor) not in self._on_device:
            lazy = wrap(self.leaf(tensor, label))
            is_parameter = isinstance(tensor, nn.Parameter)
            self._on_device[id(tensor)] = nn.Parameter(lazy, tensor.requires_grad) if is_parameter else lazy
        return self._on_device[id(tensor)]


def _leaf(tensor: Tensor) -> Leaf:
    return Leaf(value_of(read(tensor)) if tensor.is_xla else tensor.detach())


def _owner(func: Callable[..., Any]) -> nn.Module | None:
    owner = getattr(func, "__self__", func)
    return owner if isinstance(owner, nn.Module) else None


@contextmanager
def _on_device(root: nn.Module | None, leaves: _Leaves, aliased: set[int]) -> Iterator[None]:
    """Swap the module's tensors for lazy ones, then put back all that the call may have changed."""
    modules = list(root.named_modules()) if root is not None else []
    tables = [
        (prefix, table)
        for prefix, module in modules
        for table in (*private.module_tables(module), vars(module))
    ]
    held = [x for _, module in modules for x in vars(module).values() if type(x) in (list, dict)]
    saved_tables, saved_held = [dict(table.items()) for _, table in tables], [x.copy() for x in held]
    try:
        for index, ((prefix, table), content) in enumerate(zip(tables, saved_tables, strict=True)):
            is_attributes = index % 3 == 2
            for name, tensor in content.items():
                if isinstance(tensor, Tensor) and (not is_attributes or id(tensor) in aliased):
                    table[name] = leaves.on_device(tensor, f"{prefix}.{name}".removeprefix("."))
        yield
    finally:
        for (_, table), content in zip(tables, saved_tables, strict=True):
            _restore(table, content)
        for container, content in zip(held, saved_held, strict=True):
            # A cache that the call filled would leave device tensors in a CPU module.
            if any(tensor.is_xla for tensor in structure.tensors_of(container)):
                _restore(container, content)


def _restore(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
        return
    for name in [name for name, _ in container.items() if name not in content]:
        del container[name]
    for name, value in content.items():
        container[name] = value


def capture(
    func: Callable[..., Any],
    example_inputs: tuple,
    options: Options,
    aliases: Mapping[Tensor, int] | None = None,
    separate_weights: bool = False,
) -> Capture:
    aliases, root, leaves = aliases or {}, _owner(func), _Leaves()
    inputs: list[Leaf] = []
    overwritten: dict[int, Leaf] = {}  # By the `id` of the user's tensor.

    def argument(tensor: Tensor) -> Tensor:
        inputs.append(_leaf(tensor))
        overwritten.setdefault(id(tensor), inputs[-1])
        return wrap(inputs[-1])

    names = {id(module): name for name, module in root.named_modules()} if root is not None else {}
    active = recording.Recording(options, names)
    arguments = structure.map_inputs(argument, example_inputs)
    with _on_device(root, leaves, set(map(id, aliases))):
        states = []
        for tensor in aliases:
            if id(tensor) not in overwritten:
                states.append(overwritten.setdefault(id(tensor), leaves.leaf(tensor, "")))
                if not tensor.is_xla and not tensor.is_meta:  # A plain function reaches its state on the CPU.
                    active.constants[recording.identity(tensor)] = tensor, states[-1]
        separated = [leaf for leaf in leaves.labels if leaf not in states] if separate_weights else []
        active.variables.update(inputs, states, separated)
        with recording.activate(active), torch.no_grad(), torch.jit.optimized_execution(False):
            outputs = structure.plain_outputs(func(*arguments))
            results = [node_of(tensor) for tensor in structure.tensors_of(outputs)]

    graph, needed = graph_of(results)
    _warn_of_unused(inputs, set(needed))
    roles = {
        Role.INPUT: inputs,
        Role.STATE: states,
        Role.SEPARATED: [
            leaf for leaf in needed if leaf in active.variables and leaf not in {*inputs, *states}
        ],
        Role.WEIGHT: [leaf for leaf in needed if leaf not in active.variables],
    }
    ordered = [(role, leaf) for role, group in roles.items() for leaf in group]
    positions = {leaf: position for position, (_, leaf) in enumerate(ordered)}
    first_weight = len(ordered) - len(roles[Role.WEIGHT])
    parameters = tuple(
        Parameter(
            f"input{i}" if i < first_weight else f"weight{i - first_weight}",
            leaf.type,
            role,
            leaves.labels.get(leaf, ""),
        )
        for i, (role, leaf) in enumerate(ordered)
    )
    program = Program(
        Graph(positions, graph.outputs),
        parameters,
        {
            parameters[positions[leaf]].name: to_numpy(leaf.data)
            for leaf in roles[Role.WEIGHT]
            if not leaf.data.is_meta
        },
        dict(_alias(index, overwritten[id(tensor)], graph, positions) for tensor, index in aliases.items()),
    )
    kept = {positions[leaf]: leaf.data for leaf in (*states, *roles[Role.SEPARATED])}
    return Capture(program, structure.map_inputs(lambda x: x, example_inputs), outputs, kept)


def _alias(index: int, leaf: Leaf, graph: Graph, positions: dict[Leaf, int]) -> tuple[int, int]:
    fix = "Map each state tensor to the position of its new value among all the returned tensors."
    if not isinstance(index, int) or not 0 <= index < len(graph.outputs):
        cause = f"it names output {index!r}, and the function returns {len(graph.outputs)} tensors"
        raise DeviceValueError("Invalid input_output_aliases", cause=cause, fix=fix)
    if graph.outputs[index].type != leaf.type:
        cause = f"output {index} is a {graph.outputs[index].type}, and would overwrite a {leaf.type}"
        raise DeviceValueError("Invalid input_output_aliases", cause=cause, fix=fix)
    return index, positions[leaf]


def _warn_of_unused(inputs: list[Leaf], needed: set[Leaf]) -> None:
    for index, leaf in enumerate(inputs):
        if leaf not in needed:
            warn(
                "Received an input tensor that was unused or used in a non-static way when traced so the tensor "
                f"will be ignored. (index={index}, shape={leaf.data.shape}, dtype={leaf.data.dtype})",
                cause="no output depends on it. Callers must still pass it",
            )
