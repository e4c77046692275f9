"""The TorchScript operators that a traced module calls. Saved models name them, so they never change.

A module refers to its model by a handle: a tensor of the NEFF's bytes, whose storage carries the `Binding`.
The model is unloaded when the last module that holds the handle is freed.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences, events
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceError, LocalNeuronError
from localneuron.frontends.torch import patches, private
from localneuron.frontends.torch.dtypes import to_numpy
from localneuron.frontends.torch.tracing.binding import Binding, bind
from localneuron.frontends.torch.tracing.loader import Settings
from localneuron.frontends.torch.tracing.modules import WEIGHT_KEYS
from localneuron.host import xla
from localneuron.simulations import current_events

HANDLES = "neff", "neffs"  # The attributes under which a module holds its handles.
FIRST_LINE = "The following operation failed in the TorchScript interpreter."

# Not kept by thread, because `torch.jit.fork` raises on one thread what it reports on another.
_in_flight: deque[BaseException] = deque(maxlen=256)


def _save_error(error: BaseException) -> None:
    """Keep an operator's error, of which TorchScript would pass on only the text."""
    if isinstance(error, LocalNeuronError | KeyboardInterrupt | SystemExit | Warning):
        _in_flight.append(error)


def _original(reported: Exception) -> BaseException | None:
    """Return the saved error that TorchScript has reported as a RuntimeError."""
    text = str(reported)
    for error in list(_in_flight):
        if f"{type(error).__name__}: {error}" in text:
            with suppress(ValueError):  # Another thread that failed alike has taken it.
                _in_flight.remove(error)
                if isinstance(error, LocalNeuronError):
                    error.args = (f"{FIRST_LINE}\n{error}",)
                return error
    return None


