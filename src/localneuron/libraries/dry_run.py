"""Where the libraries meet a simulation that computes no values: weights and data are not read or written."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from localneuron import overlay
from localneuron.files import make_folder
from localneuron.overlay.store import computes_no_values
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
        skip_save()
    else:
        write()


def skip_save() -> None:
    if computes_no_values():
        overlay.note_zeros()
        make_folder(_skipped_save_marker())


def _skipped_save_marker() -> Path:
    return Path(overlay.scratch_folder(), ".skipped-save")


def may_check_weights() -> bool:
    """Whether this is a dry run that finds the weights' files as a real run would.

    Once any of its processes has skipped a save, they may be older ones that a real run would have replaced.
    """
    return is_active() and computes_no_values() and not _skipped_save_marker().exists()
