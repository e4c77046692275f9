"""A device storage has no address. safetensors asks for one to find tied weights, and takes 0 for none."""

from functools import cache

import torch

from localneuron.errors import warn


@cache
def install() -> None:
    address_of = torch.UntypedStorage.data_ptr

    def data_ptr(self: torch.UntypedStorage) -> int:
        if self.device.type != "xla":
            return address_of(self)
        warn(
            "The address of a device tensor's storage was asked for, and given as 0",
            cause="torch-xla raises 'Attempted to access the data pointer on an invalid python storage'",
            fix="Save and load on the CPU, as with xm._maybe_convert_to_cpu(model.state_dict()).",
        )
        return 0

    torch.UntypedStorage.data_ptr = data_ptr  # type: ignore[method-assign, assignment]
