"""Lay a NEFF's predicted stages out in time, as a device profile.

The cost model times a stage as a whole. Within one, loading is drawn first and the streaming work last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from localneuron import differences
from localneuron.compiler import cost
from localneuron.compiler.cost.profile import profile
from localneuron.compiler.cost.stages import Stage
from localneuron.compiler.cost.timing import Machine, Workload, time_stages
from localneuron.compiler.neff.read import Neff
from localneuron.errors import Source
from localneuron.graph.ir import Node
from localneuron.observe.profiles.ntff import DeviceProfile, Instruction, NeffTensor
from localneuron.targets.instances import InstanceType

differences.Harmless(
    "A graph's profile has rows for each fused stage, and not for each instruction.", "manual"
)

_OPCODES = {"activation": "ACTIVATE", "reduce": "TENSOR_REDUCE", "scan": "TENSOR_TENSOR_SCAN"}
_STREAMS = (("vector", "TENSOR_TENSOR", 2 / 3), ("scalar", "ACTIVATE", 1.0))


class _Slot(NamedTuple):
    """A stage's start, duration and busy time per engine, in nanoseconds."""

    start: float
    elapsed: float
    busy: dict[str, float]

    def begin(self, engine: str, lateness: float) -> float:
        return self.start + max(self.elapsed - self.busy[engine], 0) * lateness


def _known(source: Source | None) -> Source | None:
    # MLIR gives an operator that has no line the place where it stood in its text.
    return source if source and source.file != "-" else None


def _rows(stage: Stage, lead: Node | None, slot: _Slot, stored: int) -> Iterator[Instruction]:
    """Yield a stage's rows. `lead` is its matmul or collective, and `stored` the output bytes it writes."""
    name, shapes = "", ""
    source = max(stage.shares, key=stage.shares.__getitem__, default=None)
    if lead is not None:
        name, source = f"%{lead.op}.{stage.position}", lead.source
        shapes = ", ".join(str(x.type) for x in lead.operands[:4])
    shares = {at: share for at, share in stage.shares.items() if share and not (name and at == source)}
    shares, source = shares or {source: 1.0}, _known(source)
    times = f" ({stage.runs} times)" if stage.runs != 1 else ""
    if duration := slot.busy["dma"]:
        moved = round(stage.dma * stage.runs)
        written = min(moved, round(stage.spilled * stage.runs / 2) + stored)
        operands = f"{moved} bytes, {stage.transfers * stage.runs} short transfers{times}"
        yield Instruction(
            "dma", slot.start, duration, "DMA", source, operands, 0, moved - written, written, name
        )
    if stage.collective:
        op, nbytes, ranks, _ = stage.collective
        operands = f"{nbytes} bytes among {ranks} ranks{times}"
        begin, duration = slot.begin("collectives", 1), slot.busy["collectives"]
        yield Instruction("collectives", begin, duration, op.upper(), source, operands, hlo_name=name)
    if duration := slot.busy["tensor"]:
        opcode, flops = "MATMUL" if stage.flops else "TRANSPOSE", stage.flops * stage.runs
        yield Instruction(
            "tensor",
            slot.begin("tensor", 1 / 3),
            duration,
            opcode,
            source,
            shapes + times,
            flops,
            hlo_name=name,
        )
    total = sum(shares.values())
    for engine, opcode, lateness in _STREAMS:
        begin = slot.begin(engine, lateness)
        for at, share in shares.items() if slot.busy[engine] else ():
            duration = slot.busy[engine] * share / total
            yield Instruction(engine, begin, duration, opcode, _known(at), hlo_name=at.operator if at else "")
            begin += duration


def _kernel_rows(node: Node, start: float, machine: Machine) -> Iterator[Instruction]:
    from localneuron.kernels.node import timeline_of

    for slot in timeline_of(node, machine.instance.chip, machine.lnc_size).slots:
        opcode, core = _OPCODES.get(slot.op, slot.op.upper()), f"core {slot.core}" * (machine.lnc_size > 1)
        moved = (0, slot.nbytes) if slot.is_store else (slot.nbytes, 0)
        begin, source = start + slot.start * 1e9, slot.source or _known(node.source)
        yield Instruction(slot.engine, begin, slot.seconds * 1e9, opcode, source, core, slot.flops, *moved)


def of_neff(neff: Neff, instance_type: InstanceType) -> DeviceProfile:
    compiled, program = neff.compiled, neff.compiled.program
    machine, nodes = Machine(instance_type, compiled.lnc_size), program.graph.nodes
    stages = cost.stages_of(program, machine)
    timing = time_stages(Workload.of(stages), machine)
    busy = (np.column_stack([timing.engines, timing.collectives]) * 1e9).tolist()
    rows: list[Instruction] = []
    start, output_bytes = 0.0, sum(node.type.nbytes for node in program.graph.outputs)
    for stage, elapsed, engines in zip(stages, (timing.elapsed * 1e9).tolist(), busy, strict=True):
        lead = nodes[stage.position] if stage.collective or stage.flops else None
        lanes = dict(zip(("tensor", "vector", "scalar", "dma", "collectives"), engines, strict=True))
        stored = output_bytes if stage is stages[-1] else 0
        if stage.seconds:
            rows += _kernel_rows(nodes[stage.position], start, machine)
        else:
            rows += _rows(stage, lead, _Slot(start, elapsed, lanes), stored)
        start += elapsed

    found = profile(program, machine)
    resting = found.hbm_bytes - found.plan.scratchpad
    tensors = [NeffTensor(p.label or p.name, p.role, str(p.type), p.type.nbytes) for p in program.parameters]
    for index, output in enumerate(program.graph.outputs):
        tensors.append(NeffTensor(f"output{index}", "output", str(output.type), output.type.nbytes))
    return DeviceProfile(
        neff.name,
        compiled.target,
        rows,
        neff=neff.header.uuid.hex(),
        total_ns=start,
        lnc_size=compiled.lnc_size,
        spilled_bytes=found.spilled_bytes,
        tensors=tensors,
        memory=found.hbm_categories,
        scratchpad=[max(nbytes - resting, 0) for nbytes in found.memory_curve],
    )
