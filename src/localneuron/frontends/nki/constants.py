"""Tiles made from what is known while tracing: index tiles, masks, numbers and arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from localneuron.frontends.nki import dtypes, issue, late
from localneuron.frontends.nki.indices import Index, Mask, axes_of
from localneuron.frontends.nki.regions import NOTHING, condition_of, form_of, region_of, shifted
from localneuron.frontends.nki.storage import Storage
from localneuron.frontends.nki.subscripts import Dynamic
from localneuron.frontends.nki.tensors import Tensor
from localneuron.frontends.nki.trace import current
from localneuron.kernels.formats import STORAGE
from localneuron.kernels.ir import GPSIMD, HBM, SBUF, dense_strides
from localneuron.kernels.memory import evaluate

TABLE = "<indices>"  # The label of a tile that stands for an index expression.


def _as_tile(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape + (1,) * (2 - len(shape))


def iota(expression: Any, format: str, mask: Any = None) -> Tensor:
    if type(expression) is not Index:
        if not isinstance(expression, dtypes.NUMBERS):
            return late.maths.copy(expression, dtype=dtypes.SHOWN[format], mask=mask)
        expression = Index(int(dtypes.immediate(expression)), axes_of((1, 1), (0, 0)))
    shape = _as_tile(expression.shape)
    form, region = form_of(expression, shape), region_of(mask, shape)
    form = shifted(form, region.box) if region and region is not NOTHING else form
    return issue.produce("iota", GPSIMD, (), (form,), shape, format, region)


def materialized(value: Any, name: str = "x", api: str = "") -> Tensor:
    if type(value) is Index:
        return iota(value, "i32")
    if type(value) is Dynamic:
        return late.maths.binary("add", value.tile, value.index)
    if type(value) is Mask:
        shape = _as_tile(value.shape)
        ones = issue.filled(shape, 1, "i1")
        return issue.elementwise(
            "affine_select", GPSIMD, [ones, 0], (condition_of(value, shape),), shape, "i1", None
        )
    if isinstance(value, dtypes.NUMBERS):
        return issue.filled((1, 1), value, dtypes.type_of_number(value))
    raise issue.not_a_tensor(value, name, api)


def constant(array: np.ndarray, format: str, space: str = HBM) -> Tensor:
    trace = current()
    storage = Storage(trace, space, format, array.shape, trace.source())
    storage.is_immutable = storage.is_written = True
    storage.buffer(trace).data = array.astype(STORAGE[format]).tobytes()
    return Tensor(storage, format, 0, array.shape, dense_strides(array.shape))


def tabulated(index: Index, function: Callable[[np.ndarray], np.ndarray]) -> Index | Tensor:
    """A function of an index tile: another index tile if it is affine, and else a tile of its values."""
    values = function(np.broadcast_to(evaluate((index.const, index.axes.steps), index.shape), index.shape))
    shape = values.shape
    const = int(values.flat[0])
    steps = tuple(
        int(values.take(1, axis).flat[0]) - const if size > 1 else 0 for axis, size in enumerate(shape)
    )
    if (evaluate((const, steps), shape) == values).all():
        return Index(const, axes_of(shape, steps), index.loops)
    table = constant(values.reshape(_as_tile(shape)), "i32", SBUF)
    table.storage.label, table.loops = TABLE, index.loops
    return table


def is_static(view: Tensor) -> bool:
    return all(gather.indices.storage.label == TABLE for gather in view.gathers)
