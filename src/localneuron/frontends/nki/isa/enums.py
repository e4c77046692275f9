"""The enums of `nki.isa`."""

from enum import IntEnum
from typing import Any

from localneuron.frontends.nki.core.trace import active, refuse
from localneuron.kernels.ir import GPSIMD, SCALAR, TENSOR, VECTOR
from localneuron.simulations import current_simulation


class engine(IntEnum):
    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class reduce_cmd(IntEnum):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3


class dge_mode(IntEnum):
    none = 0
    swdge = 1
    hwdge = 2
    unknown = 3


class oob_mode(IntEnum):
    error = 0
    skip = 1


class nc_version(IntEnum):
    gen2 = 2
    gen3 = 3


unknown_engine, tensor_engine, scalar_engine = engine.unknown, engine.tensor, engine.scalar
gpsimd_engine, dma_engine, vector_engine = engine.gpsimd, engine.dma, engine.vector
_NAMES = {engine.tensor: TENSOR, engine.scalar: SCALAR, engine.gpsimd: GPSIMD, engine.vector: VECTOR}


def has_gen3_instructions() -> bool:
    """Ask the kernel's target, or outside a kernel the instance."""
    trace = active()
    return (trace.chip if trace else current_simulation().instance.chip).has_gen3_instructions


def get_nc_version() -> nc_version:
    return nc_version.gen3 if has_gen3_instructions() else nc_version.gen2


def engine_of(chosen: Any, api: str, default: str, *legal: str) -> str:
    if chosen is None or chosen == engine.unknown:
        return default
    if _NAMES.get(chosen) not in legal:
        refuse(
            f"Unsupported engine '{getattr(chosen, 'name', chosen)}' for '{api}'",
            cause=f"with these operands it runs only on the {' or '.join(legal)} engine",
            fix="Leave engine= out, so that the compiler chooses.",
        )
        return default
    return _NAMES[chosen]


def require_gen3(what: str) -> None:
    if not has_gen3_instructions():
        refuse(
            f"{what} is only supported on NeuronCore-v3 and later",
            cause="the target is a Trn1 or an Inf2",
            fix="Set LOCALNEURON_INSTANCE=trn2.48xlarge, or pass platform_target='trn2' to nki.jit.",
        )