def _reraising(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a call into TorchScript, so that it raises an operator's original error."""

    @wraps(run)
    def reraising(*args: Any, **kwargs: Any) -> Any:
        try:
            try:
                return run(*args, **kwargs)
            except RuntimeError as reported:
                if (original := _original(reported)) is None:
                    raise
            try:
                raise original from None
            finally:
                del original
        except BaseException as error:
            # A bare `raise` adds no frame, so the traceback ends at the caller and keeps no model alive.
            if error.__suppress_context__ or not (error.__traceback__ and error.__traceback__.tb_next):
                error.__traceback__ = error.__context__ = None
            raise

    return reraising


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `module.named_modules()`, but include the children that a frozen module does not list."""
    for path, child in module.named_modules(prefix=prefix):
        view = private.hidden_children_of(child)
        yield from view.named_modules(prefix=path) if view is not None else [(path, child)]


def _preserving_models(freeze: Callable[..., Any]) -> Callable[..., Any]:
    """Make `torch.jit.freeze` keep what saves, loads and updates a model, which `forward` does not use."""

    def preserving(module: Any, preservedAttrs: Any = (), *args: Any, **kwargs: Any) -> Any:
        paths = list(preservedAttrs)
        for path, child in private.unfrozen_view(module).named_modules():
            if path and any(hasattr(child, name) for name in HANDLES):
                paths.append(path)
            if hasattr(child, WEIGHT_KEYS):
                paths += [f"{path}.{name}".removeprefix(".") for name in (WEIGHT_KEYS, "weights")]
        return freeze(module, paths, *args, **kwargs)

    return preserving


differences.NotBuilt(
    "Loading a model of several ranks from C++ (LibTorch)",
    "The file of a `ModelBuilder` is no TorchScript archive here, so `torch::jit::load` fails.",
)


class _State(threading.local):
    loaded: list[Binding] | None = None


_state = _State()


def new_handle(binding: Binding) -> Tensor:
    handle = torch.frombuffer(binding.model.artifact.data, dtype=torch.uint8)
    storage: Any = handle.untyped_storage()
    storage.binding = binding
    return handle


def binding_of(handle: Tensor) -> Binding:
    storage: Any = handle.untyped_storage()
    try:
        return storage.binding
    except AttributeError:
        # Earlier versions saved a frozen module's handle as plain bytes, with no settings.
        [storage.binding] = bind([Artifact.of(to_numpy(handle).data)], Settings())
        return storage.binding


def bindings_in(module: torch.nn.Module) -> list[Binding]:
    """Return the binding of every traced model in `module`, however deeply it is nested."""
    scripted = (x for _, x in named_modules(module) if isinstance(x, torch.jit.ScriptModule))
    held = [getattr(child, name, None) for child in scripted for name in HANDLES]
    handles = (x for each in held for x in (each if isinstance(each, list) else [each]))
    storages: Iterator[Any] = (x.untyped_storage() for x in handles if isinstance(x, Tensor))
    return list(dict.fromkeys(storage.binding for storage in storages if hasattr(storage, "binding")))


@contextmanager
def watching_loads() -> Iterator[list[Binding]]:
    """Collect the models that this thread loads from saved modules."""
    outer, _state.loaded = _state.loaded, []
    try:
        yield _state.loaded
    finally:
        _state.loaded = outer


def _forward(tensors: list[Tensor], handle: Tensor) -> list[Tensor]:
    try:
        return binding_of(handle)(tensors)
    except BaseException as error:
        _save_error(error)
        raise


def _saving_errors(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel to save its errors. `_forward` does the same inline, because it is a hot path."""

    @wraps(kernel)
    def saving(*args: Any) -> Any:
        try:
            return kernel(*args)
        except BaseException as error:
            _save_error(error)
            raise

    return saving


@_saving_errors
def _load_together(neffs: list[Tensor], settings: str) -> list[Tensor]:
    bindings = bind([Artifact.of(to_numpy(neff).data) for neff in neffs], Settings.loads(settings))
    bindings[0].loader.load_saved()
    if _state.loaded is not None:
        _state.loaded += bindings
    return [new_handle(binding) for binding in bindings]


def _load(neff: Tensor, settings: str) -> Tensor:
    return _load_together([neff], settings)[0]


def _settings(handle: Tensor) -> str:
    return binding_of(handle).settings.dumps()


@_saving_errors
def _refuse(text: str, cause: str, fix: str) -> None:
    raise DeviceError(text, cause=cause, fix=fix)


def _refuse_in_child(module: torch.nn.Module, _: Any) -> None:
    if isinstance(module, torch.jit.ScriptModule) and bindings_in(module):
        xla.check_process()


def _after_fork(_: events.Forked) -> None:
    """Refuse before TorchScript runs: a thread that the child lacks may have held its executor's lock."""
    if xla.is_forked():
        torch.nn.modules.module.register_module_forward_pre_hook(_refuse_in_child)


@cache
def install() -> torch.library.Library:
    current_events().subscribe(_after_fork, events.Forked)
    patches.wrap(_preserving_models, "torch._C._freeze_module")
    patches.wrap(_reraising, "torch._C.ScriptMethod.__call__", "torch._C.ScriptModule.__deepcopy__")
    patches.wrap(_reraising, *patches.JIT_LOADERS)
    library = torch.library.Library("neuron", "DEF")
    kernels: dict[str, Callable[..., Any]] = {
        "forward_v2(Tensor[] tensors, Tensor handle) -> Tensor[]": _forward,
        "load_model(Tensor neff, str settings) -> Tensor": _load,
        "load_models(Tensor[] neffs, str settings) -> Tensor[]": _load_together,
        "model_settings(Tensor handle) -> str": _settings,
        "refuse(str text, str cause, str fix) -> ()": _refuse,
    }
    for schema, kernel in kernels.items():
        # A model may have state, so TorchScript must neither merge nor drop calls.
        name = library.define(schema, alias_analysis="CONSERVATIVE")
        library.impl(name, kernel, "CompositeExplicitAutograd")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return library
