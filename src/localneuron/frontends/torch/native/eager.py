"""Decide what the calls with one signature do, and make them."""

import itertools
import time
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron import events
from localneuron.compiler.errors import CompileError
from localneuron.device import nans
from localneuron.errors import user_source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.native import (
    allocator,
    backend,
    dry,
    fallbacks,
    host,
    observing,
    operators,
    refusals,
    rounding,
    runtime,
    wide_types,
)
from localneuron.frontends.torch.native.host import Run
from localneuron.frontends.torch.native.runtime import Plan, Runtime, Work
from localneuron.frontends.torch.private import Op, aten
from localneuron.settings import native_torch as settings

_MAX_PLANS = 100_000
_LARGE_RESULT_BYTES = 2**30


@cache
def kernel_of(op: Op) -> Callable[..., Any]:
    """Make an operator's kernel. A call whose plan needs only the CPU kernel takes the quick way."""
    quick, called, view_as, adopt = (
        runtime.process.quick,
        runtime.process.called,
        backend.kept_view,
        backend.adopt,
    )
    declared, compute, name = private.schema(op), private.callable_of(op), op.name()
    inputs = operators.number_inputs(op)
    is_input = [argument.name in inputs for argument in declared.arguments]
    is_in_place = declared.is_mutable and len(declared.returns) == 1

    def operand(x: Any, key: list[Any], is_number: bool) -> Any:
        """Add an argument to the signature, and return it as the CPU kernel takes it."""
        if isinstance(x, Tensor):
            dtype, shape, strides = x.dtype, x.shape, x.stride()
            key += x.get_device(), dtype, shape, strides
            return x if x.is_cpu else view_as(x, dtype, shape, strides)
        kind = type(x)
        if kind is list or kind is tuple:
            key.append(len(x))
            return [operand(item, key, is_number) for item in x]
        key.append(kind if is_number or isinstance(x, torch._C.Generator) else x)
        return x

    def kernel(*args: Any, **kwargs: Any) -> Any:
        parts: list[Any] = [name, torch.get_default_dtype(), *kwargs]
        given = [*map(operand, args, itertools.repeat(parts), is_input)]
        named = kwargs and {name: operand(x, parts, name in inputs) for name, x in kwargs.items()}
        plan = quick.get(key := tuple(parts))
        if plan is None or torch.is_autocast_enabled("cpu"):
            return _call(op, key, args, kwargs)
        if not plan.calls:
            called.append(plan)
        plan.calls += 1
        results = compute(*given, **named)
        if is_in_place:
            return args[0]
        if type(results) is Tensor:
            return adopt(results, plan.device)
        return map_leaves(lambda x: adopt(x, plan.device) if isinstance(x, Tensor) else x, plain(results))

    return kernel


