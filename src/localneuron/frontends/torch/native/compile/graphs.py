"""The callable that stands for one of AOTAutograd's graphs. It compiles the graph at its first call."""

import threading
import time
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import torch
from torch import Tensor, fx

from localneuron import differences, errors, events
from localneuron.compiler.errors import CompileError
from localneuron.errors import LocalNeuronError, warn
from localneuron.frontends.torch import private
from localneuron.frontends.torch.native import backend, devices, runtime
from localneuron.frontends.torch.native.compile import (
    activations,
    artifacts,
    fx_lowering,
    metrics,
    neffs,
    observing,
)
from localneuron.frontends.torch.native.compile.activations import Activations
from localneuron.frontends.torch.native.compile.errors import NEFFCompilationError, NEFFExecutionError
from localneuron.frontends.torch.native.compile.execution import Executable
from localneuron.frontends.torch.native.compile.fx_lowering import Lowered
from localneuron.frontends.torch.native.compile.layouts import Constant, Layout, Result, example_of
from localneuron.graph import ops
from localneuron.locks import fork_safe
from localneuron.observe import journal
from localneuron.settings import torch_compile
from localneuron.simulations import current_events

_CPU_INPUT = differences.Refusal(
    "A CPU input of a compiled graph under `TORCH_NEURONX_DYNAMO_DISABLE_CPU_AUTOCOPY=1`. The wording is "
    "ours.",
    "manual",
    fix='Move the model and its inputs with .to("neuron").',
    raises=NEFFExecutionError,
)
differences.Matched(
    "A graph that was traced wholly on the CPU runs on the `neuron` device, and its results stay there. "
    "Gradients, and the CPU results of any other graph, return to the CPU."
)

_lowering = fork_safe(threading.RLock())


