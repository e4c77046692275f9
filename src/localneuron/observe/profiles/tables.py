"""A profile as the tables of Neuron Explorer's schema. Only the fields that a prediction can fill are here.

To add a table, write a generator of rows under `@_table`. The decorator takes its fields
as `name=(type, description)`, and the generator's docstring describes the table.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from localneuron import differences
from localneuron.observe.profiles import summary
from localneuron.observe.profiles.ntff import DeviceProfile, Instruction
from localneuron.observe.profiles.trace import HARDWARE, NO_CORE, Trace
from localneuron.targets import releases
from localneuron.targets.chips import PARTITIONS, TARGETS

differences.NotBuilt(
    "Neuron Explorer's tables of semaphores, throttling, dependencies, SBUF and PSUM use, and the compiler's "
    "own levels; its upload page, HTTP API and CSV export",
    "Absent. Only what a prediction can fill is written, to local files. `--show-profile-schema` lists it.",
)

SCHEMA_VERSION = "7.4.0"  # That of which these tables are a part.
_ENGINES = {"tensor": "Tensor", "vector": "Vector", "scalar": "Scalar", "gpsimd": "GpSimd", "sync": "Sync"}

Row = dict[str, Any]
Field = tuple[type, str]
_Rows = TypeVar("_Rows", bound=Callable[..., Iterator[Row]])


class Table(NamedTuple):
    description: str
    fields: dict[str, Field]
    rows: Callable[..., Iterator[Row]]


DEVICE: dict[str, Table] = {}  # Their rows come from one `DeviceProfile`,
SYSTEM: dict[str, Table] = {}  # these from the traces of all processes,
OTHER: dict[str, Table] = {}  # and these from neither.


def _table(among: dict[str, Table], table: str, /, **fields: Field) -> Callable[[_Rows], _Rows]:
    def register(rows: _Rows) -> _Rows:
        among[table] = Table(rows.__doc__ or "", fields, rows)
        return rows

    return register


_TIMES: dict[str, Field] = {
    "start_ts": (int, "When it starts, in nanoseconds."),
    "end_ts": (int, "When it ends, in nanoseconds."),
    "duration_ns": (int, "How long it takes."),
}
_ID, _ENGINE = (int, "The row's number."), (str, "The engine, such as Tensor.")
_PCORE = int, "The physical core, within the logical one."
_OPCODE, _INSTANCE = (str, "The kind of instruction."), (str, "The instance's id.")
_READ, _WRITTEN = (int, "Bytes read from HBM."), (int, "Bytes written to HBM.")
_PID, _SAMPLED = (int, "The process."), (int, "When it was sampled, in nanoseconds since 1970.")


def _times(start: float, end: float) -> Row:
    return {"start_ts": round(start), "end_ts": round(end), "duration_ns": round(end) - round(start)}


def _timed(profile: DeviceProfile, *engines: str) -> Iterator[tuple[Instruction, Row]]:
    """Yield the engines' instructions in order, each with the fields that all timelines have."""
    rows = sorted((row for row in profile.instructions if row.engine in engines), key=lambda row: row.start)
    for number, row in enumerate(rows):
        place = {"id": number, "pcore_idx": int(row.operands == "core 1")}
        yield row, _times(row.start, row.start + row.duration) | place


@_table(
    DEVICE,
    "Instruction",
    **_TIMES,
    id=_ID,
    engine=_ENGINE,
    pcore_idx=_PCORE,
    opcode=_OPCODE,
    operands=(str, "The operands' types."),
    hlo_name=(str, "The operator in the graph."),
    layer=(str, "The module that it belongs to."),
    nki_source_location=(str, "The file and line, of a kernel or of a model."),
    raw_flops=(int, "The operations of a matmul."),
    hbm_read_bytes=_READ,
    hbm_write_bytes=_WRITTEN,
)
def _instructions(profile: DeviceProfile) -> Iterator[Row]:
    """A kernel's instruction, or a compute engine's share of a fused stage."""
    for row, shared in _timed(profile, *_ENGINES):
        yield shared | {
            "engine": _ENGINES[row.engine],
            "opcode": row.opcode,
            "operands": row.operands,
            "hlo_name": row.hlo_name,
            "layer": row.source and row.source.module,
            "nki_source_location": row.source and f"{row.source.file}:{row.source.line}",
            "raw_flops": row.flops,
            "hbm_read_bytes": row.read_bytes,
            "hbm_write_bytes": row.write_bytes,
        }


