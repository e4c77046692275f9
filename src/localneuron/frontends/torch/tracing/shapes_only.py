"""Take a function as far through the compiler as predictions need: no NEFF, no core and no values."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from localneuron.compiler.flags import Options
from localneuron.compiler.pipeline import run_passes
from localneuron.compiler.program import Program
from localneuron.frontends.torch.install import install
from localneuron.frontends.torch.tracing.capture import capture


def record(
    func: Callable[..., Any],
    inputs: tuple,
    options: Options,
    aliases: Mapping[Tensor, int] | None = None,
    separate_weights: bool = False,
) -> Program:
    install()
    return run_passes(capture(func, inputs, options, aliases, separate_weights).program, options)
