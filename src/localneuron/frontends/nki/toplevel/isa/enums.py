"""The enums of `nki.isa`, and the questions about the target."""

from enum import Enum, IntEnum

from localneuron.frontends.nki.toplevel import tracing

engine = Enum("engine", "unknown tensor scalar gpsimd dma vector sync", start=0, module=__name__)
reduce_cmd = Enum("reduce_cmd", "idle reset reduce reset_reduce load_reduce", start=0, module=__name__)
dge_mode = Enum("dge_mode", "unknown swdge hwdge none", start=0, module=__name__)
oob_mode = Enum("oob_mode", "error skip", start=0, module=__name__)
dma_engine = Enum("dma_engine", "dma gpsimd_dma", module=__name__)
nc_version = IntEnum("nc_version", "gen2 gen3 gen4", start=2, module=__name__)


class matmul_perf_mode(Enum):
    none = "none"
    double_row = "double_row"


unknown_engine, tensor_engine, scalar_engine = engine.unknown, engine.tensor, engine.scalar
gpsimd_engine, vector_engine = engine.gpsimd, engine.vector


def get_nc_version() -> nc_version:
    return nc_version(tracing.chip().core_version)


def get_nc_sub_version() -> int:
    """The chip's revision. Every simulated chip is the first."""
    return 0