_DMA: dict[str, Field] = {
    **_TIMES,
    "id": _ID,
    "pcore_idx": _PCORE,
    "read_bytes": _READ,
    "write_bytes": _WRITTEN,
    "transfer_bytes": (int, "Both together."),
    "throughput": (float, "Bytes per second."),
}


@_table(DEVICE, "DmaPacketAggregated", **_DMA)
@_table(DEVICE, "DmaPacket", **_DMA)
def _transfers(profile: DeviceProfile) -> Iterator[Row]:
    """A kernel's DMA transfer, or all those of a fused stage."""
    for row, shared in _timed(profile, "dma"):
        moved = row.read_bytes + row.write_bytes
        sizes = {"read_bytes": row.read_bytes, "write_bytes": row.write_bytes, "transfer_bytes": moved}
        yield shared | sizes | {"throughput": moved * 1e9 / row.duration if row.duration else None}


@_table(DEVICE, "CcOp", **_TIMES, op_id=_ID, operation=(str, "The collective, such as AllReduce."))
def _collectives(profile: DeviceProfile) -> Iterator[Row]:
    """A collective."""
    for row, shared in _timed(profile, "collectives"):
        yield shared | {"op_id": shared["id"], "operation": row.opcode.title().replace("_", "")}


@_table(DEVICE, "ActiveTime", **_TIMES, engine=(str, "The engine, such as tensor."))
def _active_times(profile: DeviceProfile) -> Iterator[Row]:
    """A span in which an engine works without a pause."""
    for engine in (*_ENGINES, "dma", "collectives"):
        for span in summary.active_spans(row for row in profile.instructions if row.engine == engine):
            yield _times(*span) | {"engine": engine}


@_table(
    DEVICE,
    "OpcodeSummary",
    engine=_ENGINE,
    opcode=_OPCODE,
    instruction_count=(int, "Its instructions."),
    instruction_time_ns=(int, "The sum of their durations."),
    active_time_ns=(int, "The time in which at least one runs."),
    active_time_percent=(float, "That as a share of the whole, from 0 to 1."),
)
def _opcodes(profile: DeviceProfile) -> Iterator[Row]:
    """The totals of one opcode on one engine."""
    grouped, whole = defaultdict(list), profile.duration or 1
    for row, _ in _timed(profile, *_ENGINES):
        grouped[_ENGINES[row.engine], row.opcode].append(row)
    for (engine, opcode), rows in grouped.items():
        yield {
            "engine": engine,
            "opcode": opcode,
            "instruction_count": len(rows),
            "instruction_time_ns": round(sum(row.duration for row in rows)),
            "active_time_ns": round(active := summary.active_ns(rows)),
            "active_time_percent": active / whole,
        }


_RENAMED = {"cc_op_instruction_count": "cc_op_count", "dma_instruction_count": "dma_transfer_count"}
_IN_OTHER_TABLES = ("model_name", "figures", "nd_idx", "nc_idx", "bottleneck")


@_table(
    DEVICE,
    "Summary",
    **{
        _RENAMED.get(name, name): (type(value), summary.meaning_of(name))
        for name, value in summary.summarise(DeviceProfile("", "trn1", [])).items()
        if name not in _IN_OTHER_TABLES
    },
)
def _summary(profile: DeviceProfile) -> Iterator[Row]:
    """The totals of the profile."""
    yield {_RENAMED.get(name, name): value for name, value in summary.summarise(profile).items()}


