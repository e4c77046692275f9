"""Start only the first and the last worker of a large job's node in a dry run.

Ranks run one program, so two show its memory and time, and the usual differences: what only rank 0 does, and
the last rank's smaller shards.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

from localneuron import settings
from localneuron.settings import native_torch


def is_active() -> bool:
    """Whether this is a worker of a job in which not all run."""
    return settings.DRY.get() and native_torch.DRY_SAMPLED.get()


def running_ranks(size: int) -> list[int]:
    per_node = settings.local_worker().size
    return [rank for rank in range(size) if not is_active() or rank % per_node in (0, per_node - 1)]


def _first_and_last(assign: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    @wraps(assign)
    def assigned(*args: Any, **kwargs: Any) -> list[Any]:
        workers = assign(*args, **kwargs)
        if len(workers) <= max(native_torch.DRY_WORKERS.get(), 2):
            return workers
        workers[-1].local_rank = 1  # The launcher numbers its processes without gaps.
        return [workers[0], workers[-1]]

    return assigned


def _with_true_ranks(start: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(start)
    def started(*, envs: dict[int, dict[str, str]], **others: Any) -> Any:
        if len(envs) < (size := int(envs[0][settings.LOCAL_WORLD_SIZE.name])):
            envs[1][settings.LOCAL_RANK.name] = str(size - 1)
            for variables in envs.values():
                variables[native_torch.DRY_SAMPLED.name] = "1"
        return start(envs=envs, **others)

    return started


def install() -> None:
    """Change the agent behind `torchrun` and `accelerate launch`, in any process that could become one."""
    if settings.DRY.get() and settings.local_worker().size == 1:
        module: Any = import_module("torch.distributed.elastic.agent.server.local_elastic_agent")
        agent = module.LocalElasticAgent
        agent._assign_worker_ranks = _first_and_last(agent._assign_worker_ranks)
        module.start_processes = _with_true_ranks(module.start_processes)
