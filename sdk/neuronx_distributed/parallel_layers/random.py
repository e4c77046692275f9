from localneuron.libraries.nxd.random import (
    XLARNGStatesTracker,
    get_xla_rng_tracker,
    model_parallel_xla_manual_seed,
)
from localneuron.libraries.nxd.recomputation import checkpoint

__all__ = ["XLARNGStatesTracker", "checkpoint", "get_xla_rng_tracker", "model_parallel_xla_manual_seed"]