@_table(
    DEVICE,
    "Metadata",
    profile_schema_version=(str, "The schema of which these tables are a part."),
    is_simulation=(bool, "True: every figure of the device is predicted."),
    profile_name=(str, "The NEFF's name."),
    instance_type=(str, "The target that it was compiled for."),
    neuron_device_idx=(int, "The device."),
    neuroncore_idx=(int, "The core within it."),
    num_physical_cores=(int, "Those in the logical core."),
    first_hw_timestamp=(int, "The start, in nanoseconds."),
    last_hw_timestamp=(int, "The end, in nanoseconds."),
    hbm_ddr_bandwidth=(float, "Of the logical core, in bytes per second."),
    tensor_engine_num_rows=(int, "Of its array."),
    tensor_engine_num_cols=(int, "Of its array."),
    **{f"{engine}_engine_clock_freq": (float, "In GHz.") for engine in ("tensor", "vector", "scalar")},
    explorer_version=(str, "Of the tools that wrote the tables."),
)
def _metadata(profile: DeviceProfile) -> Iterator[Row]:
    """The core that the profile is of."""
    engines = TARGETS[profile.target].engines
    yield {
        "profile_schema_version": SCHEMA_VERSION,
        "is_simulation": True,
        "profile_name": profile.name,
        "instance_type": profile.target,
        "neuron_device_idx": profile.device,
        "neuroncore_idx": profile.nc,
        "num_physical_cores": profile.lnc_size,
        "first_hw_timestamp": 0,
        "last_hw_timestamp": round(profile.duration),
        "hbm_ddr_bandwidth": engines.hbm_bytes_per_second * profile.lnc_size,
        "tensor_engine_num_rows": PARTITIONS,
        "tensor_engine_num_cols": PARTITIONS,
        "tensor_engine_clock_freq": engines.tensor_hz / 1e9,
        "vector_engine_clock_freq": engines.vector_hz / 1e9,
        "scalar_engine_clock_freq": engines.scalar_hz / 1e9,
        "explorer_version": releases.selected().tools + releases.MARK,
    }


@_table(
    DEVICE,
    "NeffHeader",
    network_name=(str, "The NEFF's name."),
    uuid=(str, "Its id."),
    pcore_count_per_lnc=(int, "The logical core size that it was compiled for."),
)
def _header(profile: DeviceProfile) -> Iterator[Row]:
    """The NEFF that the profile is of."""
    if profile.neff:
        yield {"network_name": profile.name, "uuid": profile.neff, "pcore_count_per_lnc": profile.lnc_size}


@_table(
    DEVICE,
    "TensorInfo",
    variable_name=(str, "The tensor's name."),
    type=(str, "Its role, such as input."),
    shape=(str, "Its element type and shape."),
    size=(int, "Its bytes."),
)
def _tensors(profile: DeviceProfile) -> Iterator[Row]:
    """An input, a weight or an output."""
    for name, role, type, nbytes in profile.tensors:
        yield {"variable_name": name, "type": role, "shape": type, "size": nbytes}


@_table(DEVICE, "HbmUsageSummaryByType", usage_type=(str, "What it holds."), usage_bytes=(int, "Its bytes."))
def _memory(profile: DeviceProfile) -> Iterator[Row]:
    """One category of device memory."""
    yield from ({"usage_type": name, "usage_bytes": size} for name, size in profile.memory.items())


@_table(DEVICE, "Error", description=(str, "The runtime's status."))
def _errors(profile: DeviceProfile) -> Iterator[Row]:
    """The error that the execution ended with."""
    if profile.error:
        yield {"description": profile.error}


