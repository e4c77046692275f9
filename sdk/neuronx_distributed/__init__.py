import importlib as _importlib

import torch_xla as _torch_xla  # noqa: F401
from neuronx_distributed import modules, parallel_layers
from neuronx_distributed.parallel_layers import parallel_state

__all__ = ["modules", "parallel_layers", "parallel_state"]


def __getattr__(name: str) -> object:
    if name in ("lightning", "trace"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
