"""The operators that torch-xla runs on the CPU. Each cuts the graph, and is counted."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron import events
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import recording, step
from localneuron.frontends.torch.lazy.data import upload
from localneuron.frontends.torch.lazy.tensor import is_lazy, wrap
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.private import Op

# Beside these, so does any operator outside ATen, and any whose shape depends on data.
ON_CPU = frozenset(
    """
    _ctc_loss _ctc_loss_backward _fft_c2c _fft_c2r _fft_r2c _linalg_eigvals _standard_gamma
    _standard_gamma_grad _sample_dirichlet _dirichlet_grad binomial complex linalg_eig poisson polar
    """.split()
)


@cache
def is_listed(op: Op) -> bool:
    return op.namespace == "aten" and private.schema(op).name.removeprefix("aten::") in ON_CPU


def on_cpu(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    declared = private.schema(op)
    events.emit(events.Fallback(declared.name, recording.source_of(declared.name)))
    tensors = {id(x): x for x in leaves((args, kwargs)) if is_lazy(x)}
    step.compute(tensors.values())
    with private.plain_dispatch():
        copies = {key: step.fetch(x).clone() for key, x in tensors.items()}

        def to_host(x: Any) -> Any:
            if isinstance(x, torch.device) and x.type == "xla":
                return torch.device("cpu")
            return copies[id(x)] if is_lazy(x) else x

        host_args, host_kwargs = map_leaves(to_host, (args, kwargs))
        results = plain(op(*host_args, **host_kwargs))
        for x in _written(declared, args, kwargs):
            (x if x.shape == copies[id(x)].shape else x.resize_(copies[id(x)].shape)).copy_(copies[id(x)])
    originals = {id(copy): tensors[key] for key, copy in copies.items()} if declared.is_mutable else {}

    def to_device(x: Any) -> Any:
        return originals[id(x)] if id(x) in originals else wrap(upload(x)) if isinstance(x, Tensor) else x

    return map_leaves(to_device, results)


def _written(declared: Any, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    given = dict(zip((argument.name for argument in declared.arguments), args, strict=False)) | kwargs
    names = (a.name for a in declared.arguments if a.alias_info is not None and a.alias_info.is_write)
    return [x for name in names for x in leaves(given.get(name)) if is_lazy(x)]
