"""BytePS's bindings for other frameworks."""

from typing import NoReturn

from localneuron import differences
from localneuron.libraries.extras import UnbuiltImportError

differences.NotBuilt(
    "`byteps.tensorflow`, `byteps.keras`, `byteps.mxnet`", "The import raises `NotImplementedError`."
)


def refuse(module: str) -> NoReturn:
    raise UnbuiltImportError(
        f"{module} is not built", cause="BytePS has a PyTorch binding only", fix="Use byteps.torch."
    )
