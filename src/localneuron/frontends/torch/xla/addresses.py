"""A device storage has no address, and so cannot be shared either."""

from functools import cache
from typing import Any

import torch

from localneuron import differences

_NO_ADDRESS = differences.Refusal(
    "`data_ptr()` of a device tensor's storage, which safetensors calls to find tied weights.",
    "manual",
    fix="Save and load on the CPU, as with xm._maybe_convert_to_cpu(model.state_dict()).",
)
_NOT_SHAREABLE = differences.Refusal(
    "`share_memory_` of a device tensor, as when it is sent to another process.",
    "real library",
    fix="Send a CPU copy, and move it to the device in the process that uses it.",
)


@cache
def install() -> None:
    address_of, share = torch.UntypedStorage.data_ptr, torch.UntypedStorage.share_memory_

    def data_ptr(self: torch.UntypedStorage) -> int:
        if self.device.type != "xla":
            return address_of(self)
        _NO_ADDRESS.refuse(
            "Attempted to access the data pointer on an invalid python storage.",
            cause="a device tensor's storage has no address",
        )
        return 0

    def share_on_cpu(self: torch.UntypedStorage) -> Any:
        if self.device.type != "xla":
            return share(self)
        raise _NOT_SHAREABLE.error("_share_fd_: only available on CPU", cause="the tensor is on the device")

    torch.UntypedStorage.share_memory_ = share_on_cpu  # type: ignore[method-assign]
    torch.UntypedStorage.data_ptr = data_ptr  # type: ignore[method-assign, assignment]
