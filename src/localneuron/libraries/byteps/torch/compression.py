"""Gradient compression for the PyTorch binding."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.byteps.compressors import Compressor

_PARAMS = differences.PossibleRefusal(
    "`compression_params` and its lossy compressors are in a branch of BytePS's PyTorch binding, and not "
    "in release 0.2.5.",
    "real library",
)


class NoneCompressor:
    """No compression. Any object with these two methods can be used as a compression."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class FP16Compressor:
    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, Any]:
        # bfloat16 is as small already, and would only lose its range.
        is_wide = tensor.dtype in (torch.float32, torch.float64)
        return tensor.to(torch.float16) if is_wide else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Tensor, ctx: Any) -> Tensor:
        return tensor.to(ctx)


@dataclass(frozen=True)
class Lossy:
    """A lossy compression, which the engine applies to each partition after `first`."""

    compressor: Compressor
    first: Any = NoneCompressor

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        return self.first.compress(tensor)

    def decompress(self, tensor: Tensor, ctx: Any) -> Tensor:
        return self.first.decompress(tensor, ctx)


class Compression:
    """The compressions. With `ef="vanilla"`, what one transfer drops is added to the next."""

    none = NoneCompressor
    fp16 = FP16Compressor

    @staticmethod
    def onebit(scaling: bool = False, ef: str | None = None) -> Lossy:
        """Send only signs, times the mean magnitude if `scaling`."""
        return Lossy(Compressor("onebit", scaling=scaling, ef=ef))

    @staticmethod
    def topk(k: float, ef: str | None = None) -> Lossy:
        """Send each partition's `k` largest magnitudes, or that fraction of it if `k` is below 1."""
        return Lossy(Compressor("topk", k, ef=ef))

    @staticmethod
    def randomk(k: float, seed: int = 0, ef: str | None = None) -> Lossy:
        return Lossy(Compressor("randomk", k, seed=seed, ef=ef))

    @staticmethod
    def dithering(
        k: int, partition: str = "linear", normalize: str = "max", seed: int = 0, ef: str | None = None
    ) -> Lossy:
        """Round stochastically to `k` levels above zero: evenly spaced, or `natural` powers of two."""
        return Lossy(Compressor("dithering", k, seed=seed, partition=partition, normalize=normalize, ef=ef))


def from_params(params: Mapping[str, Any], compression: Any) -> tuple[Any, bool]:
    """Read `compression_params`. Return the compression, and whether Nesterov momentum precedes it."""
    options = dict(params)
    known = [*(field.name for field in fields(Compressor)), "momentum", "fp16"]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"compression_params has no {unknown[0]!r}; it takes {', '.join(known)}.")
    if (momentum := options.pop("momentum", None)) not in (None, "nesterov"):
        raise ValueError(f"momentum must be 'nesterov', not {momentum!r}")
    if options.pop("fp16", False):
        compression = FP16Compressor
    if options:
        compression = Lossy(Compressor(options.pop("compressor", ""), **options), compression)
    if params:
        _PARAMS.warn(
            "BytePS 0.2.5 has no compression_params for PyTorch",
            cause="its DistributedOptimizer takes only `compression`",
            fix="Pass compression=Compression.fp16 there.",
        )
    return compression, momentum is not None


def lossy_part(compression: Any) -> Compressor | None:
    return compression.compressor if isinstance(compression, Lossy) else None
