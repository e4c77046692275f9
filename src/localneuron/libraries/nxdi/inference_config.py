"""`InferenceConfig`: a model's attributes and its `NeuronConfig`, saved as `neuron_config.json`."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import torch

from localneuron import differences, files
from localneuron.errors import InputError
from localneuron.files.writing import FilePath
from localneuron.libraries import extras
from localneuron.libraries.nxdi.neuron_config import ConfigError, NeuronConfig, to_torch_dtype

FILE = "neuron_config.json"
FORMAT_VERSION = 1
_VERSION_KEY = "localneuron_format"


differences.Matched(
    "Without `torch_dtype`, `load_pretrained_config` sets the checkpoint's type.", "real library"
)


class FusedSpecNeuronConfig:
    """Names the draft model for fused speculation. `worker_cls` is the class of draft and target."""

    def __init__(
        self,
        worker_cls: type,
        draft_config: "InferenceConfig | None" = None,
        draft_model_path: FilePath | None = None,
    ) -> None:
        self.worker_cls, self.draft_config, self.draft_model_path = worker_cls, draft_config, draft_model_path


def _plain(value: Any) -> Any:
    if isinstance(value, type):
        return {"__module__": value.__module__, "__name__": value.__name__}
    if isinstance(value, torch.dtype | os.PathLike):
        return str(value).removeprefix("torch.")
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.to_dict() if hasattr(value, "to_dict") else vars(value)


def _class_named(table: Any) -> type:
    """Find the class that a config file names, without importing any module that is not ours."""
    module, name = str(table["__module__"]), str(table["__name__"])
    is_ours = module.startswith("localneuron.libraries.nxdi.")
    found = getattr(import_module(module) if is_ours else sys.modules.get(module), name, None)
    if not isinstance(found, type) or not issubclass(found, torch.nn.Module):
        raise ValueError(f"its model class {module}.{name} is not known: import that module first")
    return found


class InferenceConfig:
    attribute_map: Mapping[str, str] = {}  # Other names for attributes.

    def __init__(
        self,
        neuron_config: NeuronConfig,
        fused_spec_config: FusedSpecNeuronConfig | None = None,
        load_config: Callable[["InferenceConfig"], None] | None = None,
        metadata: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.neuron_config, self.fused_spec_config, self.metadata = neuron_config, fused_spec_config, metadata
        if load_config is None:
            self.load_config()
        else:
            load_config(self)
        for name, value in kwargs.items():
            setattr(self, name, value)
        self.add_derived_config()
        self.validate_config()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(self.attribute_map.get(name, name), value)

    def __getattr__(self, name: str) -> Any:
        return super().__getattribute__(self.attribute_map.get(name, name))

    def load_config(self) -> None:
        """Do nothing. A subclass that finds its own attributes overrides this."""

    def add_derived_config(self) -> None:
        self.num_cores_per_group = 1

    def get_required_attributes(self) -> list[str]:
        return []

    def validate_config(self) -> None:
        if missing := [name for name in self.get_required_attributes() if not hasattr(self, name)]:
            raise ConfigError(
                f"Config must define {missing}",
                cause=f"{type(self).__name__} requires them",
                fix="Pass them as keywords, or pass load_config=load_pretrained_config(path).",
            )
        if (chunk := getattr(self, "attention_chunk_size", None)) is not None:
            self.neuron_config.check_chunked_attention(chunk)

    @classmethod
    def get_neuron_config_cls(cls) -> type[NeuronConfig]:
        return NeuronConfig

    def get_text_config(self) -> Any:
        return getattr(self, "text_config", None) or self

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_json_string(self) -> str:
        table = {**self.to_dict(), _VERSION_KEY: FORMAT_VERSION}
        return json.dumps(table, default=_plain, indent=2, sort_keys=True)

    def to_json_file(self, json_file: FilePath) -> None:
        files.write_text(json_file, f"{self.to_json_string()}\n")

    def save(self, model_path: FilePath) -> None:
        self.to_json_file(files.make_folder(model_path) / FILE)

    @classmethod
    def load(cls, model_path: FilePath, **kwargs: Any) -> Self:
        return cls.from_json_file(Path(model_path, FILE), **kwargs)

    @classmethod
    def from_json_file(cls, json_file: FilePath, **kwargs: Any) -> Self:
        return cls._parse(files.read_text(json_file, "config"), f"Invalid config: {json_file}", kwargs)

    @classmethod
    def from_json_string(cls, json_string: str, **kwargs: Any) -> Self:
        return cls._parse(json_string, "Invalid config", kwargs)

    @classmethod
    def _parse(cls, text: str, subject: str, overrides: Mapping[str, Any]) -> Self:
        table = files.parse_object(text, subject)
        if (version := table.pop(_VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(
                subject, cause=f"it has format {version!r:.80}, and this release reads {FORMAT_VERSION}"
            )
        try:
            return cls._from_table({**table, **overrides})
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            if isinstance(error, ConfigError):
                raise
            raise InputError(subject, cause=f"{type(error).__name__}: {error}") from None

    @classmethod
    def _from_table(cls, table: dict[str, Any]) -> Self:
        if not isinstance(table["neuron_config"], NeuronConfig):
            table["neuron_config"] = cls.get_neuron_config_cls()(**table["neuron_config"])
        if isinstance(fused := table.get("fused_spec_config"), Mapping):
            worker, draft = _class_named(fused["worker_cls"]), cls._from_table(dict(fused["draft_config"]))
            table["fused_spec_config"] = FusedSpecNeuronConfig(worker, draft, fused["draft_model_path"])
        # The map comes first, since it renames the others.
        return cls(**{"attribute_map": table.get("attribute_map", cls.attribute_map), **table})


def load_pretrained_config(
    model_path_or_name: FilePath | None = None, hf_config: Any = None
) -> Callable[[InferenceConfig], None]:
    """Return a `load_config` hook that copies the attributes of a Hugging Face config."""
    if (model_path_or_name is None) == (hf_config is None):
        raise ValueError("Give either model_path_or_name or hf_config")

    def load_config(config: InferenceConfig) -> None:
        source = hf_config or read_hf_config(model_path_or_name)
        table = source.to_dict()
        dtype = table.pop("torch_dtype", None) or table.pop("dtype", None)
        if dtype and config.neuron_config and not config.neuron_config.overrides_torch_dtype:
            config.neuron_config.torch_dtype = to_torch_dtype(dtype)
        # Modelling code reads the names that transformers 4 had.
        if "rope_theta" in (rope := table.get("rope_parameters") or {}):
            table["rope_theta"] = rope["rope_theta"]
            table["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
        absent = {"pad_token_id": None, "output_attentions": False, "output_hidden_states": False}
        vars(config).update(absent | table, attribute_map=dict(source.attribute_map))
        if (path := source.name_or_path) and os.path.isdir(path):
            config._name_or_path = os.path.abspath(path)

    return load_config


def read_hf_config(name: Any) -> Any:
    name = os.fspath(name)
    configs = extras.transformers().AutoConfig
    if not os.path.isdir(name):
        if os.path.isabs(name) or name.startswith((".", "~")):  # transformers would suggest the hub.
            raise extras.MissingFileError(f"Cannot find the model {name}", cause="no folder has this name")
        return configs.from_pretrained(name, trust_remote_code=False)
    path = Path(name, "config.json")
    subject = f"Invalid config: {path}"
    files.parse_object(files.read_text(path, "config"), subject)
    try:
        return configs.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Its errors have no common base, and do not name the file.
        raise InputError(subject, cause=" ".join(str(error).split())[:400]) from None
