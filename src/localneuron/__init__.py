"""AWS Neuron without the hardware. Importing this package loads no framework.

A program may import it before it starts pytest, which would then warn without this word: PYTEST_DONT_REWRITE
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from localneuron.version import LOCALNEURON as __version__

if TYPE_CHECKING:
    from localneuron.analysis.prediction import Prediction, predict
    from localneuron.analysis.sizing.planning import size
    from localneuron.analysis.sizing.rows import Sizing

__all__ = ["Prediction", "Sizing", "__version__", "predict", "size"]

_HOMES = {
    "Prediction": "prediction",
    "predict": "prediction",
    "Sizing": "sizing.rows",
    "size": "sizing.planning",
}

# Under `localneuron check` every process keeps a journal, whichever front end or command it uses.
if os.environ.get("LOCALNEURON_JOURNAL"):
    importlib.import_module("localneuron.simulations").follow_journal_setting()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"localneuron.analysis.{_HOMES[name]}"), name)
