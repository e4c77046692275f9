"""`torch.load(..., map_location="xla")`. The device has no storages to load into, so the host's are moved."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from localneuron.frontends.torch import private
from localneuron.frontends.torch.training import transfers


def _device_for_cpu_tensors(map_location: Any) -> str | None:
    target = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    is_ours = isinstance(target, str | torch.device) and str(target).partition(":")[0] == "xla"
    return str(target) if is_ours else None


def _by_way_of_the_host(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def wrapped(file: Any, map_location: Any, *args: Any, **kwargs: Any) -> Any:
        device = _device_for_cpu_tensors(map_location)
        data = load(file, "cpu" if device else map_location, *args, **kwargs)
        return transfers.to_device(data, device) if device else data

    return wrapped


@cache
def install() -> None:
    private.wrap_checkpoint_readers(_by_way_of_the_host)
