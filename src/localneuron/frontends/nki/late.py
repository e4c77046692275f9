"""The modules that tensors and index tiles call for their operators. Those import them in turn, so each is
imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from localneuron.frontends.nki import assignment, constants, numpy_calls, subscripts
    from localneuron.frontends.nki.language import maths

__all__ = ["assignment", "constants", "maths", "numpy_calls", "subscripts"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    package = "localneuron.frontends.nki.language" if name == "maths" else "localneuron.frontends.nki"
    return globals().setdefault(name, importlib.import_module(f"{package}.{name}"))
