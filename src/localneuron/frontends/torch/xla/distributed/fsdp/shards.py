"""A rank's part of some parameters, and the whole that is gathered from the parts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.tensor import read, write
from localneuron.frontends.torch.xla.distributed import collectives
from localneuron.frontends.torch.xla.world import Groups


class Layout(NamedTuple):
    groups: Groups
    rank: int
    size: int
    multiple: int  # Of a shard's elements.
    compute_dtype: torch.dtype | None
    reduces_in_fp32: bool


class Place(NamedTuple):
    owner: nn.Module
    name: str
    path: str  # Below the wrapped module.


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, layout: Layout) -> Tensor:
        ctx.layout, ctx.dtype = layout, part.dtype
        return _gathered(part, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layout = ctx.layout
        grad = grad.float() if layout.reduces_in_fp32 else grad
        part = collectives.reduce_scatter("sum", grad, 1 / layout.size, 0, layout.size, layout.groups)
        return part.to(ctx.dtype), None


def _gathered(part: Tensor, layout: Layout) -> Tensor:
    return collectives.all_gather(part.to(layout.compute_dtype or part.dtype), groups=layout.groups)


class Shard:
    """Of one parameter, or of several laid end to end. Each parameter may sit in several places."""

    def __init__(
        self, members: Sequence[tuple[Tensor, list[Place]]], layout: Layout, keeps_rows: bool
    ) -> None:
        self.members = [(parameter.shape, places) for parameter, places in members]
        self._layout, first = layout, members[0][0]
        # On the CPU, so that the device never holds the whole.
        whole = torch.cat([parameter.detach().cpu().flatten() for parameter, _ in members])
        whole = whole.view(first.shape) if keeps_rows and first.dim() else whole
        missing = -len(whole) % (layout.size * (1 if keeps_rows else layout.multiple))
        part = torch.cat([whole, whole.new_zeros(missing, *whole.shape[1:])]).chunk(layout.size)[layout.rank]
        self.parameter = nn.Parameter(part.to(private.DEVICE), first.requires_grad)

    def gather(self) -> Tensor:
        return _Gather.apply(self.parameter, self._layout)

    def gather_again(self, whole: Tensor) -> None:
        """What the backward pass saved are views of `whole`, so nothing needs its first value any more."""
        write(whole, read(_gathered(self.parameter.detach(), self._layout)))

    def views(self, whole: Tensor) -> Iterator[tuple[Place, Tensor]]:
        sizes = [shape.numel() for shape, _ in self.members]
        parts = whole.flatten().split([*sizes, whole.numel() - sum(sizes)])
        for (shape, places), part in zip(self.members, parts, strict=False):
            view = part.view(shape)
            yield from ((place, view) for place in places)
