"""Loaders that move each batch to the device, and mark the steps between batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from localneuron.frontends.torch import unbuilt
from localneuron.frontends.torch.training import devices as xla_devices
from localneuron.frontends.torch.training import steps, transfers
from localneuron.frontends.torch.training.devices import Device


class ParallelLoader:
    """One pass over `cpu_loader`. Batches are read as they are asked for, never ahead."""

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
            unbuilt.ShardingSpec()
        if len(devices) != 1:
            raise ValueError(f"Each process has one device, but the loader got {len(devices)}")
        if batches_per_execution < 1:
            raise ValueError(f"batches_per_execution must be at least 1, got {batches_per_execution}")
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
        return transfers.to_device(next(self._batches), device)

    def close(self) -> None:
        self._batches = iter(())


class PerDeviceLoader:
    def __init__(self, loader: ParallelLoader, device: Device) -> None:
        self._loader, self._device = loader, device
        self._asked = 0

    def __iter__(self) -> "PerDeviceLoader":
        return self

    def __len__(self) -> int:
        return self._loader.per_device_samples()

    def __next__(self) -> Any:
        self._asked += 1
        if self._asked % self._loader.batches_per_execution == 0:
            steps.mark_step()
        try:
            return self._loader.next_item(self._device)
        except StopIteration:
            steps.mark_step()
            raise

    next = __next__


class MpDeviceLoader:
    """As `ParallelLoader`, with a new pass for each loop over it. Keywords go to that class."""

    def __init__(self, loader: Iterable[Any], device: Device, **kwargs: Any) -> None:
        self._loader: Any = loader
        self._device, self._parallel_loader_kwargs = device, kwargs

    def __iter__(self) -> PerDeviceLoader:
        loader = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return loader.per_device_loader(self._device)

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def dataset(self) -> Any:
        """accelerate asks for it when it saves its state."""
        return self._loader.dataset