@_table(
    SYSTEM,
    "SystemProfileEvents",
    id=_ID,
    name=(str, "The call or event, such as nrt_execute."),
    **_TIMES,
    trace_event_source=(str, "neuron_hw, whose durations are predicted, or neuron_rt or framework."),
    instance_id=_INSTANCE,
    process_id=_PID,
    thread_id=(int, "The thread."),
    nc_idx=(int, "The core on the instance."),
    worker_gid=(int, "The process's rank."),
    extra_attributes_json=(str, "The event's other details."),
)
def _events(traces: Sequence[Trace]) -> Iterator[Row]:
    """A call to the runtime, an execution on a core, or a block that the framework named."""
    numbers = itertools.count()
    for trace in traces:
        for event in trace.events:
            layer = "neuron_hw" if event.type in HARDWARE else "neuron_rt"
            yield _times(event.timestamp, event.timestamp + event.duration) | {
                "id": next(numbers),
                "name": event.name,
                "trace_event_source": "framework" if event.type == "framework" else layer,
                "instance_id": trace.instance_id,
                "process_id": trace.pid,
                "thread_id": event.thread,
                "nc_idx": None if event.core == NO_CORE else event.core,
                "worker_gid": trace.rank,
                "extra_attributes_json": json.dumps(
                    {**event.details, **({"size": event.size} if event.size else {})}
                ),
            }


@_table(
    SYSTEM,
    "CpuUsage",
    timestamp=_SAMPLED,
    util_percent=(float, "Measured on this host, from 0 to 100."),
    cpu_id=(str, "The CPU."),
    instance_id=_INSTANCE,
)
def _cpus(traces: Sequence[Trace]) -> Iterator[Row]:
    """A sample of one CPU's load."""
    for trace in traces:
        for time, shares in trace.cpu:
            for cpu, share in enumerate(shares):
                yield {
                    "timestamp": time,
                    "util_percent": share,
                    "cpu_id": str(cpu),
                    "instance_id": trace.instance_id,
                }


@_table(
    SYSTEM,
    "HostMemUsage",
    timestamp=_SAMPLED,
    used_bytes=(int, "Measured on this host."),
    used_percent=(float, "From 0 to 100."),
    instance_id=_INSTANCE,
)
def _host_memory(traces: Sequence[Trace]) -> Iterator[Row]:
    """A sample of the host's memory."""
    for trace in traces:
        for time, used, share in trace.memory:
            yield {
                "timestamp": time,
                "used_bytes": used,
                "used_percent": share,
                "instance_id": trace.instance_id,
            }


@_table(
    OTHER,
    "DeviceProfileList",
    device_profile_name=(str, "The folder of its tables."),
    nc_id=(int, "The core on the instance."),
)
def _device_profiles(profiles: dict[str, DeviceProfile]) -> Iterator[Row]:
    """One of several device profiles."""
    for name, profile in profiles.items():
        per_device = TARGETS[profile.target].physical_cores // profile.lnc_size
        yield {"device_profile_name": name, "nc_id": profile.device * per_device + profile.nc}


_OPENAPI_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean"}


@_table(
    OTHER,
    "SchemaFields",
    table_name=(str, "The table."),
    table_description=(str, "What one of its rows is."),
    field_name=(str, "The field."),
    field_description=(str, "What it holds."),
    field_type=(str, "Its type in OpenAPI."),
)
def _fields(_: object) -> Iterator[Row]:
    """A field of a table."""
    for name, table in (DEVICE | SYSTEM | OTHER).items():
        for field, (type, description) in table.fields.items():
            about = {
                "field_name": field,
                "field_description": description,
                "field_type": _OPENAPI_TYPES[type],
            }
            yield {"table_name": name, "table_description": table.description} | about


def schema() -> dict[str, Any]:
    """Describe the tables as an OpenAPI document."""
    schemas: dict[str, Any] = {}
    for row in _fields(None):
        table = {"type": "object", "description": row["table_description"], "properties": {}}
        field = {"type": row["field_type"], "description": row["field_description"]}
        schemas.setdefault(row["table_name"], table)["properties"][row["field_name"]] = field
    info = {"title": "The tables of a profile that localneuron predicts", "version": SCHEMA_VERSION}
    return {"openapi": "3.0.0", "info": info, "paths": {}, "components": {"schemas": schemas}}
