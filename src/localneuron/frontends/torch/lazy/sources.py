"""Find the line of the program, and the module, that an operator comes from."""

import os
import sys
import threading
import traceback
from functools import lru_cache
from types import FrameType

import torch

from localneuron import errors, events
from localneuron.errors import BACKWARD, Source, user_frame
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import recording
from localneuron.simulations import current_events

_OURS = os.path.dirname(errors.__file__) + os.sep
# The code that stands between the program and a kernel. `patches.py` starts the backward pass and is left
# out, so the search stops there for autograd's formulas, and finds the program's own hooks before it.
_PASSING_THROUGH = (
    os.path.dirname(torch.__file__) + os.sep,
    *(
        os.path.join(os.path.dirname(private.__file__), part)
        for part in ("dispatch/", "lazy/", "tracing/", "xla/rules/", "private.py", "trace.py")
    ),
)


def program_file() -> str:
    """Return the file that calls the current operator, or "" if torch-xla would not see the call.

    torch-xla's limits apply only to the program's own operators. They do not apply to the parts of our
    decompositions, to our libraries, to the autograd formulas of our newer PyTorch, or on Inf1.
    """
    active = recording.current()
    if recording.is_lowering() or (active and active.options.uses_neuron_cc):
        return ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PASSING_THROUGH):
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else ""
    return "" if file.startswith(_OURS) else file


def source_of(operator: str, own_frames: int = 1) -> Source | None:
    """Return the line and the module that are calling `operator`. The search skips the caller's frames."""
    if (active := recording.current()) and active.replayed:
        return active.replayed._replace(operator=operator)
    frame, bus = user_frame(sys._getframe(own_frames)), current_events()
    module = _module_name() if active or bus.journal else ""
    if frame is None:
        return Source("", 0, module, operator) if module else None
    source = _shared(frame.f_code.co_filename, frame.f_lineno, module, operator)
    if bus.journal:
        bus.record(events.Recorded(source))
    return source


def user_lines() -> list[Source]:
    """List the lines of the program that are running, innermost first."""
    frames = (
        x for x, _ in traceback.walk_stack(sys._getframe()) if not errors.is_internal(x.f_code.co_filename)
    )
    return [Source(frame.f_code.co_filename, frame.f_lineno) for frame in frames]


_shared = lru_cache(maxsize=8192)(Source)  # Faster than making one.


def _module_name() -> str:
    """Return the running module's name in a trace, or its class while a journal is kept.

    The stack is searched because a global forward hook would slow every module call in the process.
    """
    active = recording.current()
    if not (active.module_names if active else current_events().journal):
        return ""
    if active is None and private.is_in_backward():
        return BACKWARD
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not private.MODULE_CALL_CODE:
        frame = frame.f_back
    if frame is None:
        return ""
    module = frame.f_locals["self"]
    return active.module_names.get(id(module), "") if active else type(module).__name__


_MAX_REMEMBERED = 200_000  # Autograd nodes. A step of a model with a hundred layers has a tenth as many.


class _State(threading.local):
    def __init__(self) -> None:
        self.lines: dict[int, Source] = {}  # By the sequence number of an autograd node.


_state = _State()


def forward_line(source: Source) -> Source:
    """Attribute an operator of the backward pass to the line of its forward operator."""
    lines = _state.lines
    # Grad mode is on while a checkpoint recomputes its forward pass, whose own lines are then on the stack.
    if source.module == BACKWARD and not torch.is_grad_enabled():
        number = private.running_autograd_number()
        forward = None if number is None else lines.get(number)
        return source._replace(file=forward.file, line=forward.line) if forward else source
    if len(lines) >= _MAX_REMEMBERED:
        lines = _state.lines = dict(list(lines.items())[_MAX_REMEMBERED // 2 :])
    # Autograd makes an operator's node before the operator comes here. Later ones may have made none.
    lines.setdefault(private.newest_autograd_number(), source)
    return source
