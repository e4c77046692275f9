"""Functions as the values of `op=`. NumPy's and the language's own are alike."""

from collections.abc import Container
from typing import Any

from localneuron.frontends.nki.errors import KernelError

_ALIASES = {
    "absolute": "abs", "all": "logical_and", "amax": "maximum", "amin": "minimum", "any": "logical_or",
    "expit": "sigmoid", "identity": "copy", "max": "maximum", "min": "minimum", "mul": "multiply",
    "prod": "multiply", "remainder": "mod", "sub": "subtract", "sum": "add", "true_divide": "divide",
    "truediv": "divide",
}  # fmt: skip


def operator_name(op: Any, legal: Container[str], parameter: str, api: str) -> str:
    name = getattr(op, "__name__", repr(op))
    if _ALIASES.get(name, name) not in legal:
        raise KernelError(
            f"Unsupported operator '{name}' for parameter '{parameter}' of '{api}'",
            cause=f"it takes {', '.join(sorted(legal))}",  # type: ignore[call-overload]
            fix="Use one of those, from nki.language or NumPy.",
        )
    return _ALIASES.get(name, name)
