"""Convert PyTorch's dtypes and tensors to the graph's types, NumPy arrays and XLA buffers."""

import numpy as np
import torch
from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceError
from localneuron.frontends.torch import private
from localneuron.graph.types import NUMPY_TYPES, TensorType
from localneuron.host import xla


class DeviceNotImplementedError(DeviceError, NotImplementedError):
    """A refusal that the real stack raises as a NotImplementedError."""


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
    torch.float8_e4m3fnuz: "f8E4M3FNUZ",
    torch.float8_e5m2fnuz: "f8E5M2FNUZ",
    torch.float8_e8m0fnu: "f8E8M0FNU",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}  # For the narrow floats, which NumPy lacks.
TORCH_DTYPES = {name: dtype for dtype, name in _ELEMENT_TYPES.items()}

_NO_SUCH_TENSOR = differences.Refusal(
    "Sparse, strided nested and quantised tensors cannot be on the device, nor can `complex32`.",
    "real library",
    raises=DeviceNotImplementedError,
)
_NO_SUCH_TYPE = differences.NotBuilt(
    "Tensors of packed types, such as `float4_e2m1fn_x2`",
    "The graph has no element type that packs several values into a byte.",
)
_QUANTIZED = torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4


def no_such_tensor(backend: str) -> Exception:
    """Return the error for a Sparse, NestedTensor or Quantized tensor, named as in PyTorch's dispatch key."""
    return _NO_SUCH_TENSOR.error(
        f"Could not run the operator with arguments from the '{backend}XLA' backend",
        cause="torch-xla holds only dense tensors of plain numbers",
        fix="Use a dense tensor: pad a nested one, and keep a quantised one as int8 with a scale.",
    )


def element_type(dtype: torch.dtype) -> str:
    if dtype not in _ELEMENT_TYPES:
        if dtype in _QUANTIZED:
            raise no_such_tensor("Quantized")
        if dtype == torch.complex32:
            raise _NO_SUCH_TENSOR.error("Type not supported: ComplexHalf", cause="XLA has no such type")
        raise _NO_SUCH_TYPE.error(f"Tensors of {dtype} are not built", cause="the graph has no such type")
    return _ELEMENT_TYPES[dtype]


def type_of(tensor: Tensor) -> TensorType:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise no_such_tensor("NestedTensor" if tensor.is_nested else "Sparse")
    return TensorType(tuple(tensor.shape), element_type(tensor.dtype))


def compact(tensor: Tensor) -> Tensor:
    """Return the tensor in row-major order, without a copy where it already is."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor may still have any stride in a dimension of size 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return an array that shares the tensor's memory, whatever its strides, or a copy of a `neuron` one."""
    tensor = (
        (tensor if tensor.is_cpu or tensor.is_meta else tensor.cpu()).detach().resolve_conj().resolve_neg()
    )
    bits = tensor.view(_SAME_WIDTH.get(tensor.itemsize, tensor.dtype))
    return bits.numpy().view(NUMPY_TYPES[element_type(tensor.dtype)])


def to_buffer(tensor: Tensor) -> xla.Buffer:
    if not tensor.numel():
        return xla.from_numpy(to_numpy(tensor))
    return xla.from_dlpack(private.to_dlpack(compact(tensor)))


def from_buffer(buffer: xla.Buffer) -> Tensor:
    return private.from_dlpack(xla.to_dlpack(buffer))
