"""Move a model's tensors between the meta device, the host and the device."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from localneuron import overlay, settings
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.xla import devices, steps
from localneuron.libraries import dry_run
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.parallel_state import is_global_rank_zero
from localneuron.observe import step_parts
from localneuron.settings.large_training import CPU_MODE


def cpu_mode() -> bool:
    return CPU_MODE.get()


def get_device() -> torch.device:
    return torch.device("cpu") if cpu_mode() else devices.xla_device()


def mark_step() -> None:
    if not cpu_mode():
        steps.mark_step()


def mark_part(*name: Hashable) -> None:
    """Execute the pending graph as one named part of a training step."""
    with step_parts.named(name):
        mark_step()


def master_print(*args: Any, **kwargs: Any) -> None:
    if is_global_rank_zero():
        print(*args, **kwargs)


def barrier(tag: str) -> None:
    mark_step()
    grid.current().world.gather_objects(tag)


def is_trial_run() -> bool:
    """Whether the device gives zeros for results, as it does in a dry run and while precompiling."""
    return not cpu_mode() and (dry_run.is_active() or settings.EXTRACT_GRAPHS_ONLY.get())


class Slot(NamedTuple):
    """Where a module holds a parameter or a buffer. A tied parameter has several slots."""

    key: str
    owner: nn.Module
    table: dict[str, Tensor]
    name: str

    @property
    def tensor(self) -> Tensor:
        return self.table[self.name]


def slots_of(model: nn.Module) -> list[Slot]:
    return [
        Slot(f"{path}.{name}".lstrip("."), owner, table, name)
        for path, owner in model.named_modules(remove_duplicate=False)
        for table in private.module_tables(owner)
        for name, tensor in table.items()
        if tensor is not None
    ]


def _like(old: Tensor, data: Tensor) -> Tensor:
    new = nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data
    vars(new).update(vars(old))
    return new


def replace(slots: Iterable[Slot], convert: Callable[[Tensor], Tensor]) -> None:
    """Convert each slot's tensor, keeping the ties and attributes that `Module.to` would lose."""
    places: dict[int, list[Slot]] = {}
    for slot in slots:
        places.setdefault(id(slot.tensor), []).append(slot)
    for tied in places.values():
        new = _like(tied[0].tensor, convert(tied[0].tensor.detach()))
        for slot in tied:
            slot.table[slot.name] = new


def materialize(slots: list[Slot], param_init_fn: Callable[..., Any]) -> None:
    """Allocate meta tensors on the host, and initialise them. A dry run needs neither."""
    if dry_run.is_active() and not cpu_mode():
        return
    empty = [slot for slot in slots if slot.tensor.is_meta]
    replace(empty, lambda x: torch.zeros_like(x, device="cpu"))
    takes_device = len(inspect.signature(param_init_fn).parameters) > 1  # NxD accepts either signature.
    with torch.no_grad():
        for owner in dict.fromkeys(slot.owner for slot in empty):
            param_init_fn(owner, *[torch.device("cpu")] * takes_device)


def move(slots: list[Slot], device: torch.device | str) -> None:
    target = torch.device(device)
    elsewhere = [slot for slot in slots if slot.tensor.device.type != target.type]
    if dry_run.is_active() and target.type == "xla":
        overlay.note_zeros()
        replace(elsewhere, lambda x: torch.empty_like(x, device=target))
        mark_part("weights")
        return
    if empty := [slot.key for slot in elsewhere if slot.tensor.is_meta]:
        raise DeviceValueError(
            "Cannot copy out of meta tensor; no data!",
            cause=f"{empty[0]} is on the meta device",
            fix="Pass a param_init_fn, or use `localneuron check --dry`, which needs no weights.",
        )
    replace(elsewhere, lambda x: x.to(target))


def move_model_to_device(model: nn.Module, device: torch.device | str) -> None:
    if own := getattr(model, "move_model_to_device", None):  # A pipeline moves only its stages.
        own()
    else:
        move(slots_of(model), device)


def reinit_model(model: nn.Module, device: torch.device, param_init_fn: Callable[..., Any]) -> None:
    materialize(slots_of(model), param_init_fn)
    move(slots_of(model), device)


def get_model_sequential(
    model: nn.Module,
    device: torch.device,
    sequential_move_factor: int = 11,
    param_init_fn: Callable[..., Any] | None = None,
) -> nn.Module:
    if param_init_fn and not hasattr(model, "move_model_to_device"):
        materialize(slots_of(model), param_init_fn)
    move_model_to_device(model, device)
    return model


@contextmanager
def init_on_device(
    device: torch.device, include_buffers: bool = False, force_custom_init_on_device: bool = False
) -> Iterator[None]:
    """Move parameters to `device` as modules register them. Buffers stay, unless included."""

    def moved(module: nn.Module, name: str, tensor: Tensor | None) -> Any:
        if tensor is None or tensor.device.type == torch.device(device).type:
            return None
        return _like(tensor, tensor.detach().to(device))

    hooks = [nn.modules.module.register_module_parameter_registration_hook(moved)]
    if include_buffers:
        hooks.append(nn.modules.module.register_module_buffer_registration_hook(moved))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
