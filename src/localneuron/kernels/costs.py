"""The cost of one instruction: the cycles that the manual gives for it, or the seconds of a DMA transfer."""

import math

from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.functions import DERIVED
from localneuron.kernels.ir import GPSIMD, HBM, PSUM, TENSOR, VECTOR, Access, Instruction
from localneuron.targets.calibration import Calibration
from localneuron.targets.chips import PARTITIONS, Engines
from localneuron.targets.scratchpads import DMA_ENGINES

_INTERVAL = 64  # The fewest cycles between the starts of two instructions.
_DYNAMIC_INTERVAL = 600
_GPSIMD_START = 150
_WIDEST_FULL_SPEED_STRIDE = 16  # Bytes.
_FP32_MATMUL = 4
_TRANSPOSING_DMA = 3  # Times a plain one. Inferred: the manual says only that it is slower.
_RUNS_IN_A_TRANSFER = 4  # Within one partition, short runs share descriptors. Inferred.
_PASSES = {"bn_aggr": 13 / 3, "gather": 4, "local_gather": 4, "quantize_mx": 0.5, "scan": 2, "topk": 64}
_OPERATOR_PASSES = {"divide": 8, "fmod": 8, "mod": 8, "power": 8, "reciprocal": 8, "rsqrt": 4}
_PACKED = frozenset({"add", "multiply", "subtract"})


def _tensor_cycles(instruction: Instruction, tiles: list[Access]) -> float:
    first = tiles[0]
    if instruction.op == "transpose":
        return max(first.shape[0], min(_INTERVAL, first.columns))
    if instruction.op == "broadcast":
        return max(_INTERVAL, first.columns) * (_FP32_MATMUL / 2 if first.dtype == "f32" else 1)
    is_one_zero, share = instruction.params
    cycles = max(min(_INTERVAL, first.columns), tiles[1].columns) * share
    if "f32" in (first.dtype, tiles[1].dtype):
        return cycles * _FP32_MATMUL / (2 if is_one_zero else 1)
    return cycles


def _passes(instruction: Instruction, tiles: list[Access], written: Access | None) -> float:
    """Return the cycles that the instruction takes for each element of a partition."""
    op, params = instruction.op, instruction.params
    is_bf16 = all(x.dtype == "bf16" for x in tiles) and written is not None and written.dtype == "bf16"
    if op in ("tensor_tensor", "tensor_scalar"):
        is_by_vector = op == "tensor_scalar" and params[0] == "divide" and not params[1]
        if params[0] in _OPERATOR_PASSES and not is_by_vector:  # That one multiplies by a reciprocal.
            return _OPERATOR_PASSES[params[0]]
    if op in ("tensor_tensor", "select"):
        is_packed = is_bf16 and op != "select" and params[0] in _PACKED
        return 1 if is_packed or any(x.buffer.space == PSUM for x in tiles) else 2
    if op == "reduce":
        return 0.5 if is_bf16 and params[0] in ("add", "maximum") else 1
    if op == "memset":
        return 0.5 if written and written.dtype in ("bf16", "f16") and not instruction.srcs[0] else 1
    if op == "activation" and params[0] in DERIVED and params[0] != "negative":
        return 3
    return _PASSES.get(op, 1)


def cycles(instruction: Instruction, engine: str, engines: Engines) -> float:
    """Return the cycles for which the instruction keeps `engine` busy."""
    tiles = [x for x in instruction.srcs if type(x) is Access]
    if engine == TENSOR:
        return _tensor_cycles(instruction, tiles)
    written = instruction.dsts[0] if instruction.dsts else None
    every = [*tiles, written] if written else tiles
    columns = (
        written.columns
        if written and "gather" in instruction.op
        else max((x.columns for x in every), default=1)
    )
    work = columns * _passes(instruction, tiles, written)
    if any(
        x.shape[-1] > 1 and abs(x.strides[-1]) * ITEMSIZES[x.dtype] > _WIDEST_FULL_SPEED_STRIDE for x in every
    ):
        work *= 2
    if engine == VECTOR:
        work /= engines.vector_width
    if any(x.gathers for x in every):
        return max(_DYNAMIC_INTERVAL, work)
    if engine == GPSIMD:
        is_across = instruction.op == "reduce"  # Its cores read the partitions in turn.
        return _GPSIMD_START + work * (math.ceil(tiles[0].shape[0] / 16) if is_across else 1)
    reads_accumulators = len(instruction.dsts) > 1 and instruction.dsts[1] is not None
    return max(_INTERVAL, work) + _INTERVAL * reads_accumulators


def flops(instruction: Instruction) -> int:
    if instruction.op != "matmul":
        return 0
    stationary, moving = instruction.srcs
    assert isinstance(stationary, Access) and isinstance(moving, Access)
    return 2 * stationary.size * moving.columns


def _run(access: Access, first_axis: int) -> int:
    """Return the length of the access's contiguous runs, in elements."""
    run = 1
    axes = zip(access.strides[first_axis:], access.shape[first_axis:], strict=True)
    for stride, size in sorted(axes):
        if stride == run:
            run *= size
    return run


def stream_seconds(rows: int, row_bytes: float, engines: Engines, fit: Calibration) -> float:
    """Return the seconds to transfer `rows` rows. A short row costs the fixed time of one transfer."""
    return rows * max(row_bytes / (engines.hbm_bytes_per_second * fit.dma_efficiency), fit.transfer_seconds)


def transfer(instruction: Instruction, engines: Engines, fit: Calibration) -> tuple[float, float, int]:
    """Return a transfer's share of all DMA engines in seconds, its duration in seconds, and its bytes."""
    ends = [x for x in (instruction.srcs[0], instruction.dsts[0]) if type(x) is Access]
    far = next((x for x in ends if x.buffer.space == HBM), ends[0])
    nbytes = ends[-1].size * ITEMSIZES[far.dtype]
    if all(x.buffer.space == HBM for x in ends):
        run = _run(far, 1 if far.gathers else 0)
        seconds = stream_seconds(max(far.size // run, 1), run * ITEMSIZES[far.dtype], engines, fit)
        return seconds, seconds, nbytes
    rows, run = ends[-1].shape[0], _run(far, 1)
    seconds = stream_seconds(rows, nbytes / rows, engines, fit)
    if run == 1 and far.columns > 1 and rows > 1 and far.strides[0] == 1:
        seconds = stream_seconds(rows, nbytes / rows * _TRANSPOSING_DMA, engines, fit)
    else:
        seconds = max(seconds, far.size / run / _RUNS_IN_A_TRANSFER * fit.transfer_seconds)
    # Each engine serves its own partitions.
    used = min(math.ceil(rows * DMA_ENGINES / PARTITIONS), DMA_ENGINES)
    return seconds, seconds * DMA_ENGINES / used, nbytes
