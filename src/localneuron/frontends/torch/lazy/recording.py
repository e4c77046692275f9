"""What this thread is recording: a trace, one operator's fragment, or neither."""

import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType

from torch import Tensor

from localneuron.compiler.flags import Options
from localneuron.errors import Source
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import live, scalars
from localneuron.frontends.torch.lazy.data import upload
from localneuron.frontends.torch.lazy.tensor import snapshot
from localneuron.graph.ir import Node, reachable


class NeedsValuesError(Exception):
    """The graph would depend on the values of tensors, and not only on their shapes and dtypes."""


@dataclass
class Recording:
    """The state of a trace in progress."""

    options: Options
    module_names: dict[int, str] = field(default_factory=dict)  # By `id`.
    variables: set[Node] = field(default_factory=set)  # The leaves that change from call to call.
    # For each function that has called `is_tracing`, the answer that it gets.
    is_tracing_for: dict[CodeType, bool] = field(default_factory=dict)
    replayed: Source | None = None  # Where the operators come from, if no frame of the user's says so.
    # The addresses of the CPU tensors that the real tracer would move. None where they are unknown.
    movable: set[int] | None = None
    evaluated: dict[Node, Tensor] = field(default_factory=dict)
    # What Python has read, under `check`: where, and all the program's lines that were running.
    frozen: dict[Node, tuple[Source | None, list[Source]]] = field(default_factory=dict)
    # CPU tensors that met device ones. Each is kept, so that no other can take its address.
    constants: dict[Hashable, tuple[Tensor, Node]] = field(default_factory=dict)


class _State(threading.local):
    recording: Recording | None = None
    fragments: tuple[Hashable, ...] = ()  # The keys of those that are being built, outermost first.


_state = _State()


def current() -> Recording | None:
    return _state.recording


def is_tracing() -> bool:
    """Answer `torch.jit.is_tracing()`, and note which function asked. `tracing.capture` says why."""
    recording = _state.recording
    if recording is None:
        return False
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name.endswith("_tracing"):  # Skip a library's own wrapper.
        frame = frame.f_back
    return recording.is_tracing_for.setdefault(frame.f_code, True)


@contextmanager
def activate(recording: Recording) -> Iterator[None]:
    outer, _state.recording = _state.recording, recording
    try:
        with live.untracked():
            yield
    finally:
        _state.recording = outer


@contextmanager
def fragment(key: Hashable) -> Iterator[None]:
    """Mark the operators in this block as parts of one operator's lowering or decomposition."""
    outer, _state.fragments = _state.fragments, (*_state.fragments, key)
    try:
        with live.untracked():
            yield
    finally:
        _state.fragments = outer


def is_lowering() -> bool:
    """Whether this thread is building a fragment, so that operators are ours and not the program's."""
    return bool(_state.fragments)


def is_in_fragment(key: Hashable) -> bool:
    return key in _state.fragments


def is_variable(value: Node) -> bool:
    """Whether a later call of the traced model could give `value` another value."""
    recording = _state.recording
    return recording is not None and not recording.variables.isdisjoint(reachable([value]))


def would_move(tensor: Tensor) -> bool:
    """Whether the real tracer would have put this CPU tensor on the device."""
    recording = _state.recording
    if recording is None:
        return not live.state.is_tracking
    if recording.movable is None or tensor.requires_grad:
        return True
    return tensor.untyped_storage().data_ptr() in recording.movable


def identity(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, private.version(tensor)


def constant(tensor: Tensor) -> Node:
    """Turn a CPU tensor into a graph value. A weight that is used twice is stored once."""
    if live.state.is_tracking:
        is_special = not tensor.dim() and tensor.is_cpu and scalars.is_constant(tensor.item())
        return snapshot(tensor) if is_special else upload(tensor)
    recording = _state.recording
    if recording is None or tensor.is_meta:
        return snapshot(tensor)
    key = identity(tensor)
    if key in recording.constants:
        return recording.constants[key][1]
    value = snapshot(tensor)
    if tensor.requires_grad:  # Any other may be written through NumPy, unseen by its version.
        recording.constants[key] = tensor, value
    return value


def replay_from(source: Source | None) -> None:
    """Attribute the next operators of the current trace to this source line."""
    if _state.recording:
        _state.recording.replayed = source
