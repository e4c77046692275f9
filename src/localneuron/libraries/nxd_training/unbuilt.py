"""The parts of NxD Training and NeMo that lead to the launcher."""

from typing import NoReturn

from localneuron.errors import NotBuiltError


class _UnbuiltImportError(NotBuiltError, ImportError):
    """Also an ImportError, for scripts that try the import."""


def refuse_nemo() -> NoReturn:
    raise _UnbuiltImportError(
        "NeMo Megatron for Neuron is not built",
        cause="NxD Training is its successor, and takes nearly the same settings",
        fix="Move them to its YAML file, and run: python -m neuronx_distributed_training FILE.",
    )


def refuse_modules() -> NoReturn:
    raise _UnbuiltImportError(
        "NxD Training's Lightning modules are not built",
        cause="only its YAML files run, on its own Llama and Megatron models",
        fix="Run python -m neuronx_distributed_training FILE, or use neuronx_distributed.lightning.",
    )
