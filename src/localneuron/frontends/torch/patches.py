"""Every patch of PyTorch."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from localneuron.frontends.torch.private import can_share_variable, unfrozen_view

_C: Any = torch._C

_kept: ContextVar[list[Tensor] | None] = ContextVar("kept_from_autograd", default=None)


def keep_backward_on_calling_thread() -> None:
    """The engine would give the device a thread of its own, which knows neither the trace nor the line."""
    run = torch.autograd._engine_run_backward

    def on_this_thread(*args: Any, **kwargs: Any) -> Any:
        token = _kept.set([])
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)
        finally:
            _kept.reset(token)

    torch.autograd._engine_run_backward = on_this_thread


def watch_module_moves(keeps_parameter: Callable[[Tensor, Tensor], bool]) -> None:
    """`Module.to` asks whether each parameter can take its converted data, or must be replaced."""
    torch._has_compatible_shallow_copy_type = wraps(can_share_variable)(keeps_parameter)  # type: ignore[assignment]


def wrap_checkpoint_readers(
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]], legacy_locations: dict[str, str]
) -> None:
    """Wrap what `torch.load` calls for either format. Each takes the file, and then `map_location`.

    In the old format, device tensors go where `legacy_locations` says.
    """
    module: Any = torch.serialization
    read_legacy = module._legacy_load

    def read_legacy_on_host(*args: Any, **kwargs: Any) -> Any:
        module._serialization_tls.map_location = legacy_locations
        try:
            return read_legacy(*args, **kwargs)
        finally:
            module._serialization_tls.map_location = None

    module._load, module._legacy_load = wrap(module._load), wrap(read_legacy_on_host)


def wrap_recomputation(
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]],
    filtered: Callable[[Any], Any],
    device_type: Callable[[str], str],
) -> None:
    """In either form of `torch.utils.checkpoint`, the second call is `wrap(function)(*filtered(args))`.

    `wrap` is called at the time of the first. `device_type` can replace the type that PyTorch infers.
    """
    module: Any = torch.utils.checkpoint
    detach, prepare = module.detach_variable, module._checkpoint_without_reentrant_generator
    forward, infer = module.CheckpointFunction.forward, module._infer_device_type

    def forward_wrapped(context: Any, function: Callable[..., Any], *args: Any) -> Any:
        again = wrap(function)
        outputs = forward(context, function, *args)
        context.run_function = again
        return outputs

    def prepare_wrapped(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        again = wrap(function)
        return prepare(lambda *given, **named: again(*filtered(given), **filtered(named)), *args, **kwargs)

    module.detach_variable = lambda args: tuple(
        filtered(x) if torch.is_tensor(x) else x for x in detach(args)
    )
    module._infer_device_type = lambda *args: device_type(infer(*args))
    module.CheckpointFunction.forward = staticmethod(forward_wrapped)
    module._checkpoint_without_reentrant_generator = prepare_wrapped


def report_tracing(is_tracing: Callable[[], bool]) -> None:
    """Make `torch.jit.is_tracing()` true whenever `is_tracing()` is.

    Libraries take shortcuts that depend on values, such as dropping an all-ones mask, unless it is.
    """
    original = _C._is_tracing
    _C._is_tracing = lambda: is_tracing() or original()


def wrap_script_calls(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap what runs a ScriptModule's code: a call of a method, and a deep copy."""
    _C.ScriptMethod.__call__ = wrap(_C.ScriptMethod.__call__)
    _C.ScriptModule.__deepcopy__ = wrap(_C.ScriptModule.__deepcopy__)


def wrap_freezing(kept: Callable[[Any], list[str]]) -> None:
    """Freezing also preserves the attributes that `kept` names, by their paths from the frozen module."""
    freeze = _C._freeze_module

    def freeze_keeping(module: Any, preservedAttrs: Any = (), *args: Any, **kwargs: Any) -> Any:
        return freeze(module, [*preservedAttrs, *kept(unfrozen_view(module))], *args, **kwargs)

    _C._freeze_module = freeze_keeping


def wrap_archive_readers(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap what `torch.jit.load` calls, which works under whatever name that was imported.

    The wrapped functions take a compilation unit, and then a path or the file's bytes.
    """
    for name in ("import_ir_module", "import_ir_module_from_buffer"):
        setattr(_C, name, wrap(getattr(_C, name)))


def keep_from_autograd(view: Tensor) -> None:
    """Autograd writes into a gradient that looks contiguous and unshared. So a view gets a holder."""
    if (kept := _kept.get()) is not None:
        kept.append(view)
