"""What goes into a pipeline, and what comes out."""

from collections.abc import Mapping
from typing import Any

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


def _picked(output: Any, spec: Any) -> Any:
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
    return next((found for pair in pairs if (found := _picked(*pair)) is not None), None)


def loss_in(output: Any, spec: Any) -> Any:
    """`spec` has the output's structure, with True for the loss. Evaluation may do without a loss."""
    loss = _picked(output, spec)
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
