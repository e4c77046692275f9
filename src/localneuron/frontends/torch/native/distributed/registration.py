"""Register the backend. This runs inside `import torch`, so it imports little."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch.distributed as dist

from localneuron.frontends.torch.native import backend
from localneuron.frontends.torch.native.distributed import sampling


def _create(options: Any, pg_options: Any, is_on_device: bool = True) -> Any:
    from localneuron.frontends.torch.native.distributed import groups

    return groups.create(options, is_on_device)


def _as_one_batch(post: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch tells only a C++ backend where a batch ends. Programs import this before any group exists."""

    @wraps(post)
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        from localneuron.frontends.torch.native.distributed import peers

        with peers.batch():
            return post(p2p_op_list)

    return batch_isend_irecv


def install() -> None:
    dist.Backend.register_backend(backend.NAME, _create, extended_api=True, devices=[backend.NAME])
    dist.batch_isend_irecv = dist.distributed_c10d.batch_isend_irecv = _as_one_batch(dist.batch_isend_irecv)
    sampling.install()
    if sampling.is_active():
        from localneuron.frontends.torch.native.distributed import absent

        absent.install(partial(_create, is_on_device=False))
