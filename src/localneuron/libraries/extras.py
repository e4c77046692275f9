"""What the libraries need beyond the base install."""

from importlib import import_module
from typing import Any

from localneuron.errors import InputError


class MissingFileError(InputError, FileNotFoundError):
    """The real libraries let Python's own error through."""


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}. Language models need: pip install 'localneuron[llm]'") from None


def transformers() -> Any:
    return _imported("transformers")


def safetensors() -> Any:
    _imported("safetensors.torch")
    return _imported("safetensors")


def hub() -> Any:
    return _imported("huggingface_hub")
