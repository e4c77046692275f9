"""Write profiles as folders of Parquet tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from localneuron.errors import InputError
from localneuron.files import atomic_write, make_folder
from localneuron.observe.profiles import tables
from localneuron.observe.profiles.ntff import DeviceProfile
from localneuron.observe.profiles.trace import Trace

_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string(), bool: pa.bool_()}


def _cell(value: Any, type: type) -> Any:
    if value is None:
        return None
    # A file's name may hold bytes that are no UTF-8.
    return value.encode(errors="backslashreplace").decode() if type is str else type(value)


def _write_tables(
    folder: Path, profile: DeviceProfile | None, traces: Sequence[Trace], listed: Mapping[str, DeviceProfile]
) -> None:
    make_folder(folder)
    for group, source in (tables.DEVICE, profile), (tables.SYSTEM, traces), (tables.OTHER, listed):
        for name, table in group.items():
            path = folder / f"{name}.parquet"
            if not (rows := [] if source is None else list(table.rows(source))):
                path.unlink(missing_ok=True)  # That of an earlier profile would pass for this one's.
                continue
            try:
                columns = {
                    field: pa.array([_cell(row[field], type) for row in rows], _TYPES[type])
                    for field, (type, _) in table.fields.items()
                }
            except OverflowError:
                raise InputError("Invalid profile", cause=f"a number in {name} is beyond 64 bits") from None
            with atomic_write(path) as file:
                pq.write_table(pa.table(columns), file)


def write(folder: Path, devices: Mapping[str, DeviceProfile], traces: Sequence[Trace]) -> None:
    """Write a lone device profile's tables in `folder`. Others each get a folder there, of their name."""
    if len(devices) == 1 and not traces:
        return _write_tables(folder, next(iter(devices.values())), [], {})
    _write_tables(folder, None, traces, devices)
    for name, profile in devices.items():
        _write_tables(folder / name, profile, [], {})
