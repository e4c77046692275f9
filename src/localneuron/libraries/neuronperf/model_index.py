"""A model index: a JSON file that lists the compiled variants of one model."""

import builtins
import json
import os
import secrets
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

from localneuron.errors import InputError
from localneuron.files import atomic_update, make_folder, parse_object, read_text, write_text
from localneuron.libraries.neuronperf import VERSION

Index = dict[str, Any]

MODEL_INDEX_SUFFIX = ".json"
CHECKPOINT_SUFFIXES = "-symbol.json", "-0000.params"  # MXNet's files, whose prefix an index names.
FORMAT_VERSION = 1
_FORMAT = "localneuron_format"  # An index without it, such as NeuronPerf's own, is format 1.
DEFAULTS = {"batch_size": 1, "pipeline_size": 1, "performance_level": 3}


def generate_id(length: int = 8) -> str:
    return secrets.token_hex(length)[:length]


def create(
    filename: str,
    model_name: str | None = None,
    batch_size: int = 1,
    pipeline_size: int = 1,
    performance_level: int = 3,
    compile_s: float | None = None,
    status: str = "finished",
) -> Index:
    config = {
        "filename": os.fspath(filename),
        "batch_size": batch_size,
        "pipeline_size": pipeline_size,
        "performance_level": performance_level,
        "compile_s": compile_s,
        "status": status,
    }
    name = model_name or Path(filename).stem
    return {"NeuronPerf_version": VERSION, "model_name": name, "model_configs": [config]}


def save(model_index: Index, filename: str | None = None, root_dir: str | None = None) -> str:
    """Save an index. Models' paths are stored relative to it, so that they can be moved together."""
    path = os.path.join(root_dir or "", filename or f"model_index_{generate_id()}")
    path += "" if path.lower().endswith(MODEL_INDEX_SUFFIX) else MODEL_INDEX_SUFFIX
    folder = make_folder(os.path.dirname(path) or ".")
    configs = [c | {"filename": os.path.relpath(c["filename"], folder)} for c in model_index["model_configs"]]
    stored = model_index | {"model_configs": configs, _FORMAT: FORMAT_VERSION}
    write_text(path, json.dumps(stored, indent=4))
    return path


def _stored(model: str) -> list[str]:
    """Return the model's file or folder, or the files of its MXNet checkpoint."""
    if os.path.exists(model):
        return [model]
    return [model + suffix for suffix in CHECKPOINT_SUFFIXES if os.path.exists(model + suffix)]


def load(filename: str) -> Index:
    subject = f"Invalid model index: {filename}"
    index = parse_object(read_text(filename, "model index"), subject)
    if (version := index.pop(_FORMAT, FORMAT_VERSION)) != FORMAT_VERSION:
        cause = f"it has format {version!r:.80}, and this version reads format {FORMAT_VERSION}"
        raise InputError(subject, cause=cause)
    if not isinstance(configs := index.get("model_configs"), list):
        raise InputError(subject, cause="it has no list of model_configs")
    for number, config in enumerate(configs):
        if not isinstance(config, dict) or not isinstance(config.get("filename"), str):
            raise InputError(subject, cause=f"model_configs[{number}] has no filename")
        for key, default in DEFAULTS.items():
            if type(config.setdefault(key, default)) is not int or config[key] < key.endswith("size"):
                raise InputError(subject, cause=f"model_configs[{number}].{key} is {config[key]!r:.80}")
        beside = os.path.normpath(os.path.join(os.path.dirname(filename), config["filename"]))
        if _stored(beside) or not _stored(config["filename"]):
            config["filename"] = beside
    index.setdefault("model_name", Path(filename).stem)
    return index


def _opened(index: str | Index) -> Index:
    return deepcopy(index) if isinstance(index, dict) else load(os.fspath(index))


def append(*model_indexes: str | Index) -> Index:
    """Join indexes under the first one's name. A file that is listed twice is kept once."""
    if not model_indexes:
        raise InputError("Nothing to append", cause="no model index was given")
    indexes = list(map(_opened, model_indexes))
    configs = {config["filename"]: config for index in indexes for config in index["model_configs"]}
    return indexes[0] | {"model_configs": list(configs.values())}


def filter(index: str | Index, **criteria: Any) -> Index:
    """Keep the models that match. A criterion is a value or a list of values, and None matches all."""
    criteria = {key: value for key, value in criteria.items() if value is not None}

    def passes(config: Index) -> bool:
        wanted = ((key, v if isinstance(v, list | tuple) else [v]) for key, v in criteria.items())
        return all(config.get(key) in values for key, values in wanted)

    opened = _opened(index)
    return opened | {"model_configs": list(builtins.filter(passes, opened["model_configs"]))}


def copy(old_index: str | Index, new_index: str, new_dir: str) -> str:
    index, folder = _opened(old_index), make_folder(new_dir)
    sources = {os.path.realpath(config["filename"]) for config in index["model_configs"]}
    if len({os.path.basename(source) for source in sources}) < len(sources):
        raise InputError(f"Cannot copy the models to {new_dir}", cause="two of them have one file name")
    with atomic_update(folder) as new:
        for config in index["model_configs"]:
            for source in map(Path, _stored(config["filename"]) or [config["filename"]]):
                if source.resolve() == (folder / source.name).resolve():
                    continue
                if source.is_dir():
                    shutil.copytree(source, new / source.name, dirs_exist_ok=True)
                else:
                    shutil.copyfile(source, new / source.name)
            config["filename"] = str(folder / Path(config["filename"]).name)
    return save(index, new_index)


def _files(filename: str) -> set[str]:
    paths = [
        filename,
        *(path for config in load(filename)["model_configs"] for path in _stored(config["filename"])),
    ]
    return set(map(os.path.realpath, paths))


def _remove(paths: set[str]) -> None:
    """Delete files, but never a folder, which an index from elsewhere could name."""
    for path in paths:
        if os.path.isfile(path):
            os.unlink(path)


def move(old_index: str, new_index: str, new_dir: str) -> str:
    old = _files(old_index)
    _remove(old - _files(name := copy(old_index, new_index, new_dir)))
    return name


def delete(filename: str) -> None:
    """Delete the index and its models."""
    if os.path.exists(filename):
        _remove(_files(filename))
