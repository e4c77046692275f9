"""`torch_neuronx.replace_weights`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from localneuron.errors import DeviceError, DeviceValueError, warn
from localneuron.frontends.torch.inference.placement import loaders_in
from localneuron.frontends.torch.tracing.modules import WEIGHT_KEYS, Keys, named_tensors
from localneuron.frontends.torch.tracing.operators import named_modules

_LISTED = 5
_UNCHANGED = "No weight has been replaced."


def replace_weights(neuron_model: nn.Module, weights: nn.Module | Mapping[str, Tensor]) -> None:
    """Give a model that was traced with `inline_weights_to_neff=False` a copy of other weights.

    `weights` is a module like the traced one, or its `state_dict`, in which one key is enough for tied
    weights. Keys that the model does not use are ignored. On an error, nothing has changed.
    """
    loaders = loaders_in(neuron_model)
    if isinstance(weights, nn.Module):
        weights = {**named_tensors(weights), **weights.state_dict()}
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a module or a state_dict, not a {type(weights).__name__}")
    slots = list(_slots(neuron_model, weights))
    if not slots:
        return warn(
            "The model has no separated weights, so none were replaced",
            cause="its weights are a part of its NEFF",
            fix="Trace it with inline_weights_to_neff=False.",
        )
    if missing := [keys.names[0] for _, _, keys, found in slots if keys.saved and not found]:
        raise DeviceValueError(
            f"Missing key(s) in weights: {', '.join(missing[:_LISTED])}",
            cause=f"{len(missing)} of the model's {len(slots)} separated weights were not given",
            fix=f"Pass the whole state_dict of a model like the traced one. {_UNCHANGED}",
        )
    with torch.inference_mode(False):
        copies = [
            (holder, name, _checked_copy(getattr(holder, name), found))
            for holder, name, _, found in slots
            if found
        ]
    with ExitStack() as stack:
        for loader in sorted(loaders, key=id):
            stack.enter_context(loader.lock)
        for holder, name, copy in copies:
            old = getattr(holder, name)
            if old.is_meta or old.is_inference():
                setattr(holder, name, nn.Parameter(copy, requires_grad=False))
            else:
                old.data = copy  # A call that is under way keeps the old memory.


def _slots(model: nn.Module, weights: Mapping[str, Any]) -> Iterator[tuple[Any, str, Keys, dict[str, Any]]]:
    """Yield each separated weight's module, name and state dict keys, and its values in `weights`."""
    for path, child in named_modules(model):
        parts = path.split(".") if path else []
        # A traced part of a larger module takes that module's keys as well as its own.
        prefixes = ["".join(f"{part}." for part in parts[:length]) for length in range(len(parts), -1, -1)]
        table = {name: Keys(*keys) for name, keys in json.loads(getattr(child, WEIGHT_KEYS, "{}")).items()}
        names = [name for keys in table.values() for name in keys.names]
        prefix = max(prefixes, key=lambda prefix: sum(prefix + name in weights for name in names))
        for name, keys in table.items():
            found = {key: weights[key] for key in (prefix + name for name in keys.names) if key in weights}
            yield child.weights, name, keys, found


def _checked_copy(old: Tensor, found: dict[str, Any]) -> Tensor:
    for key, new in found.items():
        if not isinstance(new, Tensor) or new.is_meta or new.layout != torch.strided:
            raise TypeError(f"The weight {key} must be a dense tensor with data. {_UNCHANGED}")
        if new.shape != old.shape:
            received, expected = (" ".join(map(str, x.shape)) for x in (new, old))
            raise DeviceError(
                f"Incorrect tensor shape at input {key}: received {received}, expected {expected}.",
                cause="the shapes of weights are fixed when the model is compiled",
                fix=f"Trace the new model. {_UNCHANGED}",
            )
        if new.dtype != old.dtype:
            raise DeviceError(
                f"Incorrect tensor type at input {key}: received {new.dtype}, expected {old.dtype}.",
                cause="the types of weights are fixed when the model is compiled",
                fix=f"Convert it with .to({old.dtype}). {_UNCHANGED}",
            )
    first, *others = found.values()
    if not all(other.data_ptr() == first.data_ptr() or torch.equal(other, first) for other in others):
        raise DeviceValueError(
            f"Tied weights were given different values: {', '.join(found)}",
            cause="they were one tensor when the model was traced",
            fix=f"Trace a model in which they are not tied. {_UNCHANGED}",
        )
    return first.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
