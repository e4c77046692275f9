"""The tensor engine: matrix products and transposes."""

import math
from typing import Any

from localneuron import differences
from localneuron.frontends.nki import signatures
from localneuron.frontends.nki.core import accesses, emit
from localneuron.frontends.nki.core.indices import Mask, mgrid
from localneuron.frontends.nki.core.loop_index import concrete
from localneuron.frontends.nki.core.masks import NOTHING, Box, Region, box_of, whole
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import current, refuse
from localneuron.frontends.nki.isa import enums
from localneuron.frontends.nki.language.movement import check_rank
from localneuron.kernels.errors import KernelError, listed
from localneuron.kernels.formats import INTEGERS
from localneuron.kernels.ir import PSUM, TENSOR, VECTOR
from localneuron.targets.chips import PARTITIONS
from localneuron.targets.scratchpads import MOVING_COLUMNS, QUADRANT, STATIONARY_COLUMNS

_MASKED_ROWS = differences.NotBuilt(
    "A mask on a stationary tile with several free dimensions",
    "The result's rows would have gaps. Reshape the tile to two dimensions.",
)


def _columns(tile: Tensor) -> int:
    return math.prod(tile.sizes[1:])


def _operand(value: Any, name: str, api: str) -> Tensor:
    tile = emit.on_chip(value, name, api)
    if api == "nc_matmul":
        emit.require_sbuf(api, **{name: tile})
    return emit.in_sbuf(tile)


def _box(tile: Tensor, mask: Any, api: str) -> Box | None:
    """Return the box that an operand's own mask keeps, and the instruction's too where the axes match."""
    if type(mask) is Mask:
        fitting = (
            tuple(x for x in row if all(x.shape[a : a + 1] == tile.sizes[a : a + 1] for a, _ in x.axes.terms))
            for row in mask.rows
        )
        mask = Mask(tuple(fitting))
    mask = tile.mask if mask is None else mask if tile.mask is None else tile.mask & mask
    region = box_of(mask, tile.sizes, api)
    return None if region is NOTHING else region.box if region else whole(tile.sizes)


def _product(
    api: str, names: tuple[str, str], x: Tensor, y: Tensor, mask: Any, params: tuple, format: str
) -> Tensor:
    if x.sizes[0] != y.sizes[0]:
        emit.same_partitions(api, **dict(zip(names, (x, y), strict=True)))
    if x.format in INTEGERS and y.format in INTEGERS:
        cause = "the tensor engine multiplies floats, so the device may refuse this"
        current().warn_may_refuse(
            f"Both operands of '{api}' are integers", cause=cause, fix="Load them as floats."
        )
    rows = _columns(x)
    emit.at_most(api, names[0], x, 1, rows, STATIONARY_COLUMNS)
    emit.at_most(api, names[1], y, 1, _columns(y), MOVING_COLUMNS)
    trace, shape = current(), (rows, *y.sizes[1:])
    regions: list[Region | None] = [None, None, None]
    if mask is not None or x.mask is not None or y.mask is not None or 0 in shape or not x.sizes[0]:
        left, right = _box(x, mask, api), _box(y, mask, api)
        shared = left and right and (max(left[0][0], right[0][0]), min(left[0][1], right[0][1]))
        if not left or not right or not shared or shared[0] >= shared[1]:
            return emit.produce("matmul", TENSOR, (), (), shape, format, NOTHING, space=PSUM)
        if len(left) > 2 and left[1:] != whole(x.sizes[1:]):
            raise _MASKED_ROWS.error(
                f"{api} is not built for a mask on a stationary tile with several free dimensions",
                cause="the result's rows would have gaps",
                fix="Reshape the tile to two dimensions.",
            )
        result = (left[1] if len(left) == 2 else (0, rows), *right[1:])
        regions = [Region((shared, *left[1:])), Region((shared, *right[1:]))]
        regions.append(None if result == whole(shape) else Region(result))
    srcs = accesses.read(trace, x, regions[0]), accesses.read(trace, y, regions[1])
    return emit.produce("matmul", TENSOR, srcs, params, shape, format, regions[2], space=PSUM)


def _share_of_array(stationary: Tensor, position: Any, size: Any) -> float:
    """Return the share of the systolic array that a matmul uses. Separate array tiles run at once."""
    position, size = tuple(map(concrete, position or ())), tuple(size or ())
    if not position and not size:
        return 1
    rules = {
        "must both be set, each to two numbers": len(position) == len(size) == 2,
        f"must be multiples of {QUADRANT}": not any(value % QUADRANT for value in position + size),
        "must cover the stationary tile": size >= (0, 0)
        and all(a >= b for a, b in zip(size, (stationary.sizes[0], _columns(stationary)), strict=False)),
        "must lie within the array": all(a + b <= PARTITIONS for a, b in zip(position, size, strict=False)),
        "cannot make a 32 by 32 tile on NeuronCore-v2": size != (QUADRANT, QUADRANT)
        or enums.has_gen3_instructions(),
    }
    for rule, holds in rules.items():
        if not holds:
            raise KernelError(
                f"tile_position and tile_size of 'nc_matmul' {rule}",
                cause=f"they are {listed(position)} and {listed(size)}, for "
                f"{emit.described(stationary=stationary)}",
            )
    return int(size[0]) * int(size[1]) / PARTITIONS**2


