"""Turn a user's config into transformers' own model, on meta tensors. No code of the model's is ever run."""

import copy
import difflib
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

from localneuron.errors import InputError, LocalNeuronError
from localneuron.libraries import extras

_MOST_LAYERS, _MOST_HEADS, _LARGEST_SIZE, _DEEPEST = 4096, 4096, 2**24, 8
_LAYERS = re.compile(r"num_hidden_layers|n_layers?|num_layers")
_HEADS = re.compile(r"(num|n)_(attention_|key_value_|kv_)?heads?")
_SIZES = re.compile(r"(hidden|intermediate|vocab)_size|head_dim|d_model|ffn_dim|n_(embd|inner|vocab)")
_EXPERTS = re.compile(r"(num|n)_(local_|routed_)?experts(_per_tok)?")
_COUNTS = re.compile(r"n_ctx|.*_(size|dim|rank|window|positions|embeddings)")
_DECODER_KEYS = "text_config", "llm_config", "language_config"
_GENERATORS = "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM"


@contextmanager
def asking_transformers(
    subject: str, failure: str, error: type[LocalNeuronError] = InputError
) -> Iterator[None]:
    """Run transformers quietly and offline, and turn whatever it raises into one error of ours."""
    logging, hub = extras.transformers().logging, extras.require("huggingface_hub.constants")
    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        # Some configs name a backbone on the hub, which their constructors would download.
        with warnings.catch_warnings(), mock.patch.object(hub, "HF_HUB_OFFLINE", True):
            warnings.simplefilter("ignore")
            yield
    except LocalNeuronError:
        raise
    except Exception as raised:  # A bad field can raise anything, anywhere in a model's constructor.
        answer = " ".join(str(raised).split())[:300]
        raise error(subject, cause=f"{failure}: {type(raised).__name__}: {answer}") from raised
    finally:
        logging.set_verbosity(level)


def checked(table: Mapping[str, Any], subject: str, path: str = "") -> dict[str, Any]:
    """Copy a config, and refuse sizes that would hang transformers or fail far from their cause."""
    if path.count(".") > _DEEPEST:
        raise InputError(subject, cause=f"its tables are nested more than {_DEEPEST} deep")
    copied = {}
    for name, value in table.items():
        limits = (
            (_LAYERS, _MOST_LAYERS),
            (_HEADS, _MOST_HEADS),
            (_SIZES, _LARGEST_SIZE),
            (_EXPERTS, _MOST_HEADS),
        )
        most = next((most for names, most in limits if names.fullmatch(str(name))), None)
        if isinstance(value, Mapping):
            value = checked(value, subject, f"{path}{name}.")
        elif most and value is not None and not isinstance(value, list | tuple):
            least = 0 if _EXPERTS.fullmatch(name) else 1
            if type(value) not in (int, float) or not least <= value <= most or value % 1:
                cause = f"{path}{name} is {value!r:.80}, which is not a whole number from {least} to {most:,}"
                raise InputError(subject, cause=cause)
            value = int(value)
        elif isinstance(value, float) and value.is_integer() and _COUNTS.fullmatch(str(name)):
            value = int(value)
        copied[name] = copy.deepcopy(value)
    heads, kv_heads = copied.get("num_attention_heads"), copied.get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
        raise InputError(
            subject, cause=f"its {heads} attention heads do not divide among {kv_heads} key-value heads"
        )
    return copied


def named_class(table: Mapping[str, Any]) -> Any:
    """Return the first of the config's `architectures` that transformers has."""
    names = table.get("architectures")
    found = (
        (getattr(extras.transformers(), str(name), None) for name in names) if isinstance(names, list) else ()
    )
    return next((each for each in found if isinstance(each, type) and issubclass(each, nn.Module)), None)


def _config_class(table: Mapping[str, Any]) -> Any:
    known, kind = extras.transformers().CONFIG_MAPPING, table.get("model_type")
    return (
        known[kind]
        if isinstance(kind, str) and kind in known
        else getattr(named_class(table), "config_class", None)
    )


