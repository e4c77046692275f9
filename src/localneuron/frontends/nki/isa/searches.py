"""The instructions that gather, and those that find a partition's eight largest elements."""

from typing import Any

from localneuron.frontends.nki import signatures
from localneuron.frontends.nki.core import accesses, dtypes, emit
from localneuron.frontends.nki.core.masks import NOTHING, box_of, rows_of
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import current, refuse
from localneuron.frontends.nki.isa.arithmetic import by_row
from localneuron.frontends.nki.language.movement import check_rank
from localneuron.kernels.errors import KernelError
from localneuron.kernels.ir import GPSIMD, VECTOR
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.scratchpads import GPSIMD_CORES

_GROUP = PARTITIONS // GPSIMD_CORES
_MOST_INDICES = 4096
_MOST_SEARCHED = 16384


def _require(api: str, rules: dict[str, bool], **tiles: Any) -> None:
    for rule, holds in rules.items():
        if not holds:
            types = ", ".join(str(tile.dtype) for tile in tiles.values() if type(tile) is Tensor)
            raise KernelError(f"In '{api}', {rule}", cause=f"it has {emit.described(**tiles)}, of {types}")


@signatures.api
def gather_flattened(data: Any, indices: Any, *, mask: Any = None, dtype: Any = None) -> Tensor:
    """In each partition, the elements of `data` at `indices`, counted through its free dimensions."""
    api, trace = "gather_flattened", current()
    x, indices = (
        emit.in_sbuf(emit.on_chip(v, name, api)) for name, v in (("data", data), ("indices", indices))
    )
    emit.same_partitions(api, data=x, indices=indices)
    check_rank(api, "data", x, 4)
    check_rank(api, "indices", indices, 4)
    if indices.format != "ui32":
        refuse(
            f"In '{api}', indices must be uint32", cause=f"they are {indices.dtype}", fix="Cast them first."
        )
    region, srcs = box_of(mask, indices.sizes, api), []
    if region is not NOTHING:
        srcs = [accesses.read(trace, x, rows_of(region, x.sizes)), accesses.read(trace, indices, region)]
    return emit.produce("gather", GPSIMD, srcs, (), indices.sizes, x.format, region, dtype=dtype)


@signatures.closed_api
def local_gather(
    src_buffer: Any,
    index: Any,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    *,
    mask: Any = None,
) -> Tensor:
    """Gather runs of elements. Each 16 partitions share their indices, which are read column by column."""
    api, trace, width = "local_gather", current(), int(num_elem_per_idx)
    x, index = (
        emit.in_sbuf(emit.on_chip(v, name, api)) for name, v in (("src_buffer", src_buffer), ("index", index))
    )
    emit.same_partitions(api, src_buffer=x, index=index)
    most = index.size // index.sizes[0] * _GROUP
    count = int(num_valid_indices or most)
    rules = {
        f"the number of partitions must be a multiple of {_GROUP}": x.sizes[0] % _GROUP == 0,
        "index must be uint16": index.format == "ui16",
        "num_elem_per_idx must be one of 1, 2, 4, 8, 16 and 32": width in (1, 2, 4, 8, 16, 32),
        f"each core takes at most {min(most, _MOST_INDICES)} indices": 0 < count <= min(most, _MOST_INDICES),
    }
    _require(api, rules, src_buffer=x, index=index)
    shape = ((*index.sizes, _GROUP) if count == most else (x.sizes[0], count)) + (width,) * (width > 1)
    region, srcs = box_of(mask, x.sizes, api), []
    if region is not NOTHING:
        srcs = [accesses.read(trace, tile, rows_of(region, tile.sizes)) for tile in (x, index)]
    return emit.produce(api, GPSIMD, srcs, (width, count), shape, x.format, rows_of(region, shape))


def _searched(api: str, name: str, data: Any, vals: Any = None, fewest: int = 8) -> tuple[Tensor, Any]:
    x = emit.on_chip(data, name, api)
    vals = None if vals is None else emit.on_chip(vals, "vals", api)
    check_rank(api, name, x, 5)
    if vals is not None:
        check_rank(api, "vals", vals, 3)
    emit.same_partitions(api, **{name: x, "vals": vals})
    rules = {
        f"{name} must have between {fewest} and {_MOST_SEARCHED} elements per partition": (
            fewest <= x.size // x.sizes[0] <= _MOST_SEARCHED
        ),
        "vals must have exactly 8 elements per partition": vals is None or vals.size == 8 * vals.sizes[0],
    }
    _require(api, rules, **{name: x, "vals": vals})
    return x, vals


@signatures.api
def max8(*, src: Any, mask: Any = None, dtype: Any = None) -> Tensor:
    """Each partition's eight largest elements, in descending order."""
    x, _ = _searched("max8", "src", src)
    return by_row("max8", x, 8, x.format, mask, dtype)


@signatures.api
def nc_find_index8(*, data: Any, vals: Any, mask: Any = None, dtype: Any = None) -> Tensor:
    """Where each of eight values first occurs in its partition."""
    x, vals = _searched("nc_find_index8", "data", data, vals)
    is_legal = dtype is None or dtypes.name_of(dtype) in ("ui16", "ui32")
    _require("nc_find_index8", {"dtype must be uint16 or uint32": is_legal}, data=x)
    return by_row("find_index8", x, 8, "ui32", mask, dtype, (vals,))


@signatures.api
def nc_match_replace8(
    *, data: Any, vals: Any, imm: float, dst_idx: Any = None, mask: Any = None, dtype: Any = None
) -> Tensor:
    """`data` with the first occurrence of each of eight values replaced. `dst_idx` takes their positions."""
    api, trace = "nc_match_replace8", current()
    x, vals = _searched(api, "data", data, vals, fewest=1)
    region, srcs, also = box_of(mask, x.sizes, api), [], []
    if dst_idx is not None:
        dst_idx = emit.on_chip(dst_idx, "dst_idx", api)
        _require(
            api, {"dst_idx must have the size of vals": dst_idx.size == vals.size}, vals=vals, dst_idx=dst_idx
        )
    if region is not NOTHING:
        srcs = [
            accesses.read(trace, x, region),
            accesses.read(trace, vals, rows_of(region, vals.sizes)),
            float(dtypes.immediate(imm)),
        ]
        also = [] if dst_idx is None else [accesses.written(trace, dst_idx, rows_of(region, dst_idx.sizes))]
    return emit.produce("match_replace8", VECTOR, srcs, (), x.sizes, x.format, region, dtype=dtype, also=also)
