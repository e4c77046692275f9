"""Data loaders that move each batch to the device and mark the steps, and `DataParallel` on top of them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from localneuron import differences
from localneuron.errors import note, user_source
from localneuron.frontends.torch.xla import devices as xla_devices
from localneuron.frontends.torch.xla import steps, transfers, unsupported
from localneuron.frontends.torch.xla.devices import Device

_PREFETCH = differences.IgnoredOption(
    "The loaders' prefetch sizes and thread count",
    "A batch is read when it is asked for, so prefetched batches take no device memory.",
)
differences.Matched(
    "`MpDeviceLoader` has no `dataset`, so accelerate's `save_state` fails after `prepare` of a loader. The "
    "loaders' `batchdim` has no effect.",
    "real library",
)
_STEP_END = "mark_step in parallel loader at step end"


class ParallelLoader:
    """One pass over `cpu_loader`. Batches are read on demand, with no prefetching."""

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[Device],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
    ) -> None:
        if input_sharding is not None:
            unsupported.refuse_spmd("input_sharding")
        if len(devices) != 1:
            raise ValueError(f"Each process has one device, but the loader got {len(devices)}")
        if batches_per_execution < 1:
            raise ValueError(f"batches_per_execution must be at least 1, got {batches_per_execution}")
        if (loader_prefetch_size, device_prefetch_size, host_to_device_transfer_threads) != (16, 8, 1):
            _PREFETCH.note("the loader's prefetching")
        xla_devices.check(devices[0])
        self._cpu_loader: Any = cpu_loader
        self._batches: Iterator[Any] = iter(cpu_loader)
        self.batches_per_execution = batches_per_execution

    def per_device_loader(self, device: Device) -> "PerDeviceLoader":
        xla_devices.check(device)
        return PerDeviceLoader(self, device)

    def per_device_samples(self) -> int:
        return len(self._cpu_loader)

    def next_item(self, device: Device) -> Any:
        return self.send_cpu_data_to_device([next(self._batches)], device)[0]

    def send_cpu_data_to_device(self, batches: Any, device: Device) -> Any:
        return transfers.send_cpu_data_to_device(batches, device)

    def close(self) -> None:
        self._batches = iter(())


class PerDeviceLoader:
    """The iterator of a `ParallelLoader`. It marks a step between batches."""

    def __init__(self, loader: ParallelLoader, device: Device) -> None:
        self._loader, self._device = loader, device
        self._batches_since_step = 0

    def __iter__(self) -> "PerDeviceLoader":
        return self

    def __len__(self) -> int:
        return self._loader.per_device_samples()

    def __next__(self) -> Any:
        self._batches_since_step += 1
        if steps.get_tracer_marked_step():
            steps.set_tracer_marked_step(False)
        elif self._batches_since_step >= self._loader.batches_per_execution:
            self._batches_since_step = 0
            steps.step_for(_STEP_END)
        try:
            return self._loader.next_item(self._device)
        except StopIteration:
            steps.step_for(_STEP_END)
            raise

    next = __next__


class MpDeviceLoader:
    """A loader that starts a new `ParallelLoader`, with the given keywords, for each epoch."""

    def __init__(self, loader: Iterable[Any], device: Device, **kwargs: Any) -> None:
        self._loader: Any = loader
        self._device, self._parallel_loader_kwargs = device, kwargs

    def __iter__(self) -> PerDeviceLoader:
        loader = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return loader.per_device_loader(self._device)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        text = f"{type(self).__name__!r} object has no attribute {name!r}"
        if name == "dataset":  # Libraries probe for it, so `check` does not report this.
            cause, fix = "torch-xla's loader has none", "Set loader.dataset = dataset on the prepared loader."
            text += "\n" + note("The device would refuse this.", cause, fix, user_source())
        raise AttributeError(text)


class Context:
    """State that a training loop keeps between calls, such as its optimizer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def getattr_or(self, name: str, defval: Any) -> Any:
        """Return an attribute. If it is unset, set it to `defval`, or to `defval()` for a function."""
        if getattr(self, name, None) is None:
            setattr(self, name, defval() if callable(defval) else defval)
        return getattr(self, name)


class DataParallel:
    """Runs a loop on a copy of a model for each device of the process. As under torchrun, there is one.

    With an empty `device_ids`, the model stays where it is. Keywords go to `ParallelLoader`.
    """

    def __init__(
        self,
        network: nn.Module | Callable[[], nn.Module],
        device_ids: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        model = network if isinstance(network, nn.Module) else network()
        self._chosen = xla_devices.get_xla_supported_devices() if device_ids is None else list(device_ids)
        for device in self._chosen:
            xla_devices.check(device)
        if self._chosen:
            model = copy.deepcopy(model).to(self._chosen[0])
        places = {str(each) for each in self._chosen or (p.device for p in model.parameters())} or {"cpu"}
        if len(places) > 1:
            raise RuntimeError(f"Model uses more than one device: {sorted(places)}")
        self._model, self._context, self._options = model, Context(torch.device(places.pop())), kwargs

    @property
    def devices(self) -> list[str]:
        return [str(self._context.device)]

    @property
    def models(self) -> list[nn.Module]:
        return [self._model]

    def __call__(
        self, loop_fn: Callable[..., Any], loader: Iterable[Any], batchdim: int = 0, **kwargs: Any
    ) -> list[Any]:
        """Return, for each device, the result of `loop_fn(model, batches, device, context)`."""
        device = self._context.device
        if not self._chosen:
            return [loop_fn(self._model, enumerate(loader), device, self._context, self._options)]
        batches = ParallelLoader(loader, self._chosen, batchdim, **self._options).per_device_loader(device)
        return [loop_fn(self._model, batches, device, self._context, **kwargs)]
