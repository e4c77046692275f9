"""Operators on shapes alone, for `check --dry`. Results are zeros in memory that is never touched."""

from typing import Any

import torch
from torch import Tensor

from localneuron import overlay
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.native.backend import LARGEST_PICKLE
from localneuron.frontends.torch.native.host import Run
from localneuron.frontends.torch.private import Op

# Positions, masks and counts steer a program, and are cheap to compute. So are a few numbers that it copies.
_MOST_INTEGERS, _MOST_COPIED = 2**20, 2**10


def _meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    if isinstance(x, torch.Generator):
        return None
    return torch.device("meta") if isinstance(x, torch.device) else x


def on_shapes(compute: Run, op: Op, args: tuple, kwargs: dict[str, Any], device: torch.device) -> Run:
    """Return what gives this signature's results without computing them, or else `compute`."""
    overlay.note_zeros()
    if op is torch.ops.aten.copy_.default:
        is_copied = args[0].is_cpu or args[0].numel() <= (
            _MOST_COPIED if args[0].is_floating_point() else _MOST_INTEGERS
        )
        is_copied |= args[0].dtype == torch.uint8 and args[0].dim() == 1 and len(args[0]) <= LARGEST_PICKLE
        return compute if is_copied else lambda op, args, kwargs: args[0]
    given = map_leaves(_meta, (args, kwargs))
    try:
        shapes = plain(op(*given[0], **given[1]))
    except RuntimeError:  # The result's shape depends on the values, or the CPU kernel raises this too.
        return compute
    tensors = [x for x in leaves((given, shapes)) if isinstance(x, Tensor)]
    if not any(x.is_floating_point() or x.is_complex() or x.numel() > _MOST_INTEGERS for x in tensors):
        return compute
    written = private.written(op, *given)
    returned = {id(x): position for position, x in enumerate(written)}

    def run(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        targets = private.written(op, args, kwargs) if written else []
        for target, model in zip(targets, written, strict=True):
            if target.shape != model.shape:
                target.resize_(model.shape)

        def result(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if id(x) in returned:
                return targets[returned[id(x)]]
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        return map_leaves(result, shapes)

    return run
