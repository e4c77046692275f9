"""Under `check`, describe each rank's optimizers and sample their weights, to compare the ranks."""

import gc
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from localneuron import events, settings
from localneuron.device.collectives.observed import Joined, Trained
from localneuron.errors import user_source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy
from localneuron.simulations import current_events

_SAMPLED_ELEMENTS = 64
_SOUGHT = nn.Module, DistributedSampler
_FIX_XLA = "Call xm.optimizer_step(optimizer) in place of optimizer.step()."

Peek = Callable[[Tensor], Tensor | None]  # Gives a weight's values, if that changes nothing in the program.


@dataclass
class _Progress:
    number: int
    weights: list[int]  # The positions of those that the first step trained.
    steps: int = 0


def _names(modules: list[nn.Module]) -> dict[int, str]:
    """Name the parameters, by `id`, as their outermost modules do."""
    built = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in built for child in nn.Module.children(module)}
    outermost = (module for module in built if id(module) not in inner)
    return {id(x): name for module in outermost for name, x in nn.Module.named_parameters(module)}


def _fingerprint(values: Tensor | None) -> str | None:
    if values is None:
        return None
    sample = values.reshape(-1)[:: values.numel() // _SAMPLED_ELEMENTS + 1].to(torch.complex128, copy=True)
    is_constant = bool((sample == sample[:1]).all())  # Shards of zeros or ones begin equal too.
    return "" if is_constant else hashlib.blake2s(sample.numpy().tobytes(), digest_size=6).hexdigest()


def _copies(weights: list[Tensor]) -> list[int]:
    """Return the positions of the weights that tensor parallelism leaves whole. NxD marks all the others."""
    is_shard = [getattr(x, "tensor_model_parallel", False) for x in weights]
    return [index for index, marked in enumerate(is_shard) if not marked] if any(is_shard) else []


def _description(optimizer: Optimizer, weights: list[Tensor], fix: str) -> dict[str, Any]:
    # An optimizer knows neither its model nor its data, and one search of the heap needs no patch of PyTorch.
    found = [x for x in gc.get_objects() if issubclass(type(x), _SOUGHT)]
    names = _names([x for x in found if isinstance(x, nn.Module)])
    samplers = [x for x in found if isinstance(x, DistributedSampler)]
    options = [
        {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
        for group in optimizer.param_groups
    ]
    return {
        "shapes": [tuple(private.local_part(x).shape) for x in weights],
        "names": [names.get(id(x)) or f"one of shape {list(x.shape)}" for x in weights],
        "copies": _copies(weights),
        "is_model": all(id(x) in names for x in weights),
        "options": f"{type(optimizer).__name__} {options}",
        "has_sampler": any(getattr(sampler, "num_replicas", 1) > 1 for sampler in samplers),
        "fix": fix,
    }


class Replicas:
    """Follows the optimizers of one journal."""

    def __init__(self, peek: Peek, fix: str) -> None:
        self._peek, self._fix = peek, fix
        self._progress, self._numbers = WeakIdKeyDictionary(), itertools.count()

    def before_step(self, optimizer: Optimizer) -> None:
        place = Joined(settings.RANK.get(), settings.WORLD_SIZE.get())
        if dist.is_initialized():
            place = Joined(dist.get_rank(), dist.get_world_size())
        listed = [x for group in optimizer.param_groups for x in group["params"]]
        if optimizer not in self._progress:
            if not (trained := [i for i, x in enumerate(listed) if x.grad is not None and not x.is_cpu]):
                return
            self._progress[optimizer] = _Progress(next(self._numbers), trained)
            if place.size > 1:  # A job that forgot its collectives may never have joined.
                current_events().record(place)
        progress = self._progress[optimizer]
        progress.steps += 1
        description = fingerprints = None
        if place.size > 1 and progress.steps.bit_count() == 1 and progress.weights[-1] < len(listed):
            weights = [listed[index] for index in progress.weights]
            description = _description(optimizer, weights, self._fix) if progress.steps == 1 else None
            if progress.steps == 1 or not settings.DRY.get():
                fingerprints = [_fingerprint(self._peek(private.local_part(x))) for x in weights]
        current_events().record(Trained(progress.number, user_source(), description, fingerprints))


def _computed_value(weight: Tensor) -> Tensor | None:
    value = cell(weight).base.value if is_lazy(weight) else None
    return value.data if isinstance(value, DeviceData) and value.buffer.array is not None else None


@cache
def watch_lazy_optimizers() -> None:
    followed = [Replicas(_computed_value, _FIX_XLA)]

    def start_afresh(_: object) -> None:
        followed[0] = Replicas(_computed_value, _FIX_XLA)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if current_events().journal:
            with private.plain_dispatch():
                followed[0].before_step(optimizer)

    current_events().subscribe(start_afresh, events.JournalMoved)
    register_optimizer_step_pre_hook(hook)
