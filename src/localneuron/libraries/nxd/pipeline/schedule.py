"""The order of a pipeline's work. Stage `s` lies on rank `s % ranks`, so several stages interleave."""

from collections import deque
from functools import cache
from typing import NamedTuple


class Task(NamedTuple):
    stage: int
    microbatch: int
    is_backward: bool = False

    def after(self, stages: int) -> "Task | None":
        """The task that takes this one's result."""
        if self.is_backward:
            return self._replace(stage=self.stage - 1) if self.stage else None
        return (
            self._replace(is_backward=True)
            if self.stage == stages - 1
            else self._replace(stage=self.stage + 1)
        )


def order_on(rank: int, ranks: int, chunks: int, microbatches: int, trains: bool) -> list[Task]:
    """Enough forward passes to fill the pipeline, then one forward and one backward in turn."""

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
    """Tasks that can run side by side. Results are passed on after each round, in the order given.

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
