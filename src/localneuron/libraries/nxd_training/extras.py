"""What NxD Training needs beyond the base install."""

from importlib import import_module
from typing import Any


def imported(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"{error}. NxD Training needs: pip install 'localneuron[training]'") from None
