"""Importing this adapts Dynamo to the `neuron` device. `patches.NATIVE_PATCHES` gives the reasons."""

import os
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import config, trace_rules
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.exc import unimplemented
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from localneuron import differences, errors
from localneuron.frontends.torch import patches
from localneuron.frontends.torch.lowerings import margin_losses
from localneuron.frontends.torch.native import backend, runtime
from localneuron.frontends.torch.native.compile import aot, forced_breaks, nki_tracing, observing

_DYNAMIC = differences.PossibleRefusal(
    "`torch.compile(dynamic=True)`. One page of the manual says that it is rejected, and another that it is "
    "ignored. Here each shape is compiled by itself.",
    "manual",
    fix="Pass dynamic=False.",
)
_PADDED_LABELS = differences.DeviceFault(
    "Under `torch.compile`, PyTorch's decomposition of `multilabel_margin_loss` counts the -1 that pads a "
    "row's labels as class 0.",
    "real library",
    fix="Compute this loss outside the compiled region.",
)
differences.Matched(
    "`torch.compile` takes the `neuron` backend in place of Inductor for a graph with device tensors.",
    "manual",
)

_OURS = os.path.dirname(errors.__file__) + os.sep
_NEVER_TRACED = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)


def neuron_backend(
    graph: fx.GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs for the `neuron` device."""
    return aot.compile_graph(graph, examples, mode, options)


def create_neuron_backend(decompose_all: bool = False) -> Callable[..., Any]:
    """Return the backend. Operators are decomposed as they are lowered, so the argument changes nothing."""
    return neuron_backend


def _is_on_device(values: Any) -> bool:
    return any(map(backend.is_on_device, values))


def _compiling_frames(convert: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(convert)
    def converted(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if frame.f_code.co_filename.startswith(_OURS):
            return ConvertFrameReturn(frame_exec_strategy=_NEVER_TRACED)
        chosen = innermost_backend(self)
        is_named = getattr(chosen, "compiler_fn", chosen) is neuron_backend
        is_automatic = isinstance(chosen, torch._TorchCompileInductorWrapper) and runtime.process.has_started
        if not is_named and not is_automatic:
            return convert(self, frame, *args, **kwargs)
        is_dynamic = not config.assume_static_by_default
        static = config.patch(automatic_dynamic_shapes=False, assume_static_by_default=True)
        with static, observing.tracing(frame.f_code, is_named) as traced:
            result = convert(self, frame, *args, **kwargs)
            if result.guarded_code is None:
                traced.give_up(result.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY)
        if is_dynamic and traced.uses_device:
            _DYNAMIC.warn("The neuron backend may reject dynamic=True", cause="it has only static shapes")
        return result

    return converted


def _choosing_backend(inductor: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(inductor)
    def compiled(self: Any, graph: fx.GraphModule, examples: Sequence[Any], **kwargs: Any) -> Any:
        if not _is_on_device(node.meta.get("example_value") for node in graph.graph.nodes):
            return inductor(self, graph, examples, **kwargs)
        if self.config:
            aot.log.warning("torch.compile's mode and options for Inductor have no effect on Neuron.")
        return aot.compile_graph(graph, examples, None, None)

    return compiled


def _value_of(variable: Any) -> Any:
    """Return a traced argument as an example tensor or a constant, and None if it is neither."""
    if variable.is_tensor():
        return variable.as_proxy().node.meta["example_value"]
    return variable.as_python_constant() if variable.is_python_constant() else None


def _break_if_forced(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    traced = observing.current()
    if traced is None or (condition := forced_breaks.condition_of(function)) is None:
        return
    values, named = list(map(_value_of, args)), {key: _value_of(x) for key, x in kwargs.items()}
    traced.uses_device |= _is_on_device([*values, *named.values()])
    if traced.uses_device and (reason := condition(*values, **named)):
        unimplemented(
            gb_type="Op not supported by the Neuron backend",
            context=f"{name}: {reason}",
            explanation=f"The Neuron backend cannot compile this call of {name}. {reason}",
            hints=["Move it out of the compiled region, or keep it under the limit."],
        )


def _checking_functions(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def checked(self: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _break_if_forced(self.value, f"torch.{forced_breaks.name_of(self.value)}", args, kwargs)
        return call(self, tx, args, kwargs)

    return checked


def _checking_methods(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def checked(self: Any, tx: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _break_if_forced(name, f"Tensor.{name}", [self, *args], kwargs)
        return call(self, tx, name, args, kwargs)

    return checked


def _noting_breaks(log: Callable[..., None]) -> Callable[..., None]:
    @wraps(log)
    def noted(self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if traced := observing.current():
            stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
            traced.uses_device |= _is_on_device(x.example for x in self.output.graphargs)
            traced.note_break(str(exc), stack)
        log(self, code_options, reason, exc)

    return noted


def _noting_recompiles(explain: Callable[..., list[str]]) -> Callable[..., list[str]]:
    @wraps(explain)
    def noted(*args: Any, **kwargs: Any) -> list[str]:
        reasons = explain(*args, **kwargs)
        if traced := observing.current():
            traced.failed_guards = reasons
        return reasons

    return noted


def _mend_multilabel_loss() -> None:
    """AOTAutograd decomposes this operator before any backend sees it."""
    op, key = torch.ops.aten.multilabel_margin_loss_forward.default, torch.DispatchKey.Autograd
    pytorchs = op.py_kernels.pop(key)

    @op.py_impl(key)
    def loss(x: torch.Tensor, *rest: Any) -> Any:
        if not backend.is_on_device(x):
            return pytorchs(x, *rest)
        _PADDED_LABELS.report(
            "This loss may be wrong on the device", cause="once compiled, it counts padded labels as class 0"
        )
        return margin_losses.multilabel_margin_loss(x, *rest)


def _install() -> None:
    _mend_multilabel_loss()
    trace_rules.add("localneuron.frontends.torch")
    variables = "torch._dynamo.variables"
    patches.wrap(_compiling_frames, "torch._dynamo.convert_frame.CatchErrorsWrapper.__call__")
    patches.wrap(_choosing_backend, "torch._TorchCompileInductorWrapper.__call__")
    patches.wrap(_checking_functions, f"{variables}.TorchInGraphFunctionVariable.call_function")
    patches.wrap(_checking_methods, f"{variables}.TensorVariable.call_method")
    callables = "UserDefinedObjectVariable", "SkipFunctionVariable"
    patches.wrap(nki_tracing.tracing_calls, *(f"{variables}.{name}.call_function" for name in callables))
    patches.wrap(nki_tracing.tracing_grids, f"{variables}.UserDefinedObjectVariable.mp_subscript_impl")
    patches.wrap(torch.compiler.disable, *patches.OBJECT_COLLECTIVES)
    patches.wrap(_noting_breaks, "torch._dynamo.symbolic_convert.InstructionTranslatorBase.log_graph_break")
    patches.wrap(_noting_recompiles, "torch._dynamo.convert_frame.get_and_maybe_log_recompilation_reasons")


_install()