@signatures.api
def nc_matmul(
    stationary: Any,
    moving: Any,
    *,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    tile_position: Any = (),
    tile_size: Any = (),
    mask: Any = None,
    perf_mode: str | None = None,
) -> Tensor:
    """`stationary.T @ moving`, accumulated in fp32, in PSUM."""
    api, names = "nc_matmul", ("stationary", "moving")
    x, y = _operand(stationary, names[0], api), _operand(moving, names[1], api)
    is_one_zero = bool(is_stationary_onezero or is_moving_onezero or is_transpose)
    if perf_mode:
        return _double_row(x, y, mask)
    params = is_one_zero, _share_of_array(x, tile_position, tile_size)
    format = x.format if is_transpose and enums.has_gen3_instructions() else "f32"
    return _product(api, names, x, y, mask, params, format)


def _double_row(x: Tensor, y: Tensor, mask: Any) -> Tensor:
    enums.require_gen3("perf_mode of 'nc_matmul'")
    if any(len(tile.sizes) != 3 or tile.sizes[1] != 2 or tile.itemsize != 1 for tile in (x, y)):
        raise KernelError(
            f"The double row mode of 'nc_matmul' cannot take ({emit.described(stationary=x, moving=y)})",
            cause="both must be fp8 tiles of shape [K, 2, F]",
        )
    params = False, 0.5
    total = _product("nc_matmul", ("stationary", "moving"), x[:, 0], y[:, 0], mask, params, "f32")
    total += _product("nc_matmul", ("stationary", "moving"), x[:, 1], y[:, 1], mask, params, "f32")
    return total


def _refuse_if_allocated(api: str) -> None:
    if current().direct:
        refuse(
            f"calling {api} with TensorEngine is not allowed in allocated kernels",
            cause="the compiler would have to allocate an identity matrix for the transpose",
            fix="Call nisa.nc_matmul with an identity tile of your own, or pass engine=nisa.vector_engine.",
        )


def _transposed(api: str, name: str, x: Tensor, mask: Any, dtype: Any, engine: str) -> Tensor:
    limit = QUADRANT if engine == VECTOR else PARTITIONS
    emit.at_most(api, name, x, 0, x.sizes[0], limit)
    emit.at_most(api, name, x, 1, _columns(x), limit)
    if engine == TENSOR:
        _refuse_if_allocated(f"{api}()")
        x = emit.in_sbuf(x)
    if len(x.sizes) > 2 and mask is not None:
        x = x.reshape(x.sizes[0], -1)
    shape, region = (_columns(x), x.sizes[0]), box_of(mask, x.sizes, api)
    srcs = () if region is NOTHING else (accesses.read(current(), x, region),)
    turned = Region(region.box[::-1]) if region and region is not NOTHING else region
    space = PSUM if engine == TENSOR else emit.ANYWHERE
    return emit.produce("transpose", engine, srcs, (), shape, x.format, turned, dtype=dtype, space=space)


@signatures.api
def nc_transpose(
    data: Any, *, mask: Any = None, dtype: Any = None, engine: Any = enums.engine.unknown
) -> Tensor:
    """Swap a tile's partitions with its free dimensions, taken as one."""
    x = emit.on_chip(data, "data", "nc_transpose")
    is_small = max(x.sizes[0], _columns(x)) <= QUADRANT and not current().direct
    chosen = enums.engine_of(engine, "nc_transpose", VECTOR if is_small else TENSOR, TENSOR, VECTOR)
    return _transposed("nc_transpose", "data", x, mask, dtype, chosen)


@signatures.api
def transpose(x: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    """The transpose of a 2-D tile."""
    x = emit.on_chip(x, "x", "transpose")
    check_rank("transpose", "x", x, 2)
    return _transposed("transpose", "x", x, mask, dtype, VECTOR if max(x.sizes) <= QUADRANT else TENSOR)


@signatures.api
def matmul(x: Any, y: Any, *, transpose_x: bool = False, mask: Any = None) -> Tensor:
    """`x @ y`, or with `transpose_x` `x.T @ y`, which saves a transpose."""
    x, y = _operand(x, "x", "matmul"), _operand(y, "y", "matmul")
    if not transpose_x:
        _refuse_if_allocated("matmul() without transpose_x=True")
        if _columns(x) != y.sizes[0]:
            raise KernelError(
                f"Contraction dimensions of parameters ({emit.described(x=x, y=y)}) of 'matmul' do not match",
                cause="the free dimension of x must be as long as the partition dimension of y",
                fix="If x is transposed already, pass transpose_x=True.",
            )
        own, region = x.mask, box_of(x.mask, x.sizes, "matmul")
        x = emit.in_sbuf(_transposed("matmul", "x", x, own, None, TENSOR))
        if region is not None:
            x.mask = region is not NOTHING and _mask_of(region.box[::-1], x.sizes)
    return _product("matmul", ("x", "y"), x, y, mask, (False, 1), "f32")


def _mask_of(box: Box, shape: tuple[int, ...]) -> Mask:
    rows, columns = mgrid[0 : shape[0], 0 : shape[1]]
    return (rows >= box[0][0]) & (rows < box[0][1]) & (columns >= box[1][0]) & (columns < box[1][1])
