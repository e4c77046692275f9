"""DDP on the device: its doubtful options, and the pinned memory that two of them need."""

import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.native import backend, pinning

_KNOWN_FAILURES = differences.PossibleRefusal(
    "DDP's `find_unused_parameters`, `static_graph` and `bucket_cap_mb` run, though AWS's tests of them on "
    "the "
    "`neuron` backend are expected to fail.",
    "manual",
    fix="Keep DDP's defaults. In the Trainer, set ddp_find_unused_parameters=False.",
)
_UNNAMED = differences.PossibleRefusal(
    "DDP runs on a default group that was made without naming the `neuron` backend. PyTorch then looks for "
    "gloo in it, as with any backend that is a plugin.",
    fix='Call dist.init_process_group("neuron") first.',
)


@cache
def _name_backend(group: Any) -> None:
    if group and dist.get_backend(group) == "undefined":
        text = "Could not find backend type 1 for Process Group with name gloo"
        _UNNAMED.warn(
            text, cause="the default group names no backend, so DDP may fail with this on the device"
        )
        private.make_plugin_default(group)


@cache
def _allow_pinned_copies() -> torch.library.Library:
    """DDP's C++ asks for a pinned copy of its map of used parameters, which needs a C++ allocator."""
    allocate = private.kernel_for(torch.ops.aten.empty_strided.default, "CPU")

    def kernel(*args: Any, pin_memory: bool | None = None, **options: Any) -> Tensor:
        made = allocate(*args, **options)
        return pinning.mark(made) if pin_memory else made

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns that its own kernel is replaced.
        library.impl("empty_strided", kernel, "CPU")
    return library


def _with_checks(construct: Callable[..., None]) -> Callable[..., None]:
    @wraps(construct)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        _name_backend(dist.group.WORLD)
        construct(self, *args, **kwargs)
        if self.device_type != backend.NAME:
            return
        if self.find_unused_parameters or self.static_graph:
            _allow_pinned_copies()
        chosen = {
            "find_unused_parameters": self.find_unused_parameters,
            "static_graph": self.static_graph,
            "bucket_cap_mb": self.bucket_bytes_cap != 25 * 2**20,  # accelerate always names the default.
        }
        for option in filter(chosen.get, chosen):
            text = f"DistributedDataParallel with {option} may fail on the device"
            _KNOWN_FAILURES.warn(text, cause="it runs here, but AWS's tests of it are expected to fail")

    return checked


@cache
def install() -> None:
    patches.wrap(_with_checks, "torch.nn.parallel.DistributedDataParallel.__init__")
