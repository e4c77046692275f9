"""The parts of NxD Training and NeMo that lead to the launcher."""

from typing import NoReturn

from localneuron import differences
from localneuron.errors import NotBuiltError
from localneuron.frontends.torch.xla.unbuilt import unbuilt_class

differences.NotBuilt("NeMo Megatron", "The import raises, and names the YAML launcher.")
differences.NotBuilt("NxD Training's Lightning modules, such as `BaseModelModule` and `BaseDataModule`")


class _UnbuiltImportError(NotBuiltError, ImportError):
    """Also an ImportError, for scripts that try the import."""


def refuse_nemo() -> NoReturn:
    raise _UnbuiltImportError(
        "NeMo Megatron for Neuron is not built",
        cause="NxD Training is its successor, and takes nearly the same settings",
        fix="Move them to its YAML file, and run: python -m neuronx_distributed_training FILE.",
    )


_USE_YAML = (
    "only YAML files run, with python -m neuronx_distributed_training FILE. "
    "For a model or data of your own, use neuronx_distributed.lightning"
)

BaseDataModule = unbuilt_class("BaseDataModule", _USE_YAML)
BaseModelModule = unbuilt_class("BaseModelModule", _USE_YAML)
HFDataModule = unbuilt_class("HFDataModule", _USE_YAML)
HFLLamaModule = unbuilt_class("HFLLamaModule", _USE_YAML)
