"""All-reduces, norms and clipping of gradients under model parallelism."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from localneuron import differences
from localneuron.libraries.nxd import grid
from localneuron.libraries.nxd.groups import Group
from localneuron.libraries.nxd.splits import is_expert_parallel, is_split

differences.Matched(
    "A gradient norm counts every copy of a key-value head, so `kv_size_multiplier` makes it larger.",
    "real library",
)
_UNMARKED = differences.WrongResult(
    "`model.to(device)` drops the marks of split parameters, so a gradient norm takes each for a copy. "
    "`move_model_to_device` keeps them.",
    "manual",
    fix="Use move_model_to_device(model, device).",
)


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Return a parameter's gradient, which is `main_grad` if the optimizer accumulates in fp32."""
    return getattr(parameter, "main_grad", parameter.grad)


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for gradient in map(gradient_of, parameters) if gradient is not None]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def param_is_not_shared(param: Tensor) -> bool:
    """False for a later pipeline stage's copy of a tied weight."""
    return not getattr(param, "shared", False)


def param_is_not_tensor_parallel_duplicate(param: Tensor) -> bool:
    return is_split(param) or grid.current().tensor.rank() == 0


def weight_of(parameter: Tensor) -> float:
    """Return a parameter's weight in a norm, so that one which several ranks hold counts once."""
    if not param_is_not_shared(parameter):
        return 0.0
    return 1.0 if is_split(parameter) else 1 / grid.current().tensor.size()


def norm_of(
    terms: Sequence[tuple[Tensor, float]], groups: Iterable[Group], device: torch.device, order: float = 2
) -> Tensor:
    """Compute a norm over `groups`. A rank with no terms still joins the collectives."""
    parts = [torch.zeros((), device=device)]
    for x, weight in terms:
        size = x.detach().abs().to(torch.promote_types(x.dtype, torch.float32))
        parts.append(size.max() if order == math.inf else size.pow(order).sum() * weight)
    total = torch.stack(parts).max() if order == math.inf else torch.stack(parts).sum()
    for group in groups:
        total = group.all_reduce(total, "max" if order == math.inf else "sum")
    return total if order == math.inf else total.pow(1 / order)


def scale_down(gradients: Iterable[Tensor], norm: Tensor, max_norm: float) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.detach().mul_(factor)


def _listed(parameters: Iterable[Tensor] | Tensor) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def get_grad_norm(parameters: Iterable[Tensor] | Tensor, norm_type: float | str = 2) -> Tensor:
    listed, place = _listed(parameters), grid.current()
    if place.tensor.size() > 1 and listed and not any(map(vars, listed)):
        _UNMARKED.report(
            "No parameter is marked as tensor-parallel, so the gradient norm takes each for a copy",
            cause="`model.to(device)` drops the marks, here as on the device",
        )
    terms = [(g, p) for p in listed if (g := gradient_of(p)) is not None]
    return _model_norm(terms, listed[0].device if listed else torch.device("cpu"), float(norm_type))


def get_param_norm(parameters: Iterable[Tensor]) -> Tensor:
    listed = list(parameters)
    return _model_norm([(p, p) for p in listed], listed[0].device)


def _model_norm(pairs: Sequence[tuple[Tensor, Tensor]], device: torch.device, order: float = 2) -> Tensor:
    """Compute the norm over one replica of the model. Each tensor comes with its parameter."""
    place = grid.current()
    terms = [(x, weight_of(p) / (1 if is_expert_parallel(p) else place.expert_degree)) for x, p in pairs]
    return norm_of(terms, (place.experts, place.tensor, place.pipeline), device, order)


def clip_grad_norm(
    parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float | str = 2
) -> Tensor:
    """Clip the gradients, and return the whole model's norm from before clipping."""
    listed = _listed(parameters)
    norm = get_grad_norm(listed, norm_type)
    scale_down(gradients_of(listed), norm, max_norm)
    return norm


def bucket_allreduce_gradients(grads_list: Sequence[Tensor], reduce_over_ep_group: bool = False) -> None:
    """Average gradients over the model's replicas, in place.

    With expert parallelism, those that are not an expert's need a second call, with `reduce_over_ep_group`.
    """
    place = grid.current()
    if reduce_over_ep_group:
        place.experts.sum_in_place(grads_list[::-1])
    else:
        place.expert_replicas.sum_in_place(grads_list[::-1], 1 / place.replicas.size())


def sequence_parallel_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return gradients_of(p for p in parameters_of(optimizer) if getattr(p, "sequence_parallel_enabled", False))


def allreduce_sequence_parallel_gradients(optimizer: torch.optim.Optimizer) -> None:
    grid.current().tensor.sum_in_place(sequence_parallel_gradients(optimizer))
