"""PyTorch's dtypes and tensors as the graph's types and NumPy's arrays."""

import numpy as np
import torch
from torch import Tensor

from localneuron.errors import NotBuiltError
from localneuron.frontends.torch import private
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.runtime.host import xla

_ELEMENT_TYPES = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "ui8",
    torch.uint16: "ui16",
    torch.uint32: "ui32",
    torch.uint64: "ui64",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}  # For the narrow floats, which NumPy lacks.
TORCH_DTYPES = {name: dtype for dtype, name in _ELEMENT_TYPES.items()}


def element_type(dtype: torch.dtype) -> str:
    if dtype not in _ELEMENT_TYPES:
        raise NotBuiltError(f"Tensors of {dtype} are not built", cause="the graph has no such element type")
    return _ELEMENT_TYPES[dtype]


def type_of(tensor: Tensor) -> TensorType:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NotBuiltError(
            "Sparse and nested tensors are not built",
            cause="a graph holds dense tensors",
            fix="Make it dense.",
        )
    return TensorType(tuple(tensor.shape), element_type(tensor.dtype))


def compact(tensor: Tensor) -> Tensor:
    """The tensor's values in row-major order, shared with it where they already are."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor may still have any stride in a dimension of size 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Shares the tensor's memory, whatever its strides."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    bits = tensor.view(_SAME_WIDTH.get(tensor.itemsize, tensor.dtype))
    return bits.numpy().view(NUMPY_TYPES[element_type(tensor.dtype)])


def to_buffer(tensor: Tensor) -> xla.Buffer:
    if not tensor.numel():
        return xla.from_numpy(to_numpy(tensor))
    return xla.from_dlpack(private.to_dlpack(compact(tensor)))


def from_buffer(buffer: xla.Buffer) -> Tensor:
    return private.from_dlpack(xla.to_dlpack(buffer))
