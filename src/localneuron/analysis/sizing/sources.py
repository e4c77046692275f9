"""Find a model's config: in a file, in a folder or on the hub. This imports no framework."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from localneuron.errors import InputError
from localneuron.libraries.decoder.config import read_table

_CONFIG, _INDEX = "config.json", "model_index.json"


def _from_hub(name: str, file: str) -> str | None:
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(name, file)
    except Exception:  # Its errors have no common base.
        return None


def read(source: Any) -> tuple[Mapping[str, Any], str]:
    """Return the fields of a config or of a pipeline's index, and the subject for errors about them."""
    if not isinstance(source, str | os.PathLike):
        return read_table(source)
    path = Path(source).expanduser()
    if os.path.exists(path / _INDEX) and not os.path.exists(path / _CONFIG):
        return read_table(path / _INDEX)
    try:
        return read_table(source)
    except InputError as error:
        # The hub has the name, but no such file in it.
        if type(error.__context__).__name__.endswith("EntryNotFoundError") and (
            index := _from_hub(str(source), _INDEX)
        ):
            return read_table(index)
        raise


def read_part(source: Any, name: str) -> tuple[Mapping[str, Any], str]:
    """Read the config of one part of the pipeline that `source` names."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "Invalid config", cause="a pipeline's parts have configs of their own", fix="Name its folder."
        )
    path = Path(source).expanduser()
    if path.exists():
        return read_table((path if path.is_dir() else path.parent) / name / _CONFIG)
    if file := _from_hub(str(source), f"{name}/{_CONFIG}"):
        return read_table(file)
    raise InputError(
        f"Cannot find the model {source}", cause=f"the Hugging Face hub did not give {name}/{_CONFIG}"
    )
