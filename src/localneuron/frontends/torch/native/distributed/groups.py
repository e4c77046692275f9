"""Make the backend's groups. The first takes this rank's core and joins the job."""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from localneuron import differences, settings
from localneuron.device.collectives.calls import named
from localneuron.frontends.torch import private
from localneuron.frontends.torch.distributed import joining, membership
from localneuron.frontends.torch.native import runtime
from localneuron.frontends.torch.native.distributed import absent, collectives, ddp, kernels, sampling
from localneuron.frontends.torch.xla.refusals import DeviceAssertionError
from localneuron.settings.declare import index_ranges, temporarily

_TOO_LATE = differences.Refusal(
    '`init_process_group("neuron")` must come before the first device tensor.',
    "real library",
    raises=DeviceAssertionError,
    fix="Call dist.init_process_group before you create a tensor on the device, or move a model there.",
)
_FEW_CORES = differences.Refusal(
    "On the `neuron` backend, `NEURON_RT_VISIBLE_CORES` must name one core, or one for each local worker at "
    "least.",
    "real library",
    fix="Name more cores, or start fewer workers.",
)
_LEFT_OUT = differences.IgnoredOption(
    "The workers between a node's first and last, in a dry run of a large job",
    "They are taken to do as the last does. To start all, set LOCALNEURON_DRY_WORKERS to their number.",
)
differences.Harmless(
    "A process group's `timeout` has no effect on the `neuron` backend: a job ends by its ranks' states."
)


@dataclass
class _World:
    rank: int = 0
    size: int = 1
    running: list[int] = field(default_factory=lambda: [0])
    member: membership.Member | None = None


_world = _World()


def _take_named_core(state: runtime.Runtime, text: str) -> None:
    """Take this worker's entry of the visible cores. A single core is its own, whatever its rank."""
    cores, place = [core for run in index_ranges(text) for core in run], settings.LOCAL_RANK.get()
    if len(cores) > 1 and place >= len(cores):
        cause = f"{settings.RT_VISIBLE_CORES.name} is {text}"
        raise _FEW_CORES.error(
            f"local_rank {place} exceeds available visible cores ({len(cores)})", cause=cause
        )
    own = str(cores[place if len(cores) > 1 else 0])
    with temporarily(settings.RT_VISIBLE_CORES.name, own), temporarily(settings.LOCAL_WORLD_SIZE.name, "1"):
        state.simulation.acquire_cores(as_worker=True)


def _start_runtime() -> None:
    state = runtime.current()
    if state.is_started and not state.worker:
        raise _TOO_LATE.error(
            "Neuron runtime should not be initialized before the init_process_group.",
            cause="the group gives each rank its core, and this process has taken its cores already",
        )
    if re.fullmatch(r"\d{1,4}([,-]\s*\d{1,4})*", text := os.environ.get(settings.RT_VISIBLE_CORES.name, "")):
        _take_named_core(state, text)
    state.start(as_worker=True)
    torch.neuron._lazy_init()  # type: ignore[attr-defined]


def _join(store: dist.Store, rank: int, size: int, is_on_device: bool) -> None:
    """A launcher such as `mp.spawn` sets no variables. Its ranks are taken to share one node."""
    per_node = settings.LOCAL_WORLD_SIZE.get() if os.environ.get(settings.LOCAL_WORLD_SIZE.name) else size
    places = {
        settings.RANK: rank,
        settings.WORLD_SIZE: size,
        settings.LOCAL_WORLD_SIZE: per_node,
        settings.LOCAL_RANK: settings.LOCAL_RANK.get() or rank % per_node,
    }
    with ExitStack() as stack:
        for setting, value in places.items():
            stack.enter_context(temporarily(setting.name, str(value)))
        if is_on_device:
            _start_runtime()
        if (rank, size) == (_world.rank, _world.size):
            return
        membership.forget()
        running, member = sampling.running_ranks(size), None
        if size > 1:
            membership.install()
            member = membership.member(partial(joining.join_as_worker, store, running))
    _world.rank, _world.size, _world.running, _world.member = rank, size, running, member
    if left_out := set(range(size)).difference(running):
        _LEFT_OUT.note(named(left_out))
        absent.allow_partial_checkpoints()
    elif member:
        member.check_rules()


def create(options: Any, is_on_device: bool) -> Any:
    """Return the inert backend that stands for a new group."""
    if ranks := list(options.global_ranks_in_group):  # The default group may have another backend.
        _join(
            dist.PrefixStore("neuron", private.default_store()),
            dist.get_rank(),
            dist.get_world_size(),
            is_on_device,
        )
    else:
        _join(options.store, options.group_rank, options.group_size, is_on_device)
    kernels.install(sampling.is_active())
    ddp.install()
    inert = private.inert_backend(options.group_rank, options.group_size)
    kernels.GROUPS[inert] = collectives.Group(
        options.group_id, ranks or range(_world.size), _world.rank, _world.running, _world.member
    )
    return inert
