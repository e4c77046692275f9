"""Operators that give a view's elements as a tensor of their own."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import aten, decomposes


@decomposes(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return x.clone().copy_(source)


def _copy_of_view(view: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor | list[Tensor]:
    viewed = view(*args, **kwargs)
    return viewed.clone() if isinstance(viewed, Tensor) else [part.clone() for part in viewed]


# PyTorch decomposes the others.
for _op, _view in {
    aten.detach_copy.default: aten.detach.default,
    aten.lift_fresh_copy.default: aten.alias.default,
    aten.select_copy.int: aten.select.int,
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.split_copy.Tensor: aten.split.Tensor,
}.items():
    decomposes(_op)(functools.partial(_copy_of_view, _view))
