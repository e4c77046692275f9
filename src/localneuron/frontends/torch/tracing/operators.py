"""The TorchScript operators that a traced module's code calls. Saved models name them, so they never change.

A module refers to its model by a handle: a tensor of the NEFF's bytes, whose storage carries the `Binding`.
The model is unloaded when the last module that holds the handle goes.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.dtypes import to_numpy
from localneuron.frontends.torch.tracing.binding import Binding, Settings
from localneuron.runtime.artifact import Artifact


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
        # Freezing turns the handle into a constant, which is saved and loaded as plain bytes.
        storage.binding = Binding(Artifact.of(to_numpy(handle).data), Settings())
        return storage.binding


def bindings_in(module: torch.nn.Module) -> list[Binding]:
    """Of every traced model in `module`, however deeply it is nested."""
    handles = (
        getattr(child, "neff", None)
        for child in module.modules()
        if isinstance(child, torch.jit.ScriptModule)
    )
    return [binding_of(handle) for handle in handles if isinstance(handle, Tensor)]


@contextmanager
def watching_loads() -> Iterator[list[Binding]]:
    """Collect the models that this thread loads from saved modules."""
    outer, _state.loaded = _state.loaded, []
    try:
        yield _state.loaded
    finally:
        _state.loaded = outer


def _forward(tensors: list[Tensor], handle: Tensor) -> list[Tensor]:
    return binding_of(handle)(tensors)


def _load(neff: Tensor, settings: str) -> Tensor:
    binding = Binding(Artifact.of(to_numpy(neff).data), Settings.loads(settings))
    binding.load()
    if _state.loaded is not None:
        _state.loaded.append(binding)
    return new_handle(binding)


def _settings(handle: Tensor) -> str:
    return binding_of(handle).settings.dumps()


@cache
def install() -> torch.library.Library:
    library = torch.library.Library("neuron", "DEF")
    for schema, kernel in {
        "forward_v2(Tensor[] tensors, Tensor handle) -> Tensor[]": _forward,
        "load_model(Tensor neff, str settings) -> Tensor": _load,
        "model_settings(Tensor handle) -> str": _settings,
    }.items():
        # A model may have state, so TorchScript must neither merge nor drop calls.
        name = library.define(schema, alias_analysis="CONSERVATIVE")
        library.impl(name, kernel, "CompositeExplicitAutograd")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return library
