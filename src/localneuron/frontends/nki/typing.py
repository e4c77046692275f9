"""`nki.typing`: annotations that are checked, and arguments that have no data."""

from dataclasses import dataclass
from typing import Any

from localneuron.frontends.nki.core.tensors import Tensor, sizes_of


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...] | None = None
    dtype: Any = None
    is_mutable: bool = False

    def __or__(self, other: Any) -> "TensorSpec":
        return self

    __ror__ = __or__

    def __call__(self) -> "TensorSpec":
        return self  # `typing.Optional` takes only what can be called.

    def __getitem__(self, key: Any) -> "TensorSpec":
        return self


class mutable:
    """`tensor[mutable]` is `mutable_tensor`."""


class _TensorType(type):
    def __getitem__(cls, key: Any) -> TensorSpec:
        items = key if isinstance(key, tuple) else (key,)
        if items and isinstance(items[0], list | tuple):
            return cls(*items)
        is_shape = all(hasattr(type(item), "__index__") for item in items)
        return TensorSpec(sizes_of(items) if is_shape else None, is_mutable=any(x is mutable for x in items))

    def __call__(cls, shape: Any, dtype: Any = None) -> TensorSpec:
        return TensorSpec(sizes_of(shape), dtype)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor | TensorSpec)


class tensor(metaclass=_TensorType):
    """`tensor[128, 512]` states a shape. `tensor[[128, 512], dtype]` is an argument without data."""


class scalar:
    """Annotates a number."""


mutable_tensor = TensorSpec(is_mutable=True)
