from localneuron.frontends.nki.toplevel.kernel import (
    Kernel,
    MultiRankExecutionError,
    execute,
    jit,
    multi_rank_execute,
    multi_rank_simulate,
    simulate,
)
from localneuron.frontends.nki.toplevel.startup import VERSION as __version__
from nki import collectives, dtype, isa, language, lnc, typing

__all__ = [
    "Kernel",
    "MultiRankExecutionError",
    "__version__",
    "collectives",
    "dtype",
    "execute",
    "isa",
    "jit",
    "language",
    "lnc",
    "multi_rank_execute",
    "multi_rank_simulate",
    "simulate",
    "typing",
]
