"""BytePS's bindings for other frameworks."""

from typing import NoReturn

from localneuron import differences
from localneuron.errors import NotBuiltError

differences.NotBuilt(
    "`byteps.tensorflow`, `byteps.keras`, `byteps.mxnet`",
    "The import raises `NotImplementedError`.",
)


class _UnbuiltBindingError(NotBuiltError, ImportError):
    """Also an ImportError, for scripts that try each binding in turn."""


def refuse(module: str) -> NoReturn:
    raise _UnbuiltBindingError(
        f"{module} is not built", cause="BytePS has a PyTorch binding only", fix="Use byteps.torch."
    )
