from localneuron.libraries.nxd.random import (
    XLARNGStatesTracker,
    get_xla_rng_tracker,
    model_parallel_xla_manual_seed,
)

__all__ = ["XLARNGStatesTracker", "get_xla_rng_tracker", "model_parallel_xla_manual_seed"]
