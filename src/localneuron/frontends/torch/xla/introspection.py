"""`_XLAC`'s questions about how the device holds a tensor."""

from torch import Tensor

from localneuron.frontends.torch.lazy import step
from localneuron.frontends.torch.lazy.data import DeviceData
from localneuron.frontends.torch.lazy.tensor import cell, read
from localneuron.frontends.torch.xla.builder.shapes import text_of


def shape_type(tensor: Tensor) -> str:
    """XLA's name for the element type, such as `bf16`."""
    return text_of(read(tensor).type).partition("[")[0]


def buffer_pointer(tensor: Tensor) -> int:
    """The address of the tensor's buffer, which tells whether a step updated it in place."""
    step.compute([tensor])
    data = cell(tensor).base.value
    if not isinstance(data, DeviceData):
        raise RuntimeError("Could not get the buffer pointer for XLATensor without a data handle")
    return data.buffer.filled().unsafe_buffer_pointer()
