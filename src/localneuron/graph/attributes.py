"""Structured operator attributes. All are hashable, and print as MLIR."""

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from localneuron.graph.types import ELEMENT_TYPES, NUMPY_TYPES, TensorType

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Raw:
    """An attribute that no pass looks into, kept as MLIR text."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Literal:
    """A constant's value. Held as bytes, so that NaNs compare equal and the two zeros do not."""

    type: TensorType
    data: bytes

    @classmethod
    def of(cls, array: np.ndarray) -> "Literal":
        return cls(TensorType(array.shape, ELEMENT_TYPES[array.dtype]), array.tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, NUMPY_TYPES[self.type.dtype]).reshape(self.type.shape)

    def __str__(self) -> str:
        if not self.data:
            return f"dense<> : {self.type}"
        if self.type.dtype == "i1":
            return f"dense<{str(self.array.tolist()).lower()}> : {self.type}"
        return f'dense<"0x{self.data.hex()}"> : {self.type}'


@dataclass(frozen=True)
class DimensionNumbers:
    """Base of the attributes that are lists of named dimensions. Fields have StableHLO's names."""

    mnemonic: ClassVar[str]

    def __str__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        parts = (f"{name} = {list(v) if isinstance(v, tuple) else v}" for name, v in values if v != ())
        return f"#stablehlo.{self.mnemonic}<{', '.join(parts)}>"


@dataclass(frozen=True)
class DotDims(DimensionNumbers):
    mnemonic = "dot"
    lhs_batching_dimensions: Dims = ()
    rhs_batching_dimensions: Dims = ()
    lhs_contracting_dimensions: Dims = ()
    rhs_contracting_dimensions: Dims = ()

    def batch(self, side: int) -> Dims:
        return (self.lhs_batching_dimensions, self.rhs_batching_dimensions)[side]

    def contracting(self, side: int) -> Dims:
        return (self.lhs_contracting_dimensions, self.rhs_contracting_dimensions)[side]

    def free(self, side: int, rank: int) -> Dims:
        return tuple(d for d in range(rank) if d not in self.batch(side) + self.contracting(side))


@dataclass(frozen=True)
class GatherDims(DimensionNumbers):
    mnemonic = "gather"
    offset_dims: Dims = ()
    collapsed_slice_dims: Dims = ()
    operand_batching_dims: Dims = ()
    start_indices_batching_dims: Dims = ()
    start_index_map: Dims = ()
    index_vector_dim: int = 0


@dataclass(frozen=True)
class ScatterDims(DimensionNumbers):
    mnemonic = "scatter"
    update_window_dims: Dims = ()
    inserted_window_dims: Dims = ()
    input_batching_dims: Dims = ()
    scatter_indices_batching_dims: Dims = ()
    scatter_dims_to_operand_dims: Dims = ()
    index_vector_dim: int = 0


@dataclass(frozen=True)
class ConvDims:
    """Where each of a convolution's tensors keeps its dimensions, listed in PyTorch's order.

    That is (batch, feature, *spatial) for the input and output, and (out, in, *spatial) for the kernel.
    """

    input: Dims
    kernel: Dims
    output: Dims

    def __str__(self) -> str:
        def labels(dims: Dims, first_two: str) -> str:
            names = dict(zip(dims, [*first_two, *map(str, range(len(dims) - 2))], strict=True))
            return f"[{', '.join(names[d] for d in range(len(dims)))}]"

        tensors = labels(self.input, "bf"), labels(self.kernel, "oi"), labels(self.output, "bf")
        return "#stablehlo.conv<{}x{}->{}>".format(*tensors)
