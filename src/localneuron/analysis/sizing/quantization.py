"""The types that weights are stored in: the `dtype` argument, and a checkpoint's `quantization_config`."""

import fnmatch
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from localneuron.errors import InputError
from localneuron.targets.chips import Chip


class Precision(NamedTuple):
    name: str
    dtype: torch.dtype  # Of activations and the KV cache.
    stored: torch.dtype  # Of the quantised matrices. Graphs hold 4-bit weights as 8-bit ones.
    bits: float  # For each of those weights, with its group's scale.

    @property
    def is_quantized(self) -> bool:
        return self.stored != self.dtype

    def on(self, chip: Chip) -> "Precision":
        """Servers expand MX weights when they load them on a chip that cannot multiply them."""
        return _PRECISIONS["bf16"] if self.name == "mxfp4" and not chip.has_mx else self


_PRECISIONS = {
    name: Precision(names.split()[0], *types)
    for names, types in {
        "bf16 bfloat16": (torch.bfloat16, torch.bfloat16, 16),
        "fp16 f16 float16 half": (torch.float16, torch.float16, 16),
        "fp32 f32 float32 float": (torch.float32, torch.float32, 32),
        "int8 s8": (torch.bfloat16, torch.int8, 8),
        "fp8 f8e4m3 fp8_e4m3 float8_e4m3fn": (torch.bfloat16, torch.float8_e4m3fn, 8),
        "int4": (torch.bfloat16, torch.int8, 4.25),
        "mxfp4": (torch.bfloat16, torch.float8_e4m3fn, 4.25),
    }.items()
    for name in names.split()
}


def precision_named(dtype: str | torch.dtype) -> Precision:
    """Look up a `dtype` argument. Only a checkpoint can ask for integers of 4 bits, which no stack makes."""
    name = str(dtype).lower().removeprefix("torch.")
    if name not in _PRECISIONS or name == "int4":
        raise InputError("Invalid dtype", cause=f"{dtype!r} is none of bf16, fp16, fp32, int8, fp8 and mxfp4")
    return _PRECISIONS[name]


def stored_precision(quantization: str) -> Precision:
    return _PRECISIONS[quantization or "bf16"]


class Checkpoint(NamedTuple):
    """How a checkpoint is quantised."""

    format: str = ""
    exempt: tuple[str, ...] = ()  # Patterns of module names.

    def quantizes(self, module: str) -> bool:
        # Patterns are plain names, globs or simple regular expressions. All are matched as globs.
        globs = (x.removeprefix("re:").replace(".*", "*").replace("\\", "").strip("^$") for x in self.exempt)
        return not any(
            fnmatch.fnmatchcase(f".{module}.", f"*.{x.removeprefix('model.').lstrip('.')}.*") for x in globs
        )


def checkpoint_of(table: Mapping[str, Any], subject: str) -> Checkpoint:
    text = table.get("text_config")
    config = table.get("quantization_config") or (
        text.get("quantization_config") if isinstance(text, Mapping) else None
    )
    if not config:
        return Checkpoint()
    if not isinstance(config, Mapping):
        raise InputError(subject, cause=f"quantization_config is {config!r:.80}, which is not a table")
    groups = config.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, Mapping) else None
    weights = (
        group["weights"] if isinstance(group, Mapping) and isinstance(group.get("weights"), Mapping) else {}
    )
    keys = "quant_method", "quant_algo", "format", "weights"
    words = " ".join(str(getattr(config.get(key), "value", config.get(key, ""))) for key in keys).lower()
    bits = weights.get("num_bits") or config.get("bits") or config.get("w_bit") or config.get("nbits")
    bits = bits or (
        4 if config.get("load_in_4bit") or "4" in words.replace("e4m3", "") or "awq" in words else None
    )
    bits = bits or (8 if config.get("load_in_8bit") or "8" in words or "eetq" in words else None)
    if type(bits) is not int or not 1 <= bits <= 8:
        cause = f"its quantization_config ({words.strip()!r:.80}) gives no number of bits from 1 to 8"
        raise InputError(subject, cause=cause, fix='Add "bits", or remove the table and give a dtype.')
    is_float = "fp" in words or "float" in words or weights.get("type") == "float"
    format = ("fp8" if is_float else "int8") if bits > 4 else "mxfp4" if "mxfp4" in words else "int4"
    lists = (
        config.get(key)
        for key in ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules")
    )
    return Checkpoint(
        format, tuple(str(name) for names in lists if isinstance(names, list) for name in names)
    )
