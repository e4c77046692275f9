"""Where a graph's predicted time and memory go, as plain data for reports."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from localneuron.compiler import cost, memory
from localneuron.compiler.cost.stages import Stage
from localneuron.compiler.cost.timing import ENGINES, Machine, Timing, Workload, time_stages
from localneuron.compiler.program import Program, Role
from localneuron.errors import Source
from localneuron.targets.chips import FIXED_CODE_BYTES

LANES = (*ENGINES, "collectives")
_POINTS = 160  # Of a curve.
_LARGEST_LISTED = 10

Locate = Callable[[Source | None], Source | None]


@dataclass(frozen=True)
class Layer:
    """The time of one module, or of one source line where modules have no names."""

    name: str
    source: Source | None  # Its slowest line.
    ms: float
    bound: str  # The bottleneck, which is one of `LANES`.
    flops: int
    hbm_bytes: int  # Read and written.


@dataclass(frozen=True)
class Profile:
    schedule: cost.Schedule
    plan: memory.MemoryPlan
    fixed_bytes: int  # The runtime's own.
    host_bytes: int  # Inputs and outputs.
    spilled_bytes: int
    bound: str
    layers: list[Layer]  # The slowest first.
    largest: list[dict[str, Any]]  # The tensors that take most memory at the peak.
    memory_curve: list[int]  # This and `timeline` are sampled in equal steps of time.
    timeline: dict[str, list[float]]  # Each lane's utilisation in each step.

    @property
    def hbm_bytes(self) -> int:
        return self.plan.total + self.fixed_bytes

    @property
    def hbm_categories(self) -> dict[str, int]:
        plan = self.plan
        return {
            "weights": plan.constants,
            "state": plan.resident,
            "io": plan.io,
            "scratchpad": plan.scratchpad,
            "code": plan.code + self.fixed_bytes,
            "dma_rings": plan.dma_rings,
            "collectives": plan.collectives,
        }

    def table(self, most_layers: int) -> dict[str, Any]:
        return {
            "device_ms": self.schedule.seconds * 1e3,
            "bound": self.bound,
            "flops": self.schedule.flops,
            "instructions": self.schedule.instructions,
            "host_bytes": self.host_bytes,
            "spilled_bytes": self.spilled_bytes,
            "hbm_bytes": self.hbm_bytes,
            "hbm_categories": self.hbm_categories,
            "largest": self.largest,
            "layers": [asdict(layer) for layer in self.layers[:most_layers]],
            "memory_curve": self.memory_curve,
            "timeline": self.timeline,
        }


def _layers(stages: Sequence[Stage], timing: Timing, lanes: np.ndarray, locate: Locate) -> list[Layer]:
    measures = np.column_stack([timing.elapsed, [(s.flops * s.runs, s.dma * s.runs) for s in stages], lanes])
    by_source: dict[Source | None, np.ndarray] = defaultdict(lambda: np.zeros(measures.shape[1]))
    for stage, row in zip(stages, measures, strict=True):
        total = sum(stage.shares.values())
        for source, share in stage.shares.items() if total else ():
            by_source[source] += row * (share / total)
    named: dict[str, list[tuple[Source | None, np.ndarray]]] = {}
    for compiled, row in by_source.items():
        source = locate(compiled)
        name = (source.module or f"{source.file}:{source.line}") if source else "inputs and outputs"
        named.setdefault(name, []).append((source, row))
    layers = []
    for name, rows in named.items():
        seconds, flops, nbytes, *busy = np.sum([row for _, row in rows], axis=0).tolist()
        source = max(rows, key=lambda entry: entry[1][0])[0]
        layers.append(Layer(name, source, seconds * 1e3, LANES[np.argmax(busy)], round(flops), round(nbytes)))
    return sorted(layers, key=lambda layer: -layer.ms)


def _timeline(timing: Timing, lanes: np.ndarray) -> dict[str, list[float]]:
    ends = np.concatenate([[0], timing.elapsed.cumsum()])
    edges = np.linspace(0, ends[-1], _POINTS + 1)
    done = (np.interp(edges, ends, np.concatenate([[0], lane.cumsum()])) for lane in lanes.T)
    shares = (np.diff(work) / (edges[1] or 1) for work in done)
    return {name: share.clip(0, 1).round(3).tolist() for name, share in zip(LANES, shares, strict=True)}


def _memory_curve(live: np.ndarray, stages: Sequence[Stage], timing: Timing) -> np.ndarray:
    """The peak of live bytes within each step of time."""
    starts = [stage.position for stage in stages]
    ends = np.concatenate([[0], timing.elapsed.cumsum()])
    reached = np.interp(np.linspace(0, ends[-1], _POINTS + 1), ends, [0, *starts[1:], len(live) - 1])
    firsts, lasts = np.floor(reached[:-1]).astype(int), np.ceil(reached[1:]).astype(int)
    return np.array([live[first : last + 1].max() for first, last in zip(firsts, lasts, strict=True)])


def _largest(program: Program, plan: memory.MemoryPlan, locate: Locate) -> list[dict[str, Any]]:
    graph = program.graph
    tensors = [(t.nbytes, t.type, "intermediate", "", t.source) for t in plan.largest if plan.scratchpad]
    for parameter, node in zip(program.parameters, graph.inputs, strict=True):
        type = memory.stored_type(node, graph) if parameter.role is Role.WEIGHT else node.type
        source = next((user.source for user in graph.users[node] if user.source), None)
        tensors.append((type.nbytes, str(type), str(parameter.role), parameter.label, source))
    fresh = (node for index, node in enumerate(graph.outputs) if index not in program.aliases)
    tensors += [(node.type.nbytes, str(node.type), "output", "", node.source) for node in fresh]
    return [
        {"bytes": nbytes, "type": type, "role": role, "name": label, "source": locate(source)}
        for nbytes, type, role, label, source in sorted(tensors, key=lambda t: -t[0])[:_LARGEST_LISTED]
    ]


def profile(program: Program, machine: Machine, locate: Locate = lambda source: source) -> Profile:
    """Profile a program that has been through the passes. `locate` corrects its source lines."""
    stages = cost.stages_of(program, machine) or [Stage(0)]
    schedule, timing = cost.schedule_of(stages, machine), time_stages(Workload.of(stages), machine)
    live = memory.buffers(program.graph, memory.weight_nodes(program))
    plan = cost.plan_of(program, live, stages, machine)
    lanes = np.column_stack([timing.engines, timing.collectives])
    curve = _memory_curve(np.array(memory.live_bytes(program.graph, live), float), stages, timing)
    fixed_bytes = FIXED_CODE_BYTES * machine.lnc_size
    scratchpad = (curve - curve.max() + plan.scratchpad).clip(0)
    return Profile(
        schedule,
        plan,
        fixed_bytes,
        host_bytes=plan.io,
        spilled_bytes=round(sum(stage.spilled * stage.runs for stage in stages)),
        bound=LANES[lanes.sum(axis=0).argmax()],
        layers=_layers(stages, timing, lanes, locate),
        largest=_largest(program, plan, locate),
        memory_curve=[plan.total - plan.scratchpad + fixed_bytes + int(n) for n in scratchpad],
        timeline=_timeline(timing, lanes),
    )
