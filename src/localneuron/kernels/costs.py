"""The cost of one instruction: the cycles that the manual gives for it, or the seconds of a transfer."""

import math
from typing import NamedTuple

from localneuron.kernels.formats import ITEMSIZES
from localneuron.kernels.functions import DERIVED
from localneuron.kernels.ir import GPSIMD, HBM, PSUM, SBUF, SCALAR, TENSOR, Access, Instruction
from localneuron.targets.calibrations import calibration_of
from localneuron.targets.chips import PARTITIONS, Chip, KiB
from localneuron.targets.kernel_rates import KernelRates
from localneuron.targets.scratchpads import DMA_ENGINES

_INTERVAL = 64  # The fewest cycles between the starts of two instructions.
_DYNAMIC_INTERVAL = 600
_GPSIMD_START = 150
_WIDEST_FULL_SPEED_STRIDE = 16  # Bytes.
_FP32_MATMUL = 4
_CHANNEL_BYTES = 4 * KiB  # HBM's channels take turns by blocks of this size. Inferred.
_PASSES = {"bn_aggr": 13 / 3, "gather": 4, "local_gather": 4, "quantize_mx": 0.25, "scan": 2, "topk": 64}
_OPERATOR_PASSES = {"divide": 8, "fmod": 8, "mod": 8, "power": 8, "reciprocal": 8, "rsqrt": 4}
_PACKED = frozenset({"add", "multiply", "subtract"})
_HALVES = frozenset({"bf16", "f16"})


def _tensor_cycles(instruction: Instruction, tiles: list[Access]) -> float:
    first = tiles[0]
    by_ones = _FP32_MATMUL / 2 if first.dtype == "f32" else 1
    if instruction.op == "transpose":
        return max(first.shape[0], min(_INTERVAL, first.columns)) * by_ones
    if instruction.op == "broadcast":
        return max(_INTERVAL, first.columns) * by_ones
    is_one_zero, share = instruction.params
    cycles = max(min(_INTERVAL, first.columns), tiles[1].columns) * share
    if "f32" in (first.dtype, tiles[1].dtype):
        return cycles * _FP32_MATMUL / (2 if is_one_zero else 1)
    return cycles


def _fast_passes(op: str, every: list[Access]) -> float:
    """Return the cycles for each element of a copy or an operator, in the vector engine's fast modes."""
    are_halves = all(x.dtype in _HALVES for x in every)
    in_sbuf, are_dense = all(x.buffer.space == SBUF for x in every), all(x.strides[-1] == 1 for x in every)
    if op == "tensor_tensor":
        return 0.5 if are_halves and in_sbuf else 1
    if are_halves:
        return 0.5 ** (in_sbuf + are_dense)
    return 0.5 if in_sbuf else 1


def _passes(instruction: Instruction, engine: str, every: list[Access], rates: KernelRates) -> float:
    """Return the cycles that the instruction takes for each element of a partition."""
    op, params = instruction.op, instruction.params
    if op in ("tensor_tensor", "tensor_scalar"):
        is_by_vector = op == "tensor_scalar" and params[0] == "divide" and not params[1]
        if params[0] in _OPERATOR_PASSES and not is_by_vector:  # That one multiplies by a reciprocal.
            return _OPERATOR_PASSES[params[0]]
    if op in ("copy", "tensor_scalar", "tensor_tensor") and engine != GPSIMD:
        streamed = [x for x in every if x.columns > 1]
        if engine == SCALAR:
            return 0.5 if rates.has_fast_scalar_mode and all(x.dtype in _HALVES for x in streamed) else 1
        if rates.has_fast_vector_modes:
            return _fast_passes("tensor_tensor" if instruction.combine else op, streamed)
    is_bf16 = all(x.dtype == "bf16" for x in every)
    if op in ("tensor_tensor", "select"):
        is_packed = is_bf16 and op != "select" and params[0] in _PACKED
        reads_psum = any(type(x) is Access and x.buffer.space == PSUM for x in instruction.srcs)
        return 1 if is_packed or reads_psum else 2
    if op == "reduce":
        return 0.5 if is_bf16 and params[0] in ("add", "maximum") else 1
    if op == "memset":
        return 0.5 if every and every[0].dtype in _HALVES and not instruction.srcs[0] else 1
    if op == "activation":
        if engine != SCALAR and params[0] == "exp":
            return 0.25
        return 3 if params[0] in DERIVED and params[0] != "negative" else 1
    return _PASSES.get(op, 1)


