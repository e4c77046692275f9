"""Whose operator is being recorded: torch-xla's own limits bind only those that the program calls."""

import os
import sys
from types import FrameType

import torch

from localneuron import errors
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import recording

_LAZY = os.path.dirname(__file__) + os.sep
_OURS = os.path.dirname(errors.__file__) + os.sep
_TRACER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "tracing", "")
_PASSING_THROUGH = _LAZY, _TRACER, os.path.dirname(torch.__file__) + os.sep, private.__file__
_FRAGMENTS = os.path.join(_LAZY, "fragments.py")


def program_file() -> str:
    """The file that calls the operator, directly or through PyTorch. Empty if torch-xla would not see it.

    It would not see a part of one of our decompositions, a step of one of our libraries, a formula of our
    newer PyTorch's autograd, or anything on Inf1.
    """
    active = recording.current()
    if private.is_in_backward() or (active and active.options.uses_neuron_cc):
        return ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PASSING_THROUGH):
        if frame.f_code.co_filename == _FRAGMENTS and frame.f_code.co_name == "_recorded":
            return ""
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else ""
    return "" if file.startswith(_OURS) else file
