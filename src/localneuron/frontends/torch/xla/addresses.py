"""A device storage has no address, and so cannot be shared either."""

import sys
from functools import cache, wraps
from typing import Any

import torch

from localneuron import differences, settings
from localneuron.errors import is_internal, is_library
from localneuron.frontends.torch.lazy.tensor import is_lazy

_NO_ADDRESS = differences.Refusal(
    "`data_ptr()` of a device tensor's storage, which safetensors calls to find tied weights.",
    "manual",
    fix="Save and load on the CPU, as with xm._maybe_convert_to_cpu(model.state_dict()).",
)
_TENSOR_HAS_NO_ADDRESS = differences.Refusal(
    "`data_ptr()` of a device tensor aborts the process, unless `XLA_DISABLE_FUNCTIONALIZATION=0`, where it "
    "is 0. The wording is ours.",
    "real library",
    fix="Compare the tensors with `is`, or take addresses on the CPU.",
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

    tensor_address_of = torch.Tensor.data_ptr

    @wraps(tensor_address_of)
    def tensor_data_ptr(self: torch.Tensor) -> int:
        address = tensor_address_of(self)
        if not address and is_lazy(self) and settings.DISABLE_FUNCTIONALIZATION.get():
            # Libraries that are newer than the release ask for it where theirs did not.
            caller = sys._getframe(1).f_code.co_filename
            if not is_internal(caller) and not is_library(caller):
                _TENSOR_HAS_NO_ADDRESS.refuse(
                    "Cannot access data pointer of a device tensor", cause="a device tensor has no address"
                )
        return address

    def share_on_cpu(self: torch.UntypedStorage) -> Any:
        if self.device.type != "xla":
            return share(self)
        raise _NOT_SHAREABLE.error("_share_fd_: only available on CPU", cause="the tensor is on the device")

    torch.UntypedStorage.share_memory_ = share_on_cpu  # type: ignore[method-assign]
    torch.UntypedStorage.data_ptr = data_ptr  # type: ignore[method-assign, assignment]
    torch.Tensor.data_ptr = tensor_data_ptr  # type: ignore[method-assign]
