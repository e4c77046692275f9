"""Run this rank's part of a schedule. Each pass and each transfer is a graph of its own, as in NxD."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron.frontends.torch.xla import nested
from localneuron.libraries.nxd import placement
from localneuron.libraries.nxd.groups import Group
from localneuron.libraries.nxd.pipeline.schedule import Task


class _TensorSpec(NamedTuple):
    """Describes a tensor to the receiving stage, before its data is sent."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


def _execute(action: str, task: Task) -> None:
    """Run the pending graph. The first backward pass creates the gradients, and so has its own."""
    is_first = task.is_backward and task.microbatch == 0
    placement.mark_part(action, task.stage, task.is_backward, is_first, torch.is_grad_enabled())


def _transfer_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.bool else dtype


def _send(value: Any, pair: Group, task: Task) -> list[Tensor]:
    """Send by all-reduce, since the device has no `send`. Return the tensors that need a gradient."""
    tensors: list[Tensor] = []

    def describe(found: list[Tensor]) -> list[_TensorSpec]:
        tensors.extend(found)
        return [_TensorSpec(tuple(x.shape), x.dtype, x.requires_grad) for x in found]

    pair.gather_objects("pipeline", nested.replace(value, torch.is_tensor, describe))
    copies = [x.detach().to(placement.get_device(), _transfer_dtype(x.dtype), copy=True) for x in tensors]
    pair.sum_in_place(copies)
    _execute("send", task)
    return [x for x in tensors if x.requires_grad]


def _receive(pair: Group, task: Task) -> tuple[Any, list[Tensor]]:
    """Return the received value, and those of its tensors whose gradients must be sent back."""
    leaves: list[Tensor] = []

    def fill(expected: list[_TensorSpec]) -> list[Tensor]:
        device = placement.get_device()
        zeros = [
            torch.zeros(each.shape, dtype=_transfer_dtype(each.dtype), device=device) for each in expected
        ]
        pair.sum_in_place(zeros)
        tensors = [
            x.to(e.dtype).requires_grad_(e.requires_grad) for x, e in zip(zeros, expected, strict=True)
        ]
        _execute("receive", task)
        leaves.extend(x for x in tensors if x.requires_grad)
        return tensors

    description = pair.gather_objects("pipeline")[1 - pair.rank()]
    return nested.replace(description, lambda each: isinstance(each, _TensorSpec), fill), leaves


class Execution:
    """Runs a schedule. `forward(task, received)` returns the values to send on, or the loss."""

    def __init__(
        self,
        forward: Callable[[Task, Mapping[str, Any]], Any],
        pipeline: Group,
        pairs: Mapping[frozenset[int], Group],
        stages: int,
        microbatches: int,
    ) -> None:
        self._forward, self._pairs, self._stages, self._microbatches = forward, pairs, stages, microbatches
        self._rank, self._ranks = pipeline.rank(), pipeline.size()
        self._arrived: dict[Task, Any] = {}
        self._inputs: dict[Task, list[Tensor]] = {}  # Inputs and outputs are kept until the backward pass.
        self._outputs: dict[Task, list[Tensor]] = {}
        self.losses: list[Any] = []

    def run(self, rounds: list[list[Task]]) -> None:
        for tasks in rounds:
            own = [task for task in tasks if task.stage % self._ranks == self._rank]
            results = {
                task: self._backward(task) if task.is_backward else self._forward_pass(task) for task in own
            }
            if own:
                _execute("compute", own[0])
            for task in tasks:
                self._send_result(task, results.pop(task, None))

    def _forward_pass(self, task: Task) -> Any:
        # A stage may write to what it receives, which autograd forbids for a leaf.
        def copies(tensors: list[Tensor]) -> list[Tensor]:
            return [x.clone() for x in tensors]

        received = nested.replace(
            self._arrived.pop(task, {}), lambda x: torch.is_tensor(x) and x.requires_grad, copies
        )
        result = self._forward(task, received)
        if task.stage < self._stages - 1:
            return result
        self.losses.append(nested.replace(result, torch.is_tensor, lambda found: [x.detach() for x in found]))
        if torch.is_grad_enabled():
            self._outputs[task] = [result / self._microbatches]
        return None

    def _backward(self, task: Task) -> list[Tensor | None]:
        forward = task._replace(is_backward=False)
        outputs = self._outputs.pop(forward)
        if task.stage == self._stages - 1:
            outputs[0].backward()
        elif pairs := [
            (x, g) for x, g in zip(outputs, self._arrived.pop(task), strict=True) if g is not None
        ]:
            torch.autograd.backward(*zip(*pairs, strict=True))
        return [x.grad for x in self._inputs.pop(forward, ())]

    def _send_result(self, task: Task, result: Any) -> None:
        receiver = task.after(self._stages)
        if receiver is None or receiver.stage == task.stage:
            return
        source, target = task.stage % self._ranks, receiver.stage % self._ranks
        pair = self._pairs[frozenset((source, target))]
        keeps = torch.is_grad_enabled() and not task.is_backward
        if self._rank == source:
            outputs = _send(result, pair, task)
            self._outputs.update({task: outputs} if keeps else {})
        elif self._rank == target:
            self._arrived[receiver], inputs = _receive(pair, task)
            self._inputs.update({receiver: inputs} if keeps else {})
