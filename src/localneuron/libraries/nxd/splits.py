"""How a tensor is sharded among the tensor-parallel ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.nxd.grid import Refusal, current

differences.Matched(
    "A checkpoint is cut as each weight's attributes say. One that is marked `fused_qkv` gives every rank "
    "its share of the queries, of the keys and of the values.",
    "real library",
)


class Section(NamedTuple):
    """A range of rows that is sharded over all ranks, after it is padded with zeros and replicated."""

    size: int
    padding: int = 0
    copies: int = 1
    are_adjacent: bool = False  # Then ranks hold parts 0, 0, 1, 1, and else 0, 1, 0, 1.


@dataclass(frozen=True)
class Split:
    dim: int
    degree: int
    sections: tuple[Section, ...]
    order: tuple[int, ...] = field(default=(), kw_only=True)  # The part that each rank holds, if not its own.

    @classmethod
    def even(cls, dim: int, degree: int, size: int, stride: int = 1, pad: bool = False) -> "Split":
        """Make a split of `stride` equal sections, as for a fused query, key and value."""
        each = divide(size, stride)
        if not pad:
            divide(each, degree)
        return cls(dim, degree, (Section(each, -each % degree),) * stride)

    @property
    def whole_size(self) -> int:
        return sum(section.size for section in self.sections)

    @property
    def shares(self) -> list[int]:
        """The number of rows that one rank holds of each section."""
        return [(each.size + each.padding) * each.copies // self.degree for each in self.sections]

    def whole_shape(self, shard: Tensor) -> list[int]:
        return [self.whole_size if dim == self.dim else size for dim, size in enumerate(shard.shape)]

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        """Return one rank's shard. It is a view, unless it has padding or several sections."""
        parts = list(self._parts(whole, self.order[rank] if self.order else rank))
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)

    def _parts(self, whole: Tensor, rank: int) -> Iterator[Tensor]:
        blocks = whole.split([section.size for section in self.sections], self.dim)
        for block, section, share in zip(blocks, self.sections, self.shares, strict=True):
            part = rank // section.copies if section.are_adjacent else rank % (self.degree // section.copies)
            start = min(part * share, section.size)
            held = min(share, section.size - start)
            yield block.narrow(self.dim, start, held)
            if held < share:
                yield block.new_zeros(
                    [share - held if d == self.dim else n for d, n in enumerate(block.shape)]
                )

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        """Undo `cut`, dropping the padding and the copies."""
        if self.order:
            shards = [shards[self.order.index(part)] for part in range(self.degree)]
        by_section = zip(*(shard.split(self.shares, self.dim) for shard in shards), strict=True)
        blocks = [
            torch.cat(parts[:: section.copies if section.are_adjacent else 1], self.dim).narrow(
                self.dim, 0, section.size
            )
            for parts, section in zip(by_section, self.sections, strict=True)
        ]
        return blocks[0].contiguous() if len(blocks) == 1 else torch.cat(blocks, self.dim)

    def unpadded(self, gathered: Tensor, dim: int) -> Tensor:
        """Remove the padding from an all-gathered result."""
        if not any(section.padding for section in self.sections):
            return gathered
        if len(self.sections) == 1:
            return gathered.narrow(dim, 0, self.whole_size)
        return Split(dim, self.degree, self.sections).join(gathered.chunk(self.degree, dim))


def divide(numerator: int, denominator: int) -> int:
    if numerator % denominator:
        legal = [str(n) for n in range(1, min(numerator, 128) + 1) if numerator % n == 0]
        raise Refusal(
            f"{numerator} is not divisible by {denominator}",
            cause=f"each of {denominator} ranks takes an equal share",
            fix=f"Use a degree among {', '.join(legal)}, or pad: pad=True on a layer, or pad_model.",
        )
    return numerator // denominator


def set_tensor_model_parallel_attributes(
    tensor: Tensor,
    is_parallel: bool,
    dim: int,
    stride: int = 1,
    num_partitions: int | None = None,
    rank_ordering: Sequence[int] | None = None,
) -> None:
    vars(tensor).update(tensor_model_parallel=is_parallel, partition_dim=dim, partition_stride=stride)
    if rank_ordering is not None:
        vars(tensor)["rank_ordering"] = rank_ordering
    if num_partitions is not None:
        vars(tensor)["num_partitions"] = num_partitions


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    if not hasattr(tensor, "tensor_model_parallel"):
        set_tensor_model_parallel_attributes(tensor, False, -1)


def copy_tensor_model_parallel_attributes(destination_tensor: Tensor, source_tensor: Tensor) -> None:
    vars(destination_tensor).update(vars(source_tensor))


def is_split(tensor: Tensor) -> bool:
    return getattr(tensor, "tensor_model_parallel", False)


def is_expert_parallel(tensor: Tensor) -> bool:
    return getattr(tensor, "expert_model_parallel", False)


def _stride(split: Split) -> int:
    return len(split.sections) if len(set(split.sections)) == 1 else 1


def mark(shard: Tensor, split: Split) -> None:
    set_tensor_model_parallel_attributes(shard, True, split.dim, _stride(split), split.degree)
    vars(shard)["partition"] = split


def split_of(shard: Tensor, degree: int) -> Split | None:
    """Read a shard's split from NxD's attributes, which a program may change after the layer sets them."""
    if not is_split(shard):
        return None
    marks = vars(shard)
    dim = marks["partition_dim"] % shard.dim()
    stride = marks["partition_stride"]
    split = marks.get("partition")
    degree = marks.get("num_partitions", degree)
    if "fused_qkv" in marks:
        queries, keys = (
            marks[f"num_{name}_heads"] * marks["head_dim"] for name in ("attention", "key_value")
        )
        sections = tuple(Section(divide(size, degree) * degree) for size in (queries, keys, keys))
        split = Split(dim, degree, sections)
    elif split is None or (split.dim, _stride(split), split.degree) != (dim, stride, degree):
        split = Split.even(dim, degree, shard.shape[dim] * degree, stride)
    return replace(split, order=tuple(marks.get("rank_ordering") or ()))


def create_local_weight(
    full_weight: Tensor,
    partition_dim: int,
    per_partition_size: int,
    stride: int,
    out_weight: Tensor | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> Tensor:
    size = full_weight.shape[partition_dim]
    split = Split.even(partition_dim, world_size or size // per_partition_size, size, stride)
    shard = split.cut(full_weight.detach(), current().tensor.rank() if rank is None else rank)
    return shard.clone() if out_weight is None else out_weight.detach().copy_(shard)