@dataclass
class Region:
    """What the forward and the backward graph of one of Dynamo's graphs share."""

    model_name: str
    falls_back: bool  # To eager mode, after a failure.
    origin: observing.Origin
    graphs: list["CompiledGraph"] = field(default_factory=list)
    activations: Activations = field(default_factory=Activations)


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, name: str, is_backward: bool, region: Region) -> None:
        self._module, self._name, self._is_backward, self._region = module, name, is_backward, region
        self._boxed_call = True  # AOTAutograd passes one list, and lets go of the activations in it.
        self._lowered: Lowered | None = None
        self._early: Lowered | None = None  # A backward graph, as its forward graph had it lowered.
        self._layout: Layout
        self._record: metrics.NeuronCompilationMetrics | None = None  # Until its first compile.
        self._executables: dict[int, Executable] = {}
        named = (x for node in module.graph.nodes if isinstance(x := example_of(node), Tensor))
        self._is_eager = False
        self._device = next((x.device for x in named if x.device.type == backend.NAME), None)
        if is_backward:
            found = activations.of(region.graphs[0]._module.graph)
            # The device would not transpose them, so a prediction must not count that.
            region.activations = found._replace(images=frozenset()) if _is_journaled() else found
        region.graphs.append(self)

    def __call__(self, args: list[Any]) -> list[Any]:
        given = list(args)
        args.clear()
        # Tensors on `meta` need only their shapes worked out.
        if not self._is_eager and not any(getattr(x, "is_meta", False) for x in given):
            try:
                with private.plain_dispatch():
                    if (results := self._run(given)) is not None:
                        return results
            except (NEFFCompilationError, NEFFExecutionError) as error:
                if not self._region.falls_back:
                    raise
                self._is_eager = isinstance(error, NEFFCompilationError)
                text = f"The graph {self._name} has failed, and runs in eager mode"
                warn(
                    text,
                    cause=f"{error.text.splitlines()[-1]}: {error.cause}",
                    fix=error.fix,
                    source=error.source,
                )
        return fx.Interpreter(self._module).boxed_run(given)

    def _unread_activations(self) -> Set[str]:
        """Lower a forward graph's backward graph, and name the saved tensors that it does not read."""
        backward = self._region.graphs[-1]
        if backward is self:
            return set()
        try:
            # Its errors wait for its own call, which may never come.
            with errors.witnessing():
                if fx_lowering.first_symbolic(backward._module.graph):
                    return set()
                backward._layout = Layout(backward._module.graph, self._region.activations.images)
                backward._early = fx_lowering.lower(backward._module, backward._layout, (), _is_journaled())
        except LocalNeuronError:
            return set()
        placeholders, lowered = backward._layout.placeholders, backward._early
        passed_on = {x.position for x in backward._layout.results if type(x) is Result and x.is_input}
        unread = {
            lowered.inputs[i].position for i in lowered.program.unused_inputs() if i < len(lowered.inputs)
        }
        return self._region.activations.private & {placeholders[i].name for i in unread - passed_on}

    def _lower(self, args: Sequence[Any]) -> Lowered | None:
        """Return None if `check` goes on in eager mode, past a refusal that leaves no graph."""
        graph, unread, started = self._module.graph, self._unread_activations(), time.perf_counter_ns()
        if (symbolic := fx_lowering.first_symbolic(graph)) is not None:
            fx_lowering.SYMBOLIC.refuse(
                "Unbounded dynamism is disabled",
                cause=f"the graph has a size or a number that is symbolic: {_shown(example_of(symbolic))}",
                source=fx_lowering.source_of(symbolic) if symbolic.op != "placeholder" else None,
            )
            self._is_eager = True
            return None
        self._layout, analysed = (
            Layout(graph, self._region.activations.images, unread),
            time.perf_counter_ns(),
        )
        is_marked = self._is_backward and _is_journaled()
        try:
            lowered = self._early or fx_lowering.lower(self._module, self._layout, args, is_marked)
        except CompileError as error:
            raise NEFFCompilationError.of(error) from None
        artifacts.keep_graph(self._name, self._module, lowered.program)
        self._record = metrics.NeuronCompilationMetrics(
            "",
            self._name,
            self._region.model_name,
            any(node.op in ops.COLLECTIVES for node in lowered.program.graph.nodes),
            len(graph.nodes),
            datetime.now().strftime("%Y%m%d_%H%M%S_%f"),
            (analysed - started) // 1000,
            (time.perf_counter_ns() - analysed) // 1000,
            0,
        )
        program = lowered.program.with_graph(journal.runnable(lowered.program.graph))
        saved = activations.among_outputs(graph, self._layout)
        return lowered._replace(program=program, activations=[len(program.aliases) + i for i in saved])

    def _ready(self, args: Sequence[Any]) -> Lowered | None:
        if self._lowered is None:
            with _lowering:
                self._lowered = self._lowered or self._lower(args)
        return self._lowered

    def _compile(self, lowered: Lowered) -> neffs.Neff:
        started = time.perf_counter()
        neff = neffs.compiled(self._name, lowered.program)
        if record := self._record:
            self._record, seconds = None, time.perf_counter() - started
            record.graph_id, record.torch_neuronx_compile_us = neff.key, round(seconds * 1e6)
            metrics.add(record)
            current_events().emit(events.Compile(self._name, seconds, ""))
            if not self._is_backward:
                self._region.origin.compiled(self._name)
        return neff

    def _compile_region(self) -> None:
        """Compile the backward graph too, since a program that only compiles may never reach it."""
        for graph in self._region.graphs:
            if (lowered := graph._ready(())) and lowered.program.graph.outputs and graph._record:
                graph._compile(lowered)

    def _run(self, args: list[Any]) -> list[Any] | None:
        if (lowered := self._ready(args)) is None:
            return None
        index = self._device.index if self._device else devices.current_device()
        device, outputs = torch.device(backend.NAME, index), None
        if neffs.only_compiles():
            self._compile_region()
        elif lowered.program.graph.outputs:
            executable = self._executables.get(index)
            if executable is None or not executable.is_loaded:
                executable = Executable(self._name, lowered, self._compile(lowered), index)
                self._executables[index] = executable
            tensors = [args[position] for position, _ in lowered.inputs]
            moved = [self._moved(x, device) if x.is_cpu else x for x in tensors]
            self._region.origin.launched(executable.launch_seconds)
            outputs = executable(moved)
            for position in lowered.program.aliases.values():
                if tensors[position].is_cpu:
                    tensors[position].copy_(moved[position])
        return self._results(args, outputs, device)

    def _moved(self, x: Tensor, device: torch.device) -> Tensor:
        # Dynamo makes a tensor of a Python number that changes, and an optimizer counts its steps on the CPU.
        if x.dim() and not self._is_backward and torch_compile.DISABLE_CPU_AUTOCOPY.get():
            _CPU_INPUT.refuse(
                f"An input of {self._name} is on the CPU, and copying it to the device is disabled",
                cause=f"it has the shape {list(x.shape)}, and {torch_compile.DISABLE_CPU_AUTOCOPY.name} is "
                "set",
            )
        return x.to(device)

    def _results(self, args: list[Any], outputs: list[Tensor] | None, device: torch.device) -> list[Any]:
        remaining, tensors = iter(outputs or ()), []
        for example, _, is_computed in self._layout.outputs:
            shape, strides = example.shape, example.stride()
            if outputs is not None and is_computed:
                tensors.append(backend.adopt(next(remaining).as_strided(shape, strides), device.index))
            else:
                tensors.append(torch.empty_strided(shape, strides, dtype=example.dtype, device=device))
                if outputs is None and not runtime.current().simulation.shapes_only:
                    backend.host_view(tensors[-1]).zero_()
        if self._device or self._is_backward or torch_compile.RETAIN_DEVICE.get():
            on_cpu = (output.is_on_cpu for output in self._layout.outputs)
            tensors = [x.cpu() if is_cpu else x for x, is_cpu in zip(tensors, on_cpu, strict=True)]
        return [
            each.value if type(each) is Constant else _result(each, args if each.is_input else tensors)  # type: ignore[arg-type, union-attr]
            for each in self._layout.results
        ]


def _is_journaled() -> bool:
    return current_events().journal is not None


def _result(result: Result, among: list[Any]) -> Any:
    base, view = among[result.position], result.view
    if view is None:
        return base
    sizes_and_strides = zip(base.shape, base.stride(), result.base_strides, strict=False)
    if any(size > 1 and own != traced for size, own, traced in sizes_and_strides):
        base = base.new_empty_strided(base.shape, result.base_strides).copy_(base)
    return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)


def _shown(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else str(value)
