"""Removed and deprecated names.

The Neuron manual's examples use some names that torch-xla 2.7 lacks, so those warn and still work.
"""

import importlib
import logging
import sys
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

from localneuron import differences
from localneuron.frontends.torch.xla import world

_XM = "torch_xla.core.xla_model"

_REMOVED = differences.Refusal(
    "torch-xla 2.7 has removed `xm.xrt_world_size` and `xm.get_ordinal`. The manual's examples call them, so "
    "a plain run only warns.",
    "manual",
)
differences.Matched(
    "`xm.get_local_ordinal` works. The release notes list it as removed, but torch-xla 2.7.0 has it and "
    "optimum-neuron's trainer calls it.",
    "real library",
)
_NOT_IMPORTED = differences.PossibleRefusal(
    "`import torch_xla` leaves out modules such as `torch_xla.amp`, unless `torch_neuronx` imports them.",
    "real library",
)


def _missing_attribute(module: str, name: str) -> str:
    return f"module {module!r} has no attribute {name!r}"


def _call_removed(name: str, replacement: Callable[[], int]) -> int:
    fix = f"Use torch_xla.runtime.{replacement.__name__}()."
    _REMOVED.tolerate(
        _missing_attribute(_XM, name), cause="torch-xla 2.7 has removed it, so this line fails", fix=fix
    )
    return replacement()


def xrt_world_size(defval: int = 1) -> int:
    return _call_removed("xrt_world_size", world.world_size)


def get_ordinal(defval: int = 0) -> int:
    return _call_removed("get_ordinal", world.global_ordinal)


def on_first_use(package: str, *modules: str) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which warns and imports the `modules` that torch-xla leaves out."""

    def find(name: str) -> Any:
        # `from package import name` is legal. It calls this too, and imports the module on AttributeError.
        if name not in modules or sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            raise AttributeError(_missing_attribute(package, name))
        cause, fix = "importing torch_xla does not import this module", f"Add `import {package}.{name}`."
        _NOT_IMPORTED.warn(_missing_attribute(package, name), cause=cause, fix=fix)
        return importlib.import_module(f"{package}.{name}")

    return find


Function = Callable[..., Any]


def deprecated(
    module: ModuleType, new: Function, old_name: str | None = None, extra_msg: str | None = None
) -> Function:
    @cache
    def log_once() -> None:
        old, replacement = f"{module.__name__}.{old_name or new.__name__}", f"{new.__module__}.{new.__name__}"
        logging.warning(
            " ".join(filter(None, [f"{old} is deprecated. Use {replacement} instead.", extra_msg]))
        )

    @wraps(new)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        log_once()
        return new(*args, **kwargs)

    return wrapper


def mark_deprecated(new: Function, extra_msg: str | None = None) -> Callable[[Function], Function]:
    """Make a decorator that replaces a function by `new`, and logs the deprecation once."""
    return lambda old: deprecated(sys.modules[old.__module__], new, old.__name__, extra_msg)
