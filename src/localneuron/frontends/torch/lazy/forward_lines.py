"""While a journal is kept, credit each operator of the backward pass to its forward line."""

import threading

import torch

from localneuron.errors import BACKWARD, Source
from localneuron.frontends.torch import private

_MOST_REMEMBERED = 200_000  # Autograd nodes. A step of a model with a hundred layers has a tenth as many.


class _State(threading.local):
    def __init__(self) -> None:
        self.lines: dict[int, Source] = {}  # By the sequence number of an autograd node.


_state = _State()


def follow(source: Source) -> Source:
    """The source to record, for an operator whose stack gives this one."""
    lines = _state.lines
    # Grad mode is on while a checkpoint recomputes its forward pass, whose own lines are then on the stack.
    if source.module == BACKWARD and not torch.is_grad_enabled():
        number = private.running_autograd_number()
        forward = None if number is None else lines.get(number)
        return source._replace(file=forward.file, line=forward.line) if forward else source
    if len(lines) >= _MOST_REMEMBERED:
        lines = _state.lines = dict(list(lines.items())[_MOST_REMEMBERED // 2 :])
    # Autograd makes an operator's node before the operator comes here. Later ones may have made none.
    lines.setdefault(private.newest_autograd_number(), source)
    return source
