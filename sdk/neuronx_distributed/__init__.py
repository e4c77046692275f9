import importlib as _importlib

import torch_xla as _torch_xla  # noqa: F401
from localneuron.frontends import names as _names
from localneuron.libraries.nxd import __version__
from localneuron.libraries.nxd.checkpoints.saving import (
    finalize_checkpoint,
    has_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from localneuron.libraries.nxd.trainer import (
    initialize_parallel_model,
    initialize_parallel_optimizer,
    neuronx_distributed_config,
)
from localneuron.libraries.sharded.builder_v2 import (
    ModelBuilder,
    NxDModel,
    NxDParallelState,
    shard_checkpoint,
)
from neuronx_distributed import modules, optimizer, parallel_layers, pipeline, trainer, utils
from neuronx_distributed.parallel_layers import parallel_state

__all__ = [
    "ModelBuilder",
    "NxDModel",
    "NxDParallelState",
    "__version__",
    "finalize_checkpoint",
    "has_checkpoint",
    "initialize_parallel_model",
    "initialize_parallel_optimizer",
    "load_checkpoint",
    "modules",
    "neuronx_distributed_config",
    "optimizer",
    "parallel_layers",
    "parallel_state",
    "pipeline",
    "save_checkpoint",
    "shard_checkpoint",
    "trainer",
    "utils",
]


def __getattr__(name: str) -> object:
    if name in ("lightning", "trace"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "parallel_model_trace":
        return _importlib.import_module(f"{__name__}.trace").parallel_model_trace
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_names.follow_release(globals())
