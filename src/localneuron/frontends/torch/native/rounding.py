"""How an eager operator rounds unlike the CPU: `--auto-cast`, stochastic rounding, integers in float32."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localneuron import differences, settings
from localneuron.compiler.flags import Options
from localneuron.compiler.passes import hazards
from localneuron.errors import user_source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.native import backend, host
from localneuron.frontends.torch.native.host import Run
from localneuron.frontends.torch.private import Op

_OTHER_CASTS = differences.NotBuilt(
    "`--auto-cast-type` of `tf32` or fp8, for the `neuron` device's eager operators",
    "PyTorch's CPU kernels compute eager operators, which are cast only to bf16 or fp16. Use "
    "`torch.compile`.",
)

NARROW = torch.bfloat16, torch.float16
_CASTS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_draws = itertools.count()


def in_float32(op: Op, args: tuple, kwargs: dict[str, Any], widen: Callable[[Tensor], Tensor]) -> list[Any]:
    """Run an operator on the CPU with `widen` of each device tensor, and return what `outputs_of` would."""

    def operand(x: Any) -> Any:
        if backend.is_on_device(x):
            return widen(x)
        if isinstance(x, Tensor):
            return x.float() if x.dtype in NARROW else x
        if isinstance(x, torch.device):
            return torch.device("cpu")
        return torch.float32 if isinstance(x, torch.dtype) and x in NARROW else x

    args, kwargs = map_leaves(operand, (args, kwargs))
    return outputs_of(op, args, kwargs, plain(op(*args, **kwargs)))


def outputs_of(op: Op, args: tuple, kwargs: dict[str, Any], results: Any) -> list[Any]:
    """List the tensors that a call has written, or else its results."""
    return private.written(op, args, kwargs) or list(leaves(results))


def widened(x: Tensor) -> Tensor:
    values = backend.host_view(x)
    return values.float() if x.dtype in NARROW else values.clone()


def _round_stochastically(target: Tensor, exact: Tensor, generator: torch.Generator) -> None:
    """Move each element, which was rounded to the nearest, to its other neighbour with the right chance."""
    nearest = exact.to(target.dtype)
    error = exact - nearest.float()
    other = torch.nextafter(nearest, (error.sign() * torch.inf).to(target.dtype))
    chance = error / (other.float() - nearest.float())
    target.copy_(torch.where(torch.rand(exact.shape, generator=generator) < chance, other, nearest))


def _stochastic(run: Run) -> Run:
    def rounded(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        exact, results = in_float32(op, args, kwargs, widened), run(op, args, kwargs)
        generator = torch.Generator().manual_seed(
            settings.RT_STOCHASTIC_ROUNDING_SEED.get() * 65537 + next(_draws)
        )
        for x, wanted in zip(outputs_of(op, args, kwargs, results), exact, strict=True):
            if backend.is_on_device(x) and x.dtype in NARROW:
                _round_stochastically(backend.host_view(x), wanted.float(), generator)
        return results

    return rounded


def _casting(run: Run, dtype: torch.dtype, casts_results: bool) -> Run:
    def is_cast(x: Any) -> bool:
        return backend.is_on_device(x) and x.dtype == torch.float32

    def cast(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        written = set(map(id, private.written(op, args, kwargs)))

        def operand(x: Any) -> Any:
            if not is_cast(x) or id(x) in written:
                return x
            return backend.adopt(backend.host_view(x).to(dtype).float(), x.device.index)

        results = run(op, *map_leaves(operand, (args, kwargs)))
        for x in filter(is_cast, outputs_of(op, args, kwargs, results) if casts_results else ()):
            backend.host_view(x).copy_(backend.host_view(x).to(dtype))
        return results

    return cast


def integers_in_float32(run: Run) -> Run:
    """Round the results of an integer matmul or reducing scatter, as a result in float32 is."""

    def rounded(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        results = run(op, args, kwargs)
        for x in filter(backend.is_on_device, outputs_of(op, args, kwargs, results)):
            values = backend.host_view(x)
            if x.dtype in (torch.int32, torch.int64) and (values.double().abs() > 2**24).any():
                hazards.report(hazards.Hazard.ROUNDED, user_source())
                values.copy_(values.float().double().clamp(max=torch.iinfo(x.dtype).max))
        return results

    return rounded


def as_set(run: Run, op: Op, dtypes: set[torch.dtype], options: Options, has_matmul: bool) -> Run:
    """Return `run`, or what rounds its values as the settings say. `dtypes` are all those of the call."""
    if settings.rounds_stochastically() and not dtypes.isdisjoint(NARROW) and not host.is_random(op):
        run = _stochastic(run)
    if torch.float32 in dtypes and (
        options.auto_cast == "all" or (options.auto_cast != "none" and has_matmul)
    ):
        if options.auto_cast_type not in _CASTS:
            raise _OTHER_CASTS.error(
                f"--auto-cast-type={options.auto_cast_type} is not built for eager operators",
                cause="they can be cast only to bf16 or fp16",
                fix="Compile the model with torch.compile, or choose one of those types.",
            )
        run = _casting(run, _CASTS[options.auto_cast_type], options.auto_cast == "all")
    return run
