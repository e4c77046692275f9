"""Convert stages to seconds on one instance type. This is the only module that uses fitted constants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from localneuron.compiler.cost.stages import Collective, Stage
from localneuron.targets.calibration import Calibration
from localneuron.targets.calibrations import calibration_of
from localneuron.targets.instances import TORUS_SIDE, InstanceType, Topology

ENGINES = ("tensor", "vector", "scalar", "dma")
_REUSED_HOST_BYTES = 32 * 2**20  # The most that malloc reuses. A larger tensor gets new pages on each call.
_SLOWEST_NETWORK_GBPS = 25  # Assumed where AWS gives no figure.


@dataclass(frozen=True)
class Machine:
    instance: InstanceType
    lnc_size: int
    refitted: Calibration | None = None  # Replaces the chip's constants while they are being fitted.

    @classmethod
    def of(cls, instance: InstanceType) -> "Machine":
        return cls(instance, instance.chip.lnc_sizes[0])

    @property
    def calibration(self) -> Calibration:
        return self.refitted or calibration_of(self.instance.chip)

    @property
    def cores(self) -> int:
        return self.instance.physical_cores // self.lnc_size

    @property
    def rates(self) -> np.ndarray:
        """A logical core's published cycles or bytes per second, in the order of `ENGINES`."""
        engines = self.instance.chip.engines
        clocks = engines.tensor_hz, engines.vector_hz, engines.scalar_hz, engines.hbm_bytes_per_second
        return np.array(clocks) * self.lnc_size


class Workload(NamedTuple):
    """A graph's stages as arrays, with one row for each."""

    amounts: np.ndarray  # In the order of `ENGINES`.
    loads: np.ndarray  # Each stage's packed bytes, rows, short transfers and scattered bytes.
    runs: np.ndarray
    collectives: dict[Collective, list[int]]  # The rows of each.
    kernels: dict[int, float]  # The seconds of the rows that are timed already.
    overlaps: np.ndarray  # The rows of collectives, and those of the matmuls that they run beside.

    @classmethod
    def of(cls, stages: Sequence[Stage]) -> "Workload":
        collectives: dict[Collective, list[int]] = {}
        for row, stage in enumerate(stages):
            if stage.collective:
                collectives.setdefault(stage.collective, []).append(row)
        amounts = np.array([(s.tensor, s.vector, s.scalar, s.dma) for s in stages], float)
        loads = np.array([(s.packed, s.rows, s.transfers, s.scattered) for s in stages], float).reshape(-1, 4)
        runs = np.array([stage.runs for stage in stages], float)
        kernels = {row: stage.seconds for row, stage in enumerate(stages) if stage.seconds}
        overlaps, matmuls = [], []
        for row, stage in enumerate(stages):
            if stage.flops:
                matmuls.append(row)
            elif stage.overlaps and matmuls:
                overlaps.append((row, matmuls.pop()))
        pairs = np.array(overlaps, int).reshape(-1, 2).T
        return cls(amounts.reshape(-1, len(ENGINES)), loads, runs, collectives, kernels, pairs)


class Timing(NamedTuple):
    """Seconds for each stage, over all its runs."""

    engines: np.ndarray  # Each engine's busy time, including its stalls.
    collectives: np.ndarray
    elapsed: np.ndarray

    @property
    def seconds(self) -> float:
        return float(self.elapsed.sum())


def time_stages(workload: Workload, machine: Machine) -> Timing:
    fit = machine.calibration
    efficiencies = fit.tensor_efficiency, fit.vector_efficiency, fit.vector_efficiency, fit.strided_efficiency
    rates = machine.rates
    engines = workload.amounts / (rates * efficiencies)
    saved = (1 / fit.strided_efficiency - 1 / fit.packed_efficiency) / rates[3]  # On each packed byte.
    row, transfer = fit.row_seconds / machine.lnc_size, fit.transfer_seconds / machine.lnc_size
    engines[:, 3] += workload.loads @ (-saved, row, transfer, 1 / fit.scatter_bytes_per_second)
    busiest, loading = engines[:, :3].max(axis=1), engines[:, 3]
    computing = busiest + fit.engine_wait * (engines[:, :3].sum(axis=1) - busiest)
    # Constants depend on nothing, so no engine waits for them while DMA keeps up.
    dependent = loading - workload.loads[:, 0] / (rates[3] * fit.packed_efficiency)
    elapsed = np.maximum(computing + fit.dma_wait * dependent, loading + fit.dma_wait * computing)
    for index, seconds in workload.kernels.items():
        engines[index], elapsed[index] = workload.amounts[index] / rates, seconds
    collectives = np.zeros_like(elapsed)
    for collective, rows in workload.collectives.items():
        collectives[rows] = collective_seconds(collective, machine)
    hidden, beside = workload.overlaps
    collectives[hidden] -= np.minimum(collectives[hidden], elapsed[beside]) * (1 - fit.dma_wait)
    runs, fixed = workload.runs, fit.stage_seconds + (machine.lnc_size - 1) * fit.barrier_seconds
    return Timing(engines * runs[:, None], collectives * runs, (elapsed + fixed + collectives) * runs)


