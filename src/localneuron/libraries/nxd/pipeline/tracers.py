"""The tracer classes that a script extends to choose the leaves of a pipelined model."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import fx, nn

from localneuron import differences

_OTHER_METHODS = differences.NotBuilt(
    "A `tracer_cls` of your own that overrides more than `__init__` and `is_leaf_module`",
    "`NxDPPModel` traces by itself, and asks your class only for its leaves.",
)


class NxDTracer(fx.Tracer):
    """Keeps a module whole if `leaf_modules` has its path, or a part of its class's name."""

    leaf_modules: Sequence[str] = ()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        kind = type(m).__name__
        is_named = any(name in kind or name == module_qualified_name for name in self.leaf_modules)
        return is_named or super().is_leaf_module(m, module_qualified_name)


class TorchTracerWrapper(NxDTracer):
    def __init__(self, leaf_modules: Sequence[str] = (), **options: Any) -> None:
        super().__init__(**options)
        self.leaf_modules = leaf_modules


@cache
def hugging_face_tracer() -> type:
    """Make `HFTracerWrapper` on first use, since only transformers 4 has its base class."""
    from transformers.utils.fx import HFTracer  # type: ignore[import-not-found,unused-ignore]

    return type("HFTracerWrapper", (TorchTracerWrapper, HFTracer), {"__module__": __name__})


def leaf_chooser(tracer_cls: Any, leaves: Sequence[type | str]) -> NxDTracer | None:
    """Return an instance of a script's own tracer class, which is asked for its leaves."""
    if tracer_cls in (None, "hf", "torch"):
        return None
    if not (isinstance(tracer_cls, type) and issubclass(tracer_cls, NxDTracer)):
        cause = 'tracer_cls takes "hf", "torch" or a subclass of NxDTracer'
        raise _OTHER_METHODS.error(f"The tracer {tracer_cls!r} is not built", cause=cause)
    for kind in tracer_cls.__mro__[: tracer_cls.__mro__.index(NxDTracer)]:
        overridden = {name for name in vars(kind) if hasattr(fx.Tracer, name) and not name.startswith("__")}
        if others := sorted(overridden - {"is_leaf_module"}):
            raise _OTHER_METHODS.error(
                f"A tracer that overrides {others[0]} is not built",
                cause="NxDPPModel traces by itself, and asks your class only for its leaves",
            )
    names = [leaf if isinstance(leaf, str) else leaf.__name__ for leaf in leaves]
    options: dict[str, Any] = {"leaf_modules": names, "autowrap_modules": (), "autowrap_functions": ()}
    return tracer_cls(**options)
