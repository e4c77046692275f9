"""The entries that describe a graph."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from localneuron import events
from localneuron.compiler import cost
from localneuron.compiler.cost.profile import profile
from localneuron.compiler.program import Program, Role
from localneuron.device.artifact import Artifact
from localneuron.errors import BACKWARD, Source
from localneuron.graph import ops
from localneuron.observe.journal.entries import Entry
from localneuron.observe.journal.ranks import collectives_of
from localneuron.targets import releases, stacks
from localneuron.targets.chips import FIXED_CODE_BYTES
from localneuron.targets.instances import INSTANCE_TYPES

_KERNEL = "nki::"  # Starts the operator's name of a call of a kernel.
_MOST_LAYERS = 200
_MOST_ROLES = 16  # Of one type.


@dataclass
class GraphInfo:
    """What is known about a graph beyond its NEFF: its name, and its source lines in this program."""

    name: str
    source: Source | None
    is_lazy: bool = False
    lines: Mapping[Source, Source | None] = field(default_factory=dict)  # Only those that the NEFF has wrong.

    def locate(self, compiled: Source | None) -> Source | None:
        # MLIR gives an operator that has no line the place where it stood in its text.
        return self.lines.get(compiled, compiled) if compiled and compiled.file != "-" else None


known: weakref.WeakKeyDictionary[Artifact, GraphInfo] = weakref.WeakKeyDictionary()


def id_of(artifact: Artifact) -> str:
    return artifact.neff.header.uuid.hex()[:16]


def current_lines(built: events.Built) -> dict[Source, Source | None]:
    """Map a cached NEFF's lines to this program's, since another script may have compiled it."""
    nodes = built.program.graph.nodes
    return {old: nodes[at].source for old, at in (built.positions or {}).items() if nodes[at].source != old}


def _batch(program: Program) -> int | None:
    shapes = (program.parameters[i].type.shape for i in program.indices(Role.INPUT))
    return next((shape[0] for shape in shapes if len(shape) > 1), None)


def _kernel_names(program: Program) -> list[str]:
    operators = (node.source.operator for node in program.graph.nodes if node.source)
    return list(dict.fromkeys(x.removeprefix(_KERNEL) for x in operators if x.startswith(_KERNEL)))


def kernel_times(program: Program, machine: cost.Machine) -> list[Entry]:
    nodes = [node for node in program.graph.walk() if node.attrs.get("call_target_name") == ops.KERNEL]
    if not nodes:
        return []
    from localneuron.observe.journal import kernels  # Most processes never need the kernels' tables.

    return kernels.describe(nodes, machine.instance.chip, machine.lnc_size)


def describe(artifact: Artifact, about: GraphInfo, instances: Sequence[str], in_detail: bool) -> Entry:
    compiled = artifact.compiled
    sources = map(about.locate, {node.source for node in compiled.program.graph.nodes})
    has_backward = any(source and source.module == BACKWARD for source in sources)
    is_retraced = about.is_lazy and has_backward and not stacks.uses_native_torch()
    entry: Entry = {
        "kind": "graph",
        "id": id_of(artifact),
        "name": about.name,
        "source": about.source,
        "is_lazy": about.is_lazy,
        "batch": None if about.is_lazy else _batch(compiled.program),
        "ranks": artifact.ranks,
        "has_backward": has_backward,
        "traced_projections": cost.projections_of(compiled.program) if is_retraced else 0,
        "is_release_named": bool(releases.named()),
        "release": releases.selected().full_name,
        "compiled_by": compiled.release.name,
        "kernels": _kernel_names(compiled.program),
        "flags": list(compiled.flags),
        "flops": compiled.schedule.flops,
        "operators": len(compiled.program.graph.nodes),
        "instructions": compiled.schedule.instructions,
        "host_bytes": 0 if about.is_lazy else compiled.memory.io,
        "instances": {},
        "profile": None,
    }
    entry |= collectives_of(compiled.program.graph) if about.is_lazy else {}
    for name in instances:
        instance = INSTANCE_TYPES[name]
        is_native = instance.chip.runs_neffs_of(compiled.chip)
        machine = cost.Machine(instance, compiled.lnc_size) if is_native else cost.Machine.of(instance)
        if in_detail and name == instances[0]:
            found = profile(compiled.program, machine, about.locate)
            plan, schedule, entry["profile"] = found.plan, found.schedule, found.table(_MOST_LAYERS)
        elif is_native and not compiled.schedule.collectives and compiled.schedule.elapsed:
            plan, schedule = compiled.memory, compiled.schedule
        else:
            plan, schedule = cost.estimate(compiled.program, machine)
        entry["instances"][name] = {
            "device_ms": schedule.seconds * 1e3,
            "hbm_bytes": plan.total + FIXED_CODE_BYTES * machine.lnc_size,
            "scratchpad_bytes": plan.scratchpad,
            "lnc_size": machine.lnc_size,
        }
        if name == instances[0]:
            entry["kernel_times"] = kernel_times(compiled.program, machine)
    return entry


def describe_roles(artifact: Artifact, roles: Mapping[int, str]) -> Entry:
    """Describe the roles of a graph's inputs by tensor type, in the order in which a profile lists them."""
    program, by_type = artifact.compiled.program, dict[str, list[str | None]]()
    for position in program.indices(Role.INPUT):
        by_type.setdefault(str(program.graph.inputs[position].type), []).append(roles.get(position))
    listed = {type: found[:_MOST_ROLES] for type, found in by_type.items()}
    return {"kind": "roles", "graph": id_of(artifact), "by_type": listed}
