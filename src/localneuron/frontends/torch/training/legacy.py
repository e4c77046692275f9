"""Names that torch-xla 2.7 has removed. They work here with a warning, unless `LOCALNEURON_STRICT` is set."""

from collections.abc import Callable
from typing import Any

from localneuron import settings
from localneuron.errors import warn
from localneuron.frontends.torch.training import devices, world

_XM, _XR, _PJRT = "torch_xla.core.xla_model", "torch_xla.runtime", "torch_xla.experimental.pjrt"

# For each module: the old name, and the function of `torch_xla.runtime` that took its place.
_REMOVED: dict[str, dict[str, Callable[[], Any]]] = {
    _XM: {
        "xrt_world_size": world.world_size,
        "get_ordinal": world.global_ordinal,
        "get_local_ordinal": world.local_ordinal,
    },
    _XR: {"using_pjrt": lambda: True},
    _PJRT: {
        "using_pjrt": lambda: True,
        "device_type": devices.device_type,
        "world_size": world.world_size,
        "global_ordinal": world.global_ordinal,
        "local_ordinal": world.local_ordinal,
        "local_process_count": world.local_process_count,
    },
}


def _with_warning(name: str, function: Callable[[], Any]) -> Callable[..., Any]:
    has_heir = function.__name__.isidentifier()
    advice = f"Use {_XR}.{function.__name__} instead." if has_heir else "PJRT is the only runtime."

    def removed(defval: Any = None) -> Any:
        warn(
            f"{name}() will be removed in release 2.7. is deprecated. {advice}",
            cause="torch-xla 2.7 no longer has it, so there this line fails",
        )
        return function()

    return removed


def getattr_of(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of one of `torch_xla`'s modules."""

    def find(name: str) -> Any:
        if name not in _REMOVED[module] or settings.STRICT.get():
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _with_warning(f"{module}.{name}", _REMOVED[module][name])

    return find


def check_import(module: str) -> None:
    """For a module that is gone as a whole."""
    if settings.STRICT.get():
        raise ModuleNotFoundError(f"No module named {module!r}", name=module)
