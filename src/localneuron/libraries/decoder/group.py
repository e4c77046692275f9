"""The cores that share a model, as one of them sees it: its collectives, and their derivatives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy import recording
from localneuron.frontends.torch.lazy.tensor import cell, is_lazy, read, wrap
from localneuron.graph import collectives, rewrite
from localneuron.graph.ir import Node

_SEQUENCE = 1  # The dimension of [batch, tokens, width].

Step = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    """One step on the way forward, and another on the way back."""

    @staticmethod
    def forward(context: Any, x: Tensor, forward: Step, backward: Step) -> Tensor:
        context.step = backward
        return forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.step(gradient), None, None


def _recorded(node: Node) -> Tensor:
    rewrite.attribute_to(recording.source_of(f"xla::{node.op}"), [node])
    return wrap(node)


@dataclass(frozen=True)
class Group:
    size: int = 1
    rank: int = 0
    splits_sequence: bool = False  # Between its layers, each core holds only its share of the tokens.

    def all_reduce(self, x: Tensor, combiner: str = "add") -> Tensor:
        return x if self.size == 1 else _recorded(collectives.all_reduce(combiner, [read(x)], self._ranks))

    def all_gather(self, x: Tensor, dim: int = _SEQUENCE) -> Tensor:
        return x if self.size == 1 else _recorded(collectives.all_gather([read(x)], dim, self._ranks))

    def reduce_scatter(self, x: Tensor, dim: int = _SEQUENCE) -> Tensor:
        return (
            x if self.size == 1 else _recorded(collectives.reduce_scatter("add", read(x), dim, self._ranks))
        )

    @property
    def _ranks(self) -> list[range]:
        return [range(self.size)]

    @contextmanager
    def entered(self, x: Tensor) -> Iterator[Tensor]:
        """`x` as the input of layers whose columns are split.

        Of a split sequence only this core's share is kept for the backward pass, which gathers it again.
        """
        if self.size == 1 or not self.splits_sequence:
            yield self._paired(x, torch.clone, self.all_reduce)
            return
        whole = self._paired(x, self.all_gather, self.reduce_scatter)
        storage, again = cell(whole), cache(lambda: self.all_gather(x.detach()))

        def pack(saved: Tensor) -> Callable[[], Tensor]:
            if not is_lazy(saved) or cell(saved) is not storage:
                return saved.detach().detach
            view = saved.shape, saved.stride(), saved.storage_offset()
            return lambda: again().as_strided(*view)

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
            yield whole

    def leave(self, x: Tensor) -> Tensor:
        """Add up the results of layers whose rows are split."""
        return self._paired(x, self.reduce_scatter, self.all_gather) if self.splits_sequence else self.sum(x)

    def sum(self, x: Tensor) -> Tensor:
        return self._paired(x, self.all_reduce, torch.clone)

    def _paired(self, x: Tensor, forward: Step, backward: Step) -> Tensor:
        return x if self.size == 1 else _Paired.apply(x, forward, backward)
