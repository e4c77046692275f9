"""Adapt Dynamo to the device as soon as a program has both. Importing it takes a second, so this waits."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from localneuron.frontends.torch import patches
from localneuron.frontends.torch.native.compile import nki_kernels


def _adapt_dynamo() -> None:
    import_module("localneuron.frontends.torch.native.compile.dynamo")


def _adapting_dynamo(create: Callable[..., None]) -> Callable[..., None]:
    @wraps(create)
    def adapted(*args: Any, **kwargs: Any) -> None:
        _adapt_dynamo()
        create(*args, **kwargs)

    return adapted


def install() -> None:
    nki_kernels.install()
    patches.wrap(
        _adapting_dynamo, "torch._TorchCompileWrapper.__init__", "torch._TorchCompileInductorWrapper.__init__"
    )
    if hasattr(sys.modules.get("torch._dynamo"), "reset"):  # A function may have been decorated already.
        _adapt_dynamo()
