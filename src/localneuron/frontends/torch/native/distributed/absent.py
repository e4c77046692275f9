"""Keep PyTorch from waiting for the ranks that a dry run leaves out."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import torch.distributed as dist

HOST_BACKEND = "dry_gloo"


def _without_gloo(make: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo connects every rank of its group. So a group of ours carries the CPU's tensors, under its name."""

    @wraps(make)
    def made(size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        group, store = make(size, rank, ranks, backend.replace("gloo", HOST_BACKEND), *args, **kwargs)
        world: Any = dist.distributed_c10d._world
        if group in world.pg_map:
            world.pg_map[group] = backend, store
            world.pg_backend_config[group] = str(dist.BackendConfig(dist.Backend(backend)))
        return group, store

    return made


def allow_partial_checkpoints() -> None:
    """A distributed checkpoint checks that its shards cover each tensor, and most are missing."""
    planner: Any = import_module("torch.distributed.checkpoint.default_planner")
    planner._validate_global_plan = lambda plans, metadata: []


def install(create: Callable[..., Any]) -> None:
    dist.Backend.register_backend(HOST_BACKEND, create, extended_api=True, devices=["cpu"])
    module: Any = dist.distributed_c10d
    module._new_process_group_helper = _without_gloo(module._new_process_group_helper)
