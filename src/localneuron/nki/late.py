"""The modules that tensors and index tiles call for their operators. Those import them in turn, so each is
imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from localneuron.nki import assignment, constants, numpy_calls, subscripts
    from localneuron.nki.language import maths

__all__ = ["assignment", "constants", "maths", "numpy_calls", "subscripts"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    package = "localneuron.nki.language" if name == "maths" else "localneuron.nki"
    return globals().setdefault(name, importlib.import_module(f"{package}.{name}"))