def _unknown(table: Mapping[str, Any], subject: str) -> InputError:
    transformers, kind = extras.transformers(), table.get("model_type")
    if not kind:
        return InputError(
            subject, cause="it has no model_type", fix='Add one, such as "model_type": "llama".'
        )
    cause = f"transformers {transformers.__version__} has no model_type {kind!r:.80}"
    if "auto_map" in table:
        fix = "Build the model yourself on the meta device, and give it to localneuron.predict."
        return InputError(subject, cause=f"{cause}, and the model's own code is never run", fix=fix)
    near = difflib.get_close_matches(
        str(kind).lower(), list(transformers.CONFIG_MAPPING.keys()), n=1, cutoff=0.75
    )
    return InputError(
        subject, cause=cause, fix=f"Did you mean {near[0]}?" if near else "Upgrade transformers."
    )


def _refuse_misspelt(fields: Mapping[str, Any], kind: Any, subject: str) -> None:
    """transformers ignores a misspelt size, and gives the real field its default."""
    known = {*inspect.signature(kind.__init__).parameters, *dir(kind), *kind.attribute_map}
    given = {kind.attribute_map.get(name, name) for name in fields}
    sizes = [name for name in known if any(x.fullmatch(name) for x in (_LAYERS, _HEADS, _SIZES, _EXPERTS))]
    missing = [name for name in sizes if kind.attribute_map.get(name, name) not in given]
    for name in (name for name in fields if name not in known):
        for near in difflib.get_close_matches(str(name).strip().lower(), missing, n=1, cutoff=0.92):
            raise InputError(
                subject, cause=f"a {kind.model_type} has no field {name!r:.80}", fix=f"Did you mean {near}?"
            )


def config_of(table: Mapping[str, Any], subject: str) -> tuple[Any, list[str]]:
    """Return transformers' config for a table of fields, and notes on what had to be assumed."""
    fields, notes = checked(table, subject), []
    fields.pop("quantization_config", None)  # `quantization.py` reads it, and needs no quantiser installed.
    if "model_type" not in fields and "n_embd" in fields:  # The form in the Neuron manual's sizing guide.
        renamed = {"n_vocab": "vocab_size", "n_ctx": "n_positions"}
        fields = {renamed.get(name, name): value for name, value in fields.items()} | {"model_type": "gpt2"}
    with asking_transformers(subject, "transformers refuses it"):
        if not (kind := _config_class(fields)):
            key = next((key for key in _DECODER_KEYS if isinstance(fields.get(key), Mapping)), None)
            if not key or not (kind := _config_class(fields[key])):
                raise _unknown(fields, subject)
            fields = fields[key]
            notes.append(f"transformers knows only the decoder under {key}, so the rest is not counted.")
        for name in ("model_type", "auto_map", "attn_implementation", "_attn_implementation"):
            fields.pop(name, None)
        config = kind(**fields)
    for own_fields, own_config in (
        (fields, config),
        (fields.get("text_config"), getattr(config, "text_config", None)),
    ):
        if isinstance(own_fields, Mapping) and hasattr(own_config, "attribute_map"):
            _refuse_misspelt(own_fields, type(own_config), subject)
    if config.get_text_config(decoder=True) is config:
        main = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
        own = {name: config.attribute_map.get(name, name) for name in main}
        values = {key: vars(config).get(key) for name, key in own.items() if not {name, key} & {*fields}}
        if assumed := [f"{name} {value:,}" for name, value in values.items() if isinstance(value, int)]:
            notes.append(
                f"The config leaves out sizes, so transformers' defaults apply: {', '.join(assumed)}."
            )
    return config, notes


def class_for(config: Any, task: str) -> Any:
    mapping = getattr(extras.transformers(), f"MODEL_FOR_{task}_MAPPING", {})
    return mapping.get(type(config), None)


def generator_class(config: Any) -> Any:
    """Return the class that generates text with a decoder alone, or None for any other kind of model."""
    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder or (
        class_for(config, "MASKED_LM") and text is config and not getattr(config, "is_decoder", False)
    ):
        return None
    tasks = ("CAUSAL_LM",) if text is config else _GENERATORS
    return next(filter(None, (class_for(config, task) for task in tasks)), None)


def build(kind: Any, config: Any, subject: str, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Any:
    with asking_transformers(subject, "transformers cannot build it"), torch.device("meta"):
        return nn.Module.to(kind._from_config(config, **options), dtype).eval()
