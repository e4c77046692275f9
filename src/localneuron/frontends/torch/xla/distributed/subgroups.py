"""`dist.new_group` on the `xla` backend. A group's mesh lists all the groups that run side by side."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import new_group

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch.xla.refusals import DeviceTypeError

Mesh = list[list[int]]

_NO_GRID = differences.Refusal(
    "With the option `spmd`, a group's ranks must be one row or one column of a grid of all ranks.",
    "real library",
    fix='Name all the groups, with pg_options={"xla_pg_options": {"mesh": ...}}.',
    raises=DeviceValueError,
)
_OPTION = differences.Refusal(
    "`dist.new_group` takes only `ranks`, `timeout`, `backend` and `pg_options`.",
    "real library",
    fix="Leave it out.",
    raises=DeviceTypeError,
)


def mesh_for(ranks: list[int], pg_options: Any) -> Mesh:
    """The mesh that is named, or else groups of the same pattern, so that all ranks record one graph."""
    options = pg_options.get("xla_pg_options", {}) if isinstance(pg_options, dict) else {}
    if named := options.get("mesh"):
        if sorted(ranks) not in map(sorted, named):
            raise ValueError(f"The mesh {named} does not hold this group's ranks, {ranks}")
        return named
    size, count = dist.get_world_size(), len(ranks)
    stride = ranks[1] - ranks[0] if count > 1 else 1
    starts = (rank for rank in range(size) if stride > 0 and rank // stride % count == 0)
    mesh = [list(range(start, start + count * stride, stride)) for start in starts]
    is_regular = ranks in mesh and len(mesh) * count == size and not size % (stride * count)
    if options.get("spmd") and not (is_regular and stride in (1, size // count)):
        text = f"Given slice isn't a row or a column of the world. World size: {size}, slice: {ranks}"
        _NO_GRID.refuse(text, cause="torch-xla cannot infer the other groups")
    others = [rank for rank in range(size) if rank not in ranks]
    return mesh if is_regular else [ranks, *(others[at : at + count] for at in range(0, len(others), count))]


def new_xla_process_group(
    ranks: Any = None,
    timeout: timedelta | None = None,
    backend: Any = None,
    pg_options: Any = None,
    **others: Any,
) -> Any:
    for name in others:
        text = f"new_xla_process_group() got an unexpected keyword argument {name!r}"
        _OPTION.refuse(text, cause="importing torch_xla replaces dist.new_group")
    return new_group(ranks, timeout, backend, pg_options, **others)
