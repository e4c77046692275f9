"""What the libraries need beyond the base install."""

from importlib import import_module
from typing import Any

from localneuron.errors import InputError


class MissingFileError(InputError, FileNotFoundError):
    """The real libraries let Python's own error through."""


def require(name: str, extra: str = "llm") -> Any:
    """Import a module, or say which extra installs it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"{error}. This needs: pip install 'localneuron[{extra}]'") from None


def transformers() -> Any:
    return require("transformers")


def safetensors() -> Any:
    require("safetensors.torch")
    return require("safetensors")


def hub() -> Any:
    return require("huggingface_hub")
