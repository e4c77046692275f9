"""Decide what the calls with one signature do, and make those calls that need Python."""

import time
from typing import Any

import torch
from torch import Tensor

from localneuron import events
from localneuron.compiler.errors import CompileError
from localneuron.errors import user_source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves
from localneuron.frontends.torch.native import (
    allocator,
    backend,
    devices,
    dry,
    fallbacks,
    host,
    operators,
    refusals,
    runtime,
    wide_types,
)
from localneuron.frontends.torch.native.host import Run
from localneuron.frontends.torch.native.runtime import Plan, Runtime, Work
from localneuron.frontends.torch.private import Op
from localneuron.settings import native_torch as settings

aten = torch.ops.aten

_MAX_PLANS = 100_000


def call(op: Op, *args: Any, **kwargs: Any) -> Any:
    """The kernel for a signature that is new, that is being watched, or whose plan has a `run`."""
    number, device = backend.call("pending_signature"), runtime.current()
    with private.below_autograd():
        args = _with_tensors(op, args)
        if (plan := device.plans.get(number)) is None:
            plan = _plan(device, op, args, kwargs)
            if len(device.plans) >= _MAX_PLANS:
                device.forget_plans()
            device.plans[number] = plan
            if plan.run is None:
                backend.call("run_on_host_from_now", number)
        device.launch(plan)
        return (plan.run or host.run)(op, args, kwargs)


def _with_tensors(op: Op, args: tuple) -> tuple:
    """Python gets a wrapped number as a number, which `copy_` would not take back."""
    if op is aten.copy_.default and not isinstance(args[1], Tensor):
        return args[0], torch.tensor(args[1], dtype=args[0].dtype, device="cpu"), *args[2:]
    return args


def _device_of(given: list[Any]) -> torch.device:
    for x in given:
        if backend.is_on_device(x):
            return x.device
    named = (x for x in given if isinstance(x, torch.device) and x.type == backend.NAME)
    return torch.device(backend.NAME, devices.index_of(next(named, None)))


def _plan(state: Runtime, op: Op, args: tuple, kwargs: dict[str, Any]) -> Plan:
    given = list(leaves((args, kwargs)))
    device, tensors = _device_of(given), [x for x in given if isinstance(x, Tensor)]
    core, simulation = state.core(device.index), state.simulation
    if refuse := refusals.misplaced(op, args, kwargs, device):
        refuse()
    work, run = _transfer(state, op, args), host.run
    if work is None:
        work, run = _computation(state, op, args, kwargs, tensors, device.index)
    if simulation.shapes_only:
        run = dry.on_shapes(run, op, args, kwargs, device)
    if work.kind == "fallback":
        run = _announced(run, work, simulation.events)
    if refuse:
        run = _after(refuse, run)
    return Plan(work, core, None if run is host.run else run)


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
            work, results = _compiled(state, op, args, kwargs, tensors, device)
            return work, wide_types.narrowed(
                host.with_generator(op, device, False), op, args, kwargs, results
            )
        except CompileError:
            if settings.FALLBACK_ONLY_FOR_UNIMPLEMENTED.get():
                raise
    # The operands go to the host, and results of the size of the first come back.
    written = private.written(op, args, kwargs) or tensors[:1]
    nbytes = sum(x.nbytes for x in (*tensors, *written) if not x.is_cpu)
    cost = operators.transfers(nbytes, 2, state.simulation.instance)
    name = "aten::_to_copy" if op is aten.copy_.default else op.name()
    return Work("fallback", name, operators.describe(tensors), cost, nbytes), host.with_generator(
        op, device, True
    )


def _compiled(
    state: Runtime, op: Op, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor], device: int
) -> tuple[Work, list[torch.dtype]]:
    """Compile the operator and load it on the device's core, unless that has been done for these shapes."""
    key, simulation = (op, device, operators.signature([args, *kwargs.items()])), state.simulation
    if key not in state.compiled:
        started = time.perf_counter()
        compiled = operators.compile_call(op, args, kwargs, simulation.instance, simulation.release.name)
        size = sum(compiled.memory.values())
        allocator.book(device, state.core(device), "Eager operators", compiled.memory, size)
        work = Work("execution", op.name(), operators.describe(tensors), compiled.cost)
        state.compiled[key] = work, compiled.results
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