def _call(op: Op, key: Hashable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Make a call that is the first of its signature, that is being watched, or whose plan has a `run`."""
    state = runtime.current()
    with private.below_autograd():
        given, args = args, _with_tensors(op, args)
        if (plan := state.plans.get(key)) is None:
            if len(state.plans) >= _MAX_PLANS:
                state.forget_plans()
            plan = _plan(state, op, args, kwargs)
            if any(map(backend.is_on_device, leaves((args, kwargs)))):  # Else the current device may decide.
                state.plans[key] = plan
        if plan.work.kind == "download":
            state.settle()  # The monitors' counters catch up whenever the program waits.
        elif (
            key in state.plans
            and not (plan.run or state.watchers or runtime.process.watcher)
            and _is_plain(op)
            and args is given
        ):
            runtime.process.quick[key] = plan
        state.launch(plan)
        return observing.run(plan, op, args, kwargs)


@cache
def _is_plain(op: Op) -> bool:
    """Whether an operator resizes no argument, takes no device, and returns new tensors or else its first."""
    declared = private.schema(op)
    if any(argument.is_out or "Device" in str(argument.type) for argument in declared.arguments):
        return op is aten._to_copy.default
    returns_first = (
        len(declared.returns) == 1 and declared.name.endswith("_") and declared.returns[0].alias_info
    )
    return not declared.is_mutable or not declared.returns or bool(returns_first)


def _with_tensors(op: Op, args: tuple) -> tuple:
    """Python gets a wrapped number as a number, which only some operators would take back."""
    if private.takes_numbers_as_tensors(op) and op is not aten.copy_.default:
        return args
    numbers = [
        i for i in _tensor_positions(op) if i < len(args) and isinstance(args[i], int | float | complex)
    ]
    if not numbers:
        return args
    other = next(x for x in leaves(args) if isinstance(x, Tensor))
    return tuple(
        torch.tensor(x, dtype=torch.result_type(other, x), device="cpu") if i in numbers else x
        for i, x in enumerate(args)
    )


@cache
def _tensor_positions(op: Op) -> list[int]:
    return [i for i, argument in enumerate(private.schema(op).arguments) if str(argument.type) == "Tensor"]


def _plan(state: Runtime, op: Op, args: tuple, kwargs: dict[str, Any]) -> Plan:
    given = list(leaves((args, kwargs)))
    device, tensors = host.device_of(given), [x for x in given if isinstance(x, Tensor)]
    core, simulation = state.core(device.index), state.simulation
    if refuse := refusals.misplaced(op, args, kwargs, device):
        refuse()
    run: Run = host.run
    work = _transfer(state, op, args)
    if work is None:
        work, run = _computation(state, op, args, kwargs, tensors, device.index)
    if simulation.shapes_only:
        run = dry.on_shapes(run, op, args, kwargs, device)
    if work.kind == "fallback":
        run = _announced(run, work, simulation.events)
    if work.kind == "execution" and simulation.faults.are_armed():
        run = _after(lambda: simulation.faults.check(core, work.name, 0), run)
    if work.kind == "execution" and nans.are_asked_for(simulation.release) and not simulation.shapes_only:
        run = refusals.failing_on_nan(run, core)
    if refuse:
        run = _after(refuse, run)
    return Plan(
        work, core, None if run is host.run else run, tuple(tensors[0].shape) if tensors else (), device.index
    )


def _transfer(state: Runtime, op: Op, args: tuple) -> Work | None:
    if op is aten._local_scalar_dense.default:
        moved, is_upload = args[0], False
    elif op is aten.copy_.default and args[0].device != args[1].device:
        moved, is_upload = args[0], not args[0].is_cpu
    else:
        return None
    cost = operators.transfers(moved.nbytes, 1, state.simulation.instance)
    return Work(
        "upload" if is_upload else "download", op.name(), operators.describe([moved]), cost, moved.nbytes
    )


def _computation(
    state: Runtime, op: Op, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor], device: int
) -> tuple[Work, Run]:
    if not fallbacks.applies(op, args, kwargs) and wide_types.int64_route(op, args, kwargs) != "cpu":
        try:
            work, results, rounds_integers = _compiled(state, op, args, kwargs, tensors, device)
            run, dtypes = host.runner(op, args, device, False), {x.dtype for x in tensors}.union(results)
            if rounds_integers:
                run = rounding.integers_in_float32(run)
            run = rounding.as_set(
                run, op, dtypes, operators.options_of(state.simulation), bool(work.cost.flops)
            )
            return work, wide_types.narrowed(run, op, args, kwargs, results)
        except CompileError:
            if settings.FALLBACK_ONLY_FOR_UNIMPLEMENTED.get():
                raise
    # The operands go to the host, and results of the size of the first come back.
    written = private.written(op, args, kwargs) or tensors[:1]
    nbytes = sum(x.nbytes for x in (*tensors, *written) if not x.is_cpu)
    cost = operators.transfers(nbytes, 2, state.simulation.instance)
    name = "aten::_to_copy" if op is aten.copy_.default else op.name()
    return Work("fallback", name, operators.describe(tensors), cost, nbytes), host.runner(
        op, args, device, True
    )


def _compiled(
    state: Runtime, op: Op, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor], device: int
) -> tuple[Work, list[torch.dtype], bool]:
    """Compile the operator and load it on the device's core, unless that has been done for these shapes."""
    key, simulation = (op, device, operators.signature(op, args, kwargs)), state.simulation
    if key not in state.compiled:
        started = time.perf_counter()
        compiled = operators.compile_call(op, args, kwargs, simulation)
        if compiled.result_bytes > _LARGE_RESULT_BYTES:  # The device must fail before the host does.
            torch.empty(compiled.result_bytes, dtype=torch.uint8, device=f"{backend.NAME}:{device}")
        size = sum(compiled.memory.values())
        allocator.book(device, state.core(device), "Eager operators", compiled.memory, size)
        work = Work("execution", op.name(), operators.describe(tensors), compiled.cost, 0, compiled.elsewhere)
        state.compiled[key] = work, compiled.results, compiled.rounds_integers
        name = f"{work.name}({work.operands})"
        simulation.events.announce(events.Compile(name, time.perf_counter() - started, ""))
    return state.compiled[key]


def _announced(run: Run, work: Work, bus: events.EventBus) -> Run:
    return _after(lambda: bus.announce(events.Fallback(work.name, user_source())), run)


def _after(first: Any, run: Run) -> Run:
    def both(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        first()
        return run(op, args, kwargs)

    return both
