"""Microbatches, and their 1F1B or interleaved schedule. Stage `s` runs on rank `s % ranks`."""

from collections import deque
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localneuron.errors import DeviceValueError


def split(batch: Mapping[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    for name, tensor in batch.items():
        if not tensor.dim() or not len(tensor) or len(tensor) % count:
            raise DeviceValueError(
                f"Input {name} cannot be split into {count} microbatches",
                cause=f"it has shape {list(tensor.shape)}, and its first dimension is split",
                fix="Make the batch size a multiple of num_microbatches.",
            )
    # Copies, since on the device each offset into one tensor would make another graph.
    chunks = {name: [part.clone() for part in tensor.chunk(count)] for name, tensor in batch.items()}
    return [{name: parts[index] for name, parts in chunks.items()} for index in range(count)]


def is_loss(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _select_loss(output: Any, spec: Any) -> Any:
    if spec is None:
        if isinstance(output, Mapping):
            return output.get("loss")
        return output[0] if isinstance(output, tuple | list) else output
    if isinstance(spec, bool):
        return output if spec else None
    if isinstance(spec, Mapping):
        pairs = [(output.get(key), spec[key]) for key in spec] if isinstance(output, Mapping) else []
    else:
        items = output.values() if isinstance(output, Mapping) else output
        pairs = [] if isinstance(output, Tensor) else list(zip(items, spec, strict=False))
    return next((found for pair in pairs if (found := _select_loss(*pair)) is not None), None)


def loss_in(output: Any, spec: Any) -> Any:
    """Find the loss where `spec`, which has the output's structure, is True. Evaluation needs none."""
    loss = _select_loss(output, spec)
    if is_loss(loss):
        return loss
    if not torch.is_grad_enabled():
        return output
    found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else "no tensor"
    raise DeviceValueError(
        "The model's output holds no loss",
        cause=f"output_loss_value_spec={spec!r} picks {found} from a {type(output).__name__}",
        fix="Have forward compute a scalar loss, and mark its place, as in (True, False).",
    )


class Task(NamedTuple):
    stage: int
    microbatch: int
    is_backward: bool = False

    def after(self, stages: int) -> "Task | None":
        """Return the task that consumes this one's result."""
        if self.is_backward:
            return self._replace(stage=self.stage - 1) if self.stage else None
        return (
            self._replace(is_backward=True)
            if self.stage == stages - 1
            else self._replace(stage=self.stage + 1)
        )


def order_on(rank: int, ranks: int, chunks: int, microbatches: int, trains: bool) -> list[Task]:
    """List one rank's tasks: warm-up forward passes, then forward and backward passes in turn."""

    def task(index: int, is_backward: bool) -> Task:
        wave, within = divmod(index, ranks * chunks) if chunks > 1 else (0, index)
        chunk, offset = divmod(within, ranks) if chunks > 1 else (0, index)
        return Task(
            (chunks - 1 - chunk if is_backward else chunk) * ranks + rank, wave * ranks + offset, is_backward
        )

    total, later = chunks * microbatches, ranks - 1 - rank
    forward = [task(index, False) for index in range(total)]
    if not trains:
        return forward
    backward = [task(index, True) for index in range(total)]
    warmup = min(total, later if chunks == 1 else 2 * later + (chunks - 1) * ranks)
    steady = [each for pair in zip(forward[warmup:], backward, strict=False) for each in pair]
    return forward[:warmup] + steady + backward[total - warmup :]


@cache
def rounds(ranks: int, chunks: int, microbatches: int, trains: bool) -> list[list[Task]]:
    """Group the tasks into rounds that run in parallel. Results are sent after each round, in order.

    Every rank derives the same list, so transfers that block cannot wait for each other in a cycle.
    """
    queues = [deque(order_on(rank, ranks, chunks, microbatches, trains)) for rank in range(ranks)]
    ready: set[Task | None] = {Task(0, microbatch) for microbatch in range(microbatches)}
    result = []
    while tasks := [queue.popleft() for queue in queues if queue and queue[0] in ready]:
        ready.update(task.after(ranks * chunks) for task in tasks)
        result.append(tasks)
    assert not any(queues)
    return result
