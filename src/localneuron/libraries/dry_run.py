"""Where the libraries meet a simulation that computes no values: weights and data are not read or written."""

from collections.abc import Callable
from typing import TypeVar

from localneuron import overlay
from localneuron.simulations import current_simulation

_Value = TypeVar("_Value")


def is_active() -> bool:
    return not current_simulation().executor.computes_values


def load(read: Callable[[], _Value], placeholder: _Value) -> _Value:
    """Read weights or data. A dry run needs neither, and gets `placeholder`."""
    return placeholder if is_active() else read()


def save(write: Callable[[], object]) -> None:
    """Write weights. A dry run has none, so whatever else it writes from now on is thrown away."""
    if is_active():
        overlay.note_zeros()
    else:
        write()
