"""Moving data between HBM and the chip."""

from typing import Any

from localneuron.frontends.nki import signatures
from localneuron.frontends.nki.core import accesses, assignment, emit
from localneuron.frontends.nki.core.masks import NOTHING, Region, box_of, region_of
from localneuron.frontends.nki.core.tensors import Tensor
from localneuron.frontends.nki.core.trace import current, refuse
from localneuron.frontends.nki.signatures import operator_name
from localneuron.kernels.errors import KernelError, listed
from localneuron.kernels.ir import DMA, FREE, SBUF
from localneuron.targets.chips import PARTITIONS

SKIP = 1  # `oob_mode.skip`.


def loaded(src: Tensor, region: Region | None, dtype: Any, skips: bool = False) -> Tensor:
    if src.sizes[0] > PARTITIONS:
        raise KernelError(
            f"Size of partition dimension {src.sizes[0]} exceeds architecture limitation of {PARTITIONS}.",
            cause=f"the number of partitions {src.sizes[0]} exceed architecture limitation of {PARTITIONS}: "
            f"a tile's first dimension lies across them, and this one would have shape {listed(src.sizes)}",
            fix="Load it in a loop, nl.tile_size.pmax rows at a time.",
        )
    srcs = () if region is NOTHING else (accesses.read(current(), src, region),)
    return emit.produce("dma", DMA, srcs, (skips,), src.sizes, src.format, region, dtype=dtype, space=SBUF)


def permuted(src: Tensor, order: tuple[int, ...], mask: Any, dtype: Any) -> Tensor:
    """Emit a transposing DMA. The mask is in the axes of `src`."""
    if src.gathers:
        cause = "the device may take them only in a plain load"
        fix = "Load the rows, then transpose them."
        current().warn_may_refuse("A transposing load has indirect indices", cause=cause, fix=fix)
    region = region_of(mask, src.sizes)
    if region and region is not NOTHING:
        keep = region.keep and tuple(
            tuple((const, tuple(steps[a] for a in order)) for const, steps in row) for row in region.keep
        )
        region = Region(tuple(region.box[a] for a in order), keep)
    return loaded(src.with_axes(tuple(src.sizes[a] for a in order), order), region, dtype)


@signatures.api
def load(src: Any, *, mask: Any = None, dtype: Any = None, mode: Any = None) -> Tensor:
    """A tile in SBUF with the values of a tensor in HBM."""
    src = emit.in_hbm(src, "src", "load").at_least_2d()
    return loaded(src, region_of(mask, src.sizes), dtype, mode == SKIP)


def check_rank(api: str, name: str, tile: Tensor, most: int) -> None:
    if len(tile.sizes) > most:
        raise KernelError(
            f"parameter '{name}{listed(tile.sizes)}' of '{api}' exceed max supported number of dimensions of "
            f"{most}.",
            cause=f"it has {len(tile.sizes)}",
            fix="Index or reshape the other dimensions away.",
        )


@signatures.api
def load_transpose2d(src: Any, *, mask: Any = None, dtype: Any = None) -> Tensor:
    """A tile in SBUF with the transpose of a matrix in HBM."""
    src = emit.in_hbm(src, "src", "load_transpose2d").at_least_2d()
    if len(src.sizes) > 2 and len(kept := [size for size in src.sizes if size > 1]) == 2:
        src = src.reshape(kept)
    check_rank("load_transpose2d", "src", src, 2)
    return permuted(src, (1, 0), mask, dtype)


@signatures.api
def store(dst: Any, value: Any, *, mask: Any = None, mode: Any = None) -> None:
    """Write a tile, or a number, to a tensor in HBM."""
    dst, value = emit.in_hbm(dst, "dst", "store"), emit.tile_or_number(value, "value", "store")
    assignment.transfer(dst, value, mask, "store", mode == SKIP)


@signatures.api
def atomic_rmw(dst: Any, value: Any, op: Any, *, mask: Any = None) -> None:
    """Add to a tensor in HBM. Rows that are named twice get both additions."""
    dst, value = emit.in_hbm(dst, "dst", "atomic_rmw"), emit.tile_or_number(value, "value", "atomic_rmw")
    if not dst.gathers:
        refuse(
            "atomic_rmw `dst` only supports indirect dynamic indexing currently",
            cause="its subscript holds no tile of indices",
            fix="Subscript it with a tile, such as one from nisa.iota, or load, add and store.",
        )
    assignment.transfer(
        dst, value, mask, "atomic_rmw", combine=operator_name(op, ["add"], "op", "atomic_rmw")
    )


@signatures.api
def device_print(prefix: str, x: Any, *, mask: Any = None) -> None:
    """Print a tensor. Only simulation does."""
    trace = current()
    x = x if type(x) is Tensor else emit.tile_or_number(x, "x", "device_print")
    region = box_of(mask, x.sizes if type(x) is Tensor else (1, 1), "device_print")
    if not trace.is_simulated:
        trace.warn_may_refuse(
            "device_print prints nothing on the device", cause="it works only in simulation"
        )
    elif region is not NOTHING:
        for part in x if type(x) is Tensor and x.blocks else [x]:
            if type(part) is Tensor and part.blocks:
                device_print(prefix, part)
            else:
                shown = accesses.read(trace, part, region) if type(part) is Tensor else part
                emit.perform("print", FREE, (), [shown], (str(prefix),))
