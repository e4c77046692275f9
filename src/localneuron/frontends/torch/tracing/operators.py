"""The TorchScript operators that a traced module's code calls. Saved models name them, so they never change.

A module refers to its model by a handle: a tensor of the NEFF's bytes, whose storage carries the `Binding`.
The model is unloaded when the last module that holds the handle goes.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.device.artifact import Artifact
from localneuron.errors import DeviceError
from localneuron.frontends.torch.dtypes import to_numpy
from localneuron.frontends.torch.tracing import failures, freezing
from localneuron.frontends.torch.tracing.binding import Binding, bind
from localneuron.frontends.torch.tracing.options import Settings
from localneuron.host import xla

differences.NotBuilt(
    "Loading a saved model from C++ (LibTorch); the C runtime library", "There is no native library to link."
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
    """Of every traced model in `module`, however deeply it is nested."""
    scripted = (x for _, x in freezing.named_modules(module) if isinstance(x, torch.jit.ScriptModule))
    held = [getattr(child, name, None) for child in scripted for name in freezing.HANDLES]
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
        failures.remember(error)
        raise


def _remembering(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """As in `_forward`, which spares itself this extra call."""

    @wraps(kernel)
    def remembering(*args: Any) -> Any:
        try:
            return kernel(*args)
        except BaseException as error:
            failures.remember(error)
            raise

    return remembering


@_remembering
def _load_together(neffs: list[Tensor], settings: str) -> list[Tensor]:
    bindings = bind([Artifact.of(to_numpy(neff).data) for neff in neffs], Settings.loads(settings))
    bindings[0].residence.arrive()
    if _state.loaded is not None:
        _state.loaded += bindings
    return [new_handle(binding) for binding in bindings]


def _load(neff: Tensor, settings: str) -> Tensor:
    return _load_together([neff], settings)[0]


def _settings(handle: Tensor) -> str:
    return binding_of(handle).settings.dumps()


@_remembering
def _refuse(text: str, cause: str, fix: str) -> None:
    raise DeviceError(text, cause=cause, fix=fix)


def _refuse_in_child(module: torch.nn.Module, _: Any) -> None:
    if isinstance(module, torch.jit.ScriptModule) and bindings_in(module):
        xla.check_process()


def _after_fork() -> None:
    """Refuse before TorchScript runs: a thread that the child lacks may have held its executor's lock."""
    if xla.is_forked():
        torch.nn.modules.module.register_module_forward_pre_hook(_refuse_in_child)


os.register_at_fork(after_in_child=_after_fork)


@cache
def install() -> torch.library.Library:
    freezing.install()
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
