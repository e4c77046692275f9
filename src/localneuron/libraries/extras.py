"""The libraries' optional dependencies, and the errors that several of them share."""

from importlib import import_module
from typing import Any

from localneuron.errors import InputError, NotBuiltError


class MissingFileError(InputError, FileNotFoundError):
    """An `InputError` that is also a `FileNotFoundError`, as the real libraries raise."""


class UnbuiltImportError(NotBuiltError, ImportError):
    """A package that is not built. It is an `ImportError` too, for scripts that try the import."""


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
