"""`_XLAC`: the few of torch-xla's native functions that other libraries call."""

from collections.abc import Sequence

from torch import Tensor

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.tensor import cell
from localneuron.frontends.torch.training import steps

_ir_debug = False


def sync_multi(
    tensors: Sequence[Tensor], devices: Sequence[str] = (), wait: bool = True, sync_xla_data: bool = True
) -> None:
    steps.unlazy(tensors)


def tensor_id(tensor: Tensor) -> int:
    """Equal for tensors that share their storage, which is how libraries find tied weights."""
    return id(cell(tensor).base)


def default_device() -> str:
    return str(private.DEVICE)


def set_ir_debug(enabled: bool) -> None:
    """Only remembered: every operator keeps its source line anyway."""
    global _ir_debug
    _ir_debug = bool(enabled)


def get_ir_debug() -> bool:
    return _ir_debug
