"""Removed and deprecated names.

The Neuron manual's examples use some names that torch-xla 2.7 lacks, so those warn and still work.
"""

import importlib
import logging
import sys
import warnings
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

from localneuron import differences
from localneuron.errors import Source, is_internal, is_library
from localneuron.frontends.torch.xla import devices, steps, world
from localneuron.targets import releases

_XM = "torch_xla.core.xla_model"

_REMOVED = differences.Refusal(
    "torch-xla 2.7 has removed `xm.xrt_world_size` and `xm.get_ordinal`. The manual's examples call them, so "
    "a plain run only warns before release 2.26.",
    "manual",
)
differences.Matched(
    "`xm.get_local_ordinal` works. The release notes list it as removed, but torch-xla 2.7.0 has it and "
    "optimum-neuron's trainer calls it.",
    "real library",
)
_DEPRECATED = differences.Deprecated(
    "From release 2.26, `xm.xla_device` and `xm.mark_step` give a `DeprecationWarning`.", "real library"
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


def _warn_of(name: str, replacement: str) -> None:
    if releases.selected().warns_of_xm_calls:
        warnings.warn(f"Use {replacement} instead", DeprecationWarning, stacklevel=3)
        caller = sys._getframe(2)
        if not is_library(file := caller.f_code.co_filename) and not is_internal(file):
            cause, source = "torch-xla warns of it since 2.8", Source(file, caller.f_lineno)
            _DEPRECATED.note(
                f"xm.{name} is deprecated", cause=cause, fix=f"Use {replacement}().", source=source
            )


@wraps(devices.xla_device)
def xla_device(*args: Any, **kwargs: Any) -> Any:
    _warn_of("xla_device", "torch_xla.device")
    return devices.xla_device(*args, **kwargs)


@wraps(steps.mark_step)
def mark_step(*args: Any, **kwargs: Any) -> None:
    _warn_of("mark_step", "torch_xla.sync")
    steps.mark_step(*args, **kwargs)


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