def cycles(instruction: Instruction, engine: str, rates: KernelRates) -> float:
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
    work = columns * _passes(instruction, engine, every, rates)
    if any(
        x.shape[-1] > 1 and abs(x.strides[-1]) * ITEMSIZES[x.dtype] > _WIDEST_FULL_SPEED_STRIDE for x in every
    ):
        work *= 2
    if any(x.gathers for x in every):
        return max(_DYNAMIC_INTERVAL, work)
    if engine == GPSIMD:
        is_across = instruction.op == "reduce"  # Its cores read the partitions in turn.
        return _GPSIMD_START + work * (math.ceil(tiles[0].shape[0] / 16) if is_across else 1)
    reads_accumulators = len(instruction.dsts) > 1 and instruction.dsts[1] is not None
    return rates.start_cycles + work + _INTERVAL * reads_accumulators


def flops(instruction: Instruction) -> int:
    if instruction.op != "matmul":
        return 0
    stationary, moving = instruction.srcs
    assert isinstance(stationary, Access) and isinstance(moving, Access)
    return 2 * stationary.size * moving.columns


class Transfer(NamedTuple):
    seconds: float  # Its share of all the DMA engines.
    lasts: float  # Longer than that, if it leaves some of them idle.
    nbytes: int  # To and from HBM.


def _run(access: Access, first_axis: int) -> int:
    """Return the length of the access's contiguous runs, in elements."""
    run = 1
    for stride, size in zip(access.strides[first_axis:][::-1], access.shape[first_axis:][::-1], strict=True):
        if stride != run and size > 1:
            break
        run *= size
    return run


def stream_seconds(nbytes: float, runs: float, rates: KernelRates) -> float:
    """Return the seconds in which all DMA engines move `nbytes`. Short runs are bound by their number."""
    return math.hypot(nbytes / rates.dma_bytes_per_second, runs * rates.run_seconds) / DMA_ENGINES


def _channel_share(x: Access, rates: KernelRates) -> float:
    """Return the share of HBM's channels that an access reaches."""
    if x.gathers or x.shape[0] == 1 or not x.strides[0]:
        return 1
    itemsize = ITEMSIZES[x.dtype]
    row = 1 + sum((size - 1) * abs(stride) for size, stride in zip(x.shape[1:], x.strides[1:], strict=True))
    period = math.gcd(x.strides[0] * itemsize, 2**30)
    return min(max(max(row * itemsize, _CHANNEL_BYTES) / period, rates.channel_share), 1)


def transfer(instruction: Instruction, chip: Chip, rates: KernelRates) -> Transfer:
    ends = [x for x in (instruction.srcs[0], instruction.dsts[0]) if type(x) is Access]
    far, near = [x for x in ends if x.buffer.space == HBM], [x for x in ends if x.buffer.space != HBM]
    nbytes = ends[-1].size * ITEMSIZES[(far or ends)[0].dtype]
    rows, slowdown = near[-1].shape[0] if near else PARTITIONS, 1.0
    runs = [x.size / _run(x, 1 if x in near or x.gathers else 0) for x in ends]
    if near and far and rows > 1 and far[0].strides[0] == 1 < far[0].columns and _run(far[0], 1) == 1:
        runs, slowdown = [rows], rates.transposing_dma
    seconds = stream_seconds(nbytes, max(runs), rates) * slowdown
    # Each engine serves its own partitions.
    lasts = seconds * DMA_ENGINES / min(math.ceil(rows * DMA_ENGINES / PARTITIONS), DMA_ENGINES)
    for x in far:
        seconds = max(seconds, nbytes / (chip.engines.hbm_bytes_per_second * _channel_share(x, rates)))
    return Transfer(seconds, max(lasts, seconds), nbytes * len(far))


def collective(instruction: Instruction, chip: Chip, lnc_size: int) -> float:
    """Return the seconds of a collective, as a ring over the ranks of its first group."""
    (kind, groups, _), fit = instruction.params, calibration_of(chip)
    ranks = groups[0] if groups else (0,)
    nbytes = max(x.size * ITEMSIZES[x.dtype] for x in instruction.accesses())
    bandwidth = fit.pair_bytes_per_second
    if (max(ranks) - min(ranks) + 1) * lnc_size > chip.physical_cores:
        bandwidth = fit.link_efficiency * chip.link_bytes_per_second
    if kind in ("collective_permute", "ring"):
        return fit.collective_seconds + fit.hop_seconds + nbytes / bandwidth
    steps = (len(ranks) - 1) * (2 if kind == "all_reduce" else 1)
    return fit.collective_seconds + steps * (fit.hop_seconds + nbytes / len(ranks) / bandwidth)
