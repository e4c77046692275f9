"""Cut a call's arguments into chunks along a dimension, and join the chunks' results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.tracing.batching import inconsistent_sizes
from localneuron.frontends.torch.tracing.structure import tensors_of


def batch_size(arguments: Any, dim: int) -> int:
    shapes = [x.shape for x in tensors_of(arguments) if x.dim()]
    if not shapes or not all(-len(shape) <= dim < len(shape) for shape in shapes):
        raise DeviceValueError(
            f"DataParallel cannot split the inputs on dim {dim}",
            cause=f"their shapes are {[list(shape) for shape in shapes]}",
            fix="Pass tensors that all have that dimension.",
        )
    if any(shape[dim] != shapes[0][dim] for shape in shapes):
        raise inconsistent_sizes(shapes, dim)
    return int(shapes[0][dim])


def _like(container: Any, items: list) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, items, strict=True))
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def chunks_of(value: Any, dim: int, size: int, count: int) -> list:
    """Every chunk gets the whole of a scalar, and of what is no tensor."""
    if isinstance(value, Tensor) and value.dim():
        return list(value.split(size, dim))
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        columns = [chunks_of(item, dim, size, count) for item in items]
        return [_like(value, [column[i] for column in columns]) for i in range(count)]
    return [value] * count


def joined(parts: Sequence[Any], dim: int) -> Any:
    """Scalars become a vector with an element for each chunk."""
    first = parts[0]
    if isinstance(first, Tensor):
        if first.dim() and not -first.dim() <= dim < first.dim():
            raise DeviceValueError(
                f"DataParallel cannot join the outputs on dim {dim}",
                cause=f"one has shape {list(first.shape)}",
                fix="Keep the batch in the same dimension in the inputs and the outputs.",
            )
        return torch.cat(list(parts), dim) if first.dim() else torch.stack(list(parts))
    if isinstance(first, list | tuple | dict):
        keys = first if isinstance(first, dict) else range(len(first))
        return _like(first, [joined([part[key] for part in parts], dim) for key in keys])
    return first
