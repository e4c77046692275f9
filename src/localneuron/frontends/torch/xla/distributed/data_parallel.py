"""`data_parallel`: a copy of a model for each device of the process. Here, as under torchrun, that is one."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from localneuron.frontends.torch.xla import devices as xla_devices
from localneuron.frontends.torch.xla.loaders import ParallelLoader


class Context:
    """What a loop keeps between calls, such as its optimizer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def getattr_or(self, name: str, defval: Any) -> Any:
        """The attribute, which is first set to `defval`, or to its result if that is a function."""
        if getattr(self, name, None) is None:
            setattr(self, name, defval() if callable(defval) else defval)
        return getattr(self, name)


class DataParallel:
    """With an empty `device_ids`, the model stays where it is. Keywords go to `ParallelLoader`."""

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
        """For each device, the result of `loop_fn(model, batches, device, context)`."""
        device = self._context.device
        if not self._chosen:
            return [loop_fn(self._model, enumerate(loader), device, self._context, self._options)]
        batches = ParallelLoader(loader, self._chosen, batchdim, **self._options).per_device_loader(device)
        return [loop_fn(self._model, batches, device, self._context, **kwargs)]
