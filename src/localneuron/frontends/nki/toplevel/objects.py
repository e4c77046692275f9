"""`NKIObject`, the base of a kernel's configuration classes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from localneuron.frontends.nki.toplevel import tracing
from localneuron.settings.kernels import NKI_FRONTEND
from localneuron.targets import releases


def _as_parsed(init: Callable[..., None]) -> Callable[..., None]:
    """Let a dataclass take any keywords and lack fields, as NKI's parser did for AWS's kernel library."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def lenient(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError:
            if (trace := tracing.active()) and (
                trace.version.parses_dynamic_loops or NKI_FRONTEND.get() == "custom" or not releases.named()
            ):
                vars(self).update(zip(list(signature.parameters)[1:], args, strict=False), **kwargs)
                getattr(self, "__post_init__", bool)()
                return
        init(self, *args, **kwargs)

    lenient.is_lenient = True  # type: ignore[attr-defined]
    vars(lenient)["_torchdynamo_inline"] = init  # What `torch.compile` traces in its place.
    return lenient


class NKIObject:
    """The base of a kernel's configuration classes. Keywords become attributes."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # `@dataclass` writes `__init__` after `__init_subclass__` has run, so it is wrapped at first use.
        if dataclasses.is_dataclass(cls) and not hasattr(cls.__init__, "is_lenient"):
            cls.__init__ = _as_parsed(cls.__init__)
        return super().__new__(cls)

    vars(__new__)["_torchdynamo_inline"] = lambda cls, *args, **kwargs: object.__new__(cls)

    def __init__(self, **kwargs: Any) -> None:
        vars(self).update(kwargs)
