"""Linear layers for inference: quantised, with LoRA adapters, or stacked for experts."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences
from localneuron.libraries.decoder.fp8 import ActivationQuantizer
from localneuron.libraries.nxd import mappings
from localneuron.libraries.nxd.layers import (
    ColumnParallelLinear,
    ParallelLayer,
    RowParallelLinear,
    linear_init,
)
from localneuron.libraries.nxd.splits import Section, Split

_adapters = ContextVar[Tensor | None]("adapters", default=None)

differences.Matched("A sum between cores is of their rounded terms, added in fp32 and rounded once.")


@contextmanager
def using_adapters(adapter_ids: Tensor | None) -> Iterator[None]:
    """Choose the LoRA adapter of each sequence in the batch, for the length of a block."""
    token = _adapters.set(adapter_ids)
    try:
        yield
    finally:
        _adapters.reset(token)


def columns(x: Tensor, *layers: Any, through: Callable[[Tensor], Tensor] | None = None) -> list[Tensor]:
    """Apply several column-parallel layers to `x`, sharing their collectives unless one is wrapped.

    Their weights and biases are used `through` that function.
    """
    if any(type(layer) is not ColumnParallelLinear for layer in layers):
        return [
            torch.func.functional_call(layer, {name: through(w) for name, w in layer.named_parameters()}, x)
            if through
            else layer(x)
            for layer in layers
        ]
    used = through or (lambda weight: weight)
    products = layers[0]._columns(x, *(used(layer.weight) for layer in layers))
    return [
        y if layer.bias is None else y + used(layer.bias) for layer, y in zip(layers, products, strict=True)
    ]


class Projection(ParallelLayer):
    """A sharded matmul with no collective. Its weight is [experts if any, outputs, inputs]."""

    weight: nn.Parameter

    def __init__(self, shape: Sequence[int], split: Split, dtype: torch.dtype, group: Any = None) -> None:
        super().__init__(group, dtype, None)
        self._shape, self.is_column = tuple(shape), split.dim == len(shape) - 2
        self.scale: Any = None
        self.quantizer: ActivationQuantizer | None = None
        self.lora_A: Any = None
        self.lora_B: Any = None
        self._declare("weight", shape, split)

    def init_weight_cpu(self) -> None:
        self._initialize("weight", lambda whole: linear_init(whole.view(-1, whole.shape[-1])))

    def _declare_as(self, name: str, shape: Sequence[int], split: Split | None, dtype: torch.dtype) -> None:
        vars(self).pop(name, None)
        own, self.dtype = self.dtype, dtype
        self._declare(name, shape, split)
        self.dtype = own

    def pad_shards(self, multiple: int) -> None:
        """Pad the sharded dimension so that each rank's part is a multiple. Call it before `quantize`."""
        split = self.splits["weight"]
        padded = Section(split.whole_size, -split.whole_size % (multiple * split.degree))
        self.splits["weight"] = dataclasses.replace(split, sections=(padded,))

    def quantize(self, dtype: torch.dtype, per_channel: bool) -> None:
        split, shape = self.splits["weight"], (*self._shape[:-1], 1) if per_channel else (1,)
        self._declare_as("weight", self._shape, split, dtype)
        self._declare_as("scale", shape, split if per_channel and self.is_column else None, torch.float32)

    def add_adapters(self, count: int, rank: int) -> None:
        """Add LoRA factors. The factor on the weight's sharded side is sharded too."""
        split = dataclasses.replace(self.splits["weight"], dim=self.splits["weight"].dim + 1)
        self._declare_as(
            "lora_A", (count, rank, self._shape[1]), None if self.is_column else split, self.dtype
        )
        self._declare_as(
            "lora_B", (count, self._shape[0], rank), split if self.is_column else None, self.dtype
        )

    def forward(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        if self.quantizer:
            y = self.quantizer.linear(x, self.weight)
        else:
            y = x @ (self.weight if experts is None else self.weight[experts]).to(x.dtype).mT
        if self.scale is not None:
            scale = self.scale if experts is None or self.scale.dim() == 1 else self.scale[experts]
            y = (y * (scale.mT if scale.dim() > 1 else scale)).to(x.dtype)
        if self.lora_A is not None and (chosen := _adapters.get()) is not None:
            y = y + x @ self.lora_A[chosen].mT @ self.lora_B[chosen].mT
        return y


class InferenceLinear(Projection):
    """Replaces a column- or row-parallel layer, with the same parameter names and no backward pass."""

    def __init__(self, layer: Any) -> None:
        split, group = layer.splits["weight"], layer.tensor_model_parallel_group
        super().__init__(split.whole_shape(layer.weight), split, layer.weight.dtype, group)
        self.bias, self.splits = layer.bias, {**layer.splits}
        self.gather_output = getattr(layer, "gather_output", False)
        self._scatters = not getattr(layer, "input_is_parallel", True)
        self._reduces, self._reduce_dtype = getattr(layer, "reduce_output", False), layer.reduce_dtype
        self._skips_bias = layer.skip_bias_add

    def forward(self, x: Tensor, experts: Tensor | None = None) -> Any:
        group = self.tensor_model_parallel_group
        if self._scatters:
            x = group.local_shard(functional.pad(x, (0, -x.shape[-1] % group.size())), -1)
        y = super().forward(x)
        if self.gather_output:
            y = self.splits["weight"].unpadded(group.all_gather(y, -1), y.dim() - 1)
        if self._reduces:
            y = mappings.summed(y.to(self._reduce_dtype or y.dtype), group).to(y.dtype)
        if self._skips_bias:
            return y, self.bias
        return y if self.bias is None else y + self.bias


def matches_any(name: str, parts: Sequence[str] | None) -> bool:
    return any(f".{part.removeprefix('model.')}." in f".{name}." for part in parts or ())


def served(model: nn.Module, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Projection]]:
    """Replace the wanted parallel layers by `InferenceLinear`, and yield the wanted projections by name."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, ColumnParallelLinear | RowParallelLinear) and is_wanted(name):
            model.set_submodule(name, layer := InferenceLinear(layer))
        if isinstance(layer, Projection) and is_wanted(name):
            yield name, layer


def quantize(model: nn.Module, dtype: torch.dtype, per_channel: bool, exempt: Sequence[str] | None) -> None:
    for _, layer in served(model, lambda name: not matches_any(name, exempt)):
        layer.quantize(dtype, per_channel)
