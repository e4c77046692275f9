"""`experimental.deprecation`: keep an old name as a wrapper that logs once."""

import logging
import sys
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def deprecated(
    module: ModuleType, new: Function, old_name: str | None = None, extra_msg: str | None = None
) -> Function:
    @cache
    def log_once() -> None:
        old, heir = f"{module.__name__}.{old_name or new.__name__}", f"{new.__module__}.{new.__name__}"
        logging.warning(" ".join(filter(None, [f"{old} is deprecated. Use {heir} instead.", extra_msg])))

    @wraps(new)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        log_once()
        return new(*args, **kwargs)

    return wrapper


def mark_deprecated(new: Function, extra_msg: str | None = None) -> Callable[[Function], Function]:
    """A decorator that puts `new` in the place of a function."""
    return lambda old: deprecated(sys.modules[old.__module__], new, old.__name__, extra_msg)