def streamed_seconds(nbytes: float, machine: Machine) -> float:
    """The time of elementwise work that is bound by this many bytes to and from HBM, such as Adam's step."""
    return nbytes / float(machine.rates[-1] * machine.calibration.strided_efficiency)


def host_seconds(nbytes: float, machine: Machine, executions: float = 1) -> float:
    """The time to launch executions, and to move bytes to and from the host."""
    fit = machine.calibration
    faulting = max(nbytes - executions * _REUSED_HOST_BYTES, 0) / fit.fresh_bytes_per_second
    return executions * fit.launch_seconds + nbytes / fit.host_bytes_per_second + faulting


def served_seconds(
    device: float, io_bytes: float, machine: Machine, *, ranks: int, prompts: int = 0, sequences: int = 0
) -> float:
    """The time of a server's step, which encodes `prompts` prompts or extends `sequences` sequences."""
    fit = machine.calibration
    serving = fit.step_seconds + prompts * fit.prompt_seconds + sequences * fit.sequence_seconds
    return device + host_seconds(io_bytes, machine) + (ranks - 1) * fit.rank_seconds + serving


def queued_seconds(device: float, host: float) -> float:
    """The time between one core's results when calls queue, so that host and device work overlap."""
    return max(device, host)


def retraced_seconds(device: float, projections: float, machine: Machine) -> float:
    """The time of a pass that PyTorch/XLA traces again each time, while the device runs the pass before."""
    fit = machine.calibration
    tracing = projections * fit.tracing_seconds
    return max(device, tracing) + fit.tracing_wait * min(device, tracing)


def _links_in_use(instance: InstanceType, devices: int) -> int:
    """The links that a ring collective uses. It can run in both directions only if the ring is closed."""
    if instance.topology is Topology.SWITCH:
        return 4
    if instance.topology is Topology.TORUS:
        return 4 if devices > TORUS_SIDE else 2
    return 2 if instance.topology is Topology.RING and devices >= instance.devices else 1


def collective_seconds(collective: Collective, machine: Machine) -> float:
    """The time of a collective, as a ring inside each instance and a tree between instances."""
    op, nbytes, ranks, stride = collective
    if ranks < 2:
        return 0.0
    fit, instance = machine.calibration, machine.instance
    span = (ranks - 1) * stride + 1
    nodes = min(math.ceil(span / machine.cores), ranks)
    devices = math.ceil(min(span, machine.cores) * instance.devices / machine.cores)
    bandwidth = fit.pair_bytes_per_second
    if devices > 1:
        bandwidth = (
            fit.link_efficiency * instance.chip.link_bytes_per_second * _links_in_use(instance, devices)
        )
    # Interleaved groups run at the same time, over the same wires.
    bandwidth /= min(stride, machine.cores // instance.devices)
    network_hop = fit.network_hop_seconds
    if nodes > 1 and (server := instance.ultraserver) and nodes <= server.instances:
        bandwidth, network_hop = min(bandwidth, server.link_bytes_per_second), fit.hop_seconds
    elif nodes > 1:
        network = (instance.network_gbps or _SLOWEST_NETWORK_GBPS) * 1e9 / 8
        bandwidth = min(bandwidth, network / min(stride, machine.cores))
    rounds = 2 if op == "all_reduce" else 1
    share = 1 if op in ("collective_permute", "collective_broadcast") else (ranks - 1) / ranks
    hops = (ranks / nodes - 1) * fit.hop_seconds + math.log2(nodes) * network_hop
    return fit.collective_seconds + rounds * (hops + share * nbytes / bandwidth)
