"""The modules of BytePS that are not built."""

from typing import NoReturn

from localneuron import differences
from localneuron.libraries.extras import UnbuiltImportError

differences.NotBuilt(
    "`byteps.mxnet`, `byteps.tensorflow.distribute`",
    "MXNet is retired, and the strategy rests on TensorFlow's internals. The import raises.",
)


def refuse(module: str) -> NoReturn:
    raise UnbuiltImportError(
        f"{module} is not built",
        cause="it is not among localneuron's bindings of BytePS",
        fix="Use the DistributedOptimizer of byteps.torch, byteps.tensorflow or byteps.keras.",
    )
