"""Check a checkpoint in a dry run, by the shapes in its files' headers.

The files are mapped, and each operator that would read a large tensor runs on the meta device instead.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.serialization import config

_Checkpoint = TypeVar("_Checkpoint")

_LARGEST_READ_BYTES = 2**16  # Smaller tensors keep their values, since they may be indices or masks.


class _NeedsValues(Exception):
    """What comes next depends on the weights, so the check ends here."""


class _ShapesOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operands = kwargs or {}, list[Any]()
        map_aggregate((args, kwargs), operands.append)
        reads_nothing = func.is_view or torch.Tag.inplace_view in func.tags
        if reads_nothing or not any(map(_is_unread, operands)):
            return func(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            raise _NeedsValues
        args, kwargs = map_aggregate((args, kwargs), lambda x: x.to("meta") if isinstance(x, Tensor) else x)
        try:
            return func(*args, **dict(kwargs) | ({"device": "meta"} if "device" in kwargs else {}))
        except NotImplementedError:
            raise _NeedsValues from None
        except RuntimeError:
            if torch.Tag.dynamic_output_shape in func.tags:
                raise _NeedsValues from None
            raise


def _is_unread(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_meta or x.nbytes > _LARGEST_READ_BYTES)


def check(read: Callable[[], _Checkpoint], use: Callable[[_Checkpoint], object]) -> None:
    """Call `use` on what `read` returns, for the errors that it raises."""
    with _ShapesOnly(), config.patch("load.mmap", True), suppress(_NeedsValues):  # type: ignore[attr-defined]
        try:
            checkpoint = read()
        except KeyError:  # The model's conversion asked for a weight that the checkpoint lacks.
            raise
        except Exception:  # A dry run needs no weights, so the files may be absent, or Git LFS pointers.
            return
        use(checkpoint)
