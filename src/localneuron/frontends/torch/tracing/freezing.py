"""Keep a traced model whole through `torch.jit.freeze` and `optimize_for_inference`.

Freezing drops every method and attribute that `forward` does not use. Those include the methods that save a
model's settings and load it on a core, and the keys of its separated weights.
"""

from collections.abc import Iterator
from functools import cache

from torch import nn

from localneuron.frontends.torch import private
from localneuron.frontends.torch.tracing.checkpoint_keys import WEIGHT_KEYS

HANDLES = "neff", "neffs"


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `module.named_modules()`, with the children that a frozen module has and does not list."""
    for path, child in module.named_modules(prefix=prefix):
        view = private.hidden_children_of(child)
        yield from view.named_modules(prefix=path) if view is not None else [(path, child)]


def _needed(module: nn.Module) -> list[str]:
    paths = []
    for path, child in module.named_modules():
        if path and any(hasattr(child, name) for name in HANDLES):
            paths.append(path)
        if hasattr(child, WEIGHT_KEYS):
            paths += [f"{path}.{name}".removeprefix(".") for name in (WEIGHT_KEYS, "weights")]
    return paths


@cache
def install() -> None:
    private.wrap_freezing(_needed)
