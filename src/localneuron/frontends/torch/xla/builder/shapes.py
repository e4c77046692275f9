"""XLA's shapes, and its names for element types."""

from collections.abc import Sequence
from typing import Any

from localneuron import differences
from localneuron.frontends.torch.xla.refusals import DeviceNotImplementedError
from localneuron.graph.types import TensorType

DYNAMIC_SHAPES = differences.Refusal(
    "Dynamic dimensions in `xla_builder`, since the compiler takes only fixed shapes.",
    "manual",
    fix="Keep the shape fixed, and mask the values.",
    raises=DeviceNotImplementedError,
)


class Type:
    F32, F64, BF16, F16, C64, C128 = "f32", "f64", "bf16", "f16", "c64", "c128"
    S8, S16, S32, S64 = "s8", "s16", "s32", "s64"
    U8, U16, U32, U64, PRED = "u8", "u16", "u32", "u64", "pred"


ELEMENT_TYPES = {
    **{name: name for name in (Type.F32, Type.F64, Type.BF16, Type.F16)},
    **{f"s{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    Type.C64: "complex<f32>",
    Type.C128: "complex<f64>",
    Type.PRED: "i1",
    **{name.lower(): name for name in ("f8E4M3FN", "f8E5M2")},
}
XLA_NAMES = {ours: name for name, ours in ELEMENT_TYPES.items()}


class Shape:
    """An XLA shape. It wraps a dict with `type` and `sizes`, or for a tuple a sequence of such dicts."""

    def __init__(self, shape: Any) -> None:
        self._shape = shape

    @classmethod
    def create(cls, dtype: str, sizes: Sequence[int], dynamic_dimensions: Any = None) -> "Shape":
        dynamic = {} if dynamic_dimensions is None else {"dynamic_dimensions": tuple(dynamic_dimensions)}
        return cls({"type": str(dtype), "sizes": tuple(sizes), **dynamic})

    @property
    def shape(self) -> Any:
        return self._shape

    def is_tuple(self) -> bool:
        return not isinstance(self._shape, dict)

    def _as(self, is_tuple: bool) -> Any:
        if self.is_tuple() != is_tuple:
            raise AssertionError(f"This shape is {'not ' * is_tuple}a tuple")
        return self._shape

    def tuple_size(self) -> int:
        return len(self._as(is_tuple=True))

    def tuple_shape(self, index: int) -> Any:
        return self._as(is_tuple=True)[index]

    def is_dynamic(self) -> bool:
        return self.dynamic_dimensions is not None

    def as_scalar(self) -> "Shape":
        return Shape.create(self.dtype, ())

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._as(is_tuple=False)["sizes"]

    @property
    def dynamic_dimensions(self) -> Any:
        return self._as(is_tuple=False).get("dynamic_dimensions")

    @property
    def dtype(self) -> str:
        return self._as(is_tuple=False)["type"]


def mkshape(dtype: str, sizes: Sequence[int], dynamic_dimensions: Any = None) -> Shape:
    return Shape.create(dtype, sizes, dynamic_dimensions)


def described(type: TensorType) -> dict[str, Any]:
    return {"type": XLA_NAMES[type.dtype], "sizes": type.shape}


def tensor_type(description: dict[str, Any]) -> TensorType:
    if any(description.get("dynamic_dimensions", ())):
        raise DYNAMIC_SHAPES.error(
            "The compiler does not support dynamic dimensions", cause="every graph has fixed shapes"
        )
    return TensorType(tuple(description["sizes"]), ELEMENT_TYPES[description["type"]])


def text_of(type: TensorType) -> str:
    """Format a type as XLA does, such as `f32[2,3]`."""
    return f"{XLA_NAMES[type.dtype]}[{','.join(map(str, type.shape))}]"
