"""Broadcast one rank's parameters, optimizer state or objects to every rank."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.torch.pending import PendingTensor, check
from localneuron.libraries.byteps.worker import basics

_FIRST_STEP = differences.DeviceFault(
    "BytePS's `broadcast_optimizer_state` fills an empty state by a step with zero gradients, which "
    "decays the weights and counts as Adam's first. Here no step is taken.",
    "real library",
)


def broadcast_parameters(params: Any, root_rank: int, prefix: str = "Parameter.") -> None:
    """Broadcast in place a dict such as a `state_dict()`, or a list of tensors or named pairs."""
    if isinstance(params, Mapping):
        named = [(key, params[key]) for key in sorted(params)]
    elif isinstance(params, list):
        named = [each if isinstance(each, tuple) else (f"noname.{i}", each) for i, each in enumerate(params)]
    else:
        raise ValueError(f"invalid params of type: {type(params)}")
    broadcast_tensors([(f"{prefix}{name}", tensor) for name, tensor in named], root_rank)


def broadcast_tensors(named: Iterable[tuple[str, Tensor]], root_rank: int) -> None:
    engine, named = basics.engine(), list(named)
    if not isinstance(root_rank, int) or not 0 <= root_rank < engine.place.size:
        raise ValueError(f"root_rank must be a rank from 0 to {engine.place.size - 1}, not {root_rank!r}.")
    kind = Kind.OFFER if engine.place.rank == root_rank else Kind.TAKE
    for _, tensor in named:
        check(tensor, kind)
    # Two models may well share a name such as `0.weight`.
    started = [PendingTensor(t, t, engine.variant(name, (t.numel(), t.dtype)), kind) for name, t in named]
    for pending in started:
        pending.wait()


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """Return the root's object. It is pickled, so whoever knows the job's secret can run code here."""
    name = f"Object.{name}" if name else "Object"  # Not the type's name, since other ranks often pass None.
    data = cloudpickle.dumps(obj) if basics.rank() == root_rank else b""
    length = torch.tensor([len(data)], device="cpu")
    broadcast_tensors([(f"{name}.length", length)], root_rank)
    # Sizes are rounded up, so that objects of ever new lengths use up few keys.
    padded = torch.zeros(1 << int(length).bit_length(), dtype=torch.uint8, device="cpu")
    padded.numpy().data[: len(data)] = data
    broadcast_tensors([(f"{name}.bytes", padded)], root_rank)
    return obj if data else cloudpickle.loads(padded.numpy().data[: int(length)])


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_cpu: bool

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.is_on_cpu else device)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, prefix: str = "Parameter."
) -> None:
    """Copy the root's state and group options to all ranks. It takes no step, even with no state."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("cannot broadcast torch.optim.LBFGS state")
    groups, name = optimizer.param_groups, f"{prefix}optimizer"
    if not optimizer.state and any(group.get("weight_decay") or "betas" in group for group in groups):
        _FIRST_STEP.report(
            "BytePS itself would take an optimizer step here",
            cause="it fills an empty state by a step with zero gradients, so its results differ slightly",
            fix="Broadcast the state only after loading a checkpoint: a new optimizer has none.",
        )
    layout = [[_specs_of(optimizer.state.get(p, {})) for p in group["params"]] for group in groups]
    options = [_specs_of({key: group[key] for key in group if key != "params"}) for group in groups]
    root_layout, root_options = broadcast_object((layout, options), root_rank, name)
    if (sizes := list(map(len, layout))) != (root_sizes := list(map(len, root_layout))):
        raise ValueError(
            f"The optimizer's groups have {sizes} parameters here, but {root_sizes} at the root."
        )
    is_root, named = basics.rank() == root_rank, []

    def fill(target: dict, outline: dict, device: torch.device, path: str) -> None:
        for key, value in outline.items():
            if not is_root:
                target[key] = value.empty(device) if isinstance(value, _TensorSpec) else value
            if isinstance(value, _TensorSpec):
                named.append((f"{path}.{key}", target[key]))

    for number, group in enumerate(groups):
        for index, (parameter, state) in enumerate(zip(group["params"], root_layout[number], strict=True)):
            if not is_root:
                optimizer.state.pop(parameter, None)
            if state:
                fill(optimizer.state[parameter], state, parameter.device, f"{name}.{number}.{index}")
        device = group["params"][0].device if group["params"] else torch.device("cpu")
        fill(group, root_options[number], device, f"{name}.{number}")
    broadcast_tensors(named, root_rank)


def _specs_of(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _TensorSpec(tuple(value.shape), value.dtype, value.is_cpu)
        if isinstance(value, Tensor)
        else value
        for key, value in values.items()
    }
