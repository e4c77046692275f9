"""Margin losses that PyTorch's own decompositions get wrong."""

import torch
from torch import Tensor

from localneuron.frontends.torch.lowerings.registry import MEAN, SUM, aten, decomposes


@decomposes(aten.multilabel_margin_loss_forward.default)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1. PyTorch's decomposition counts that padding as class 0."""
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    classes = torch.arange(scores.shape[1], device=x.device)
    is_label = classes < torch.where(labels == -1, classes, len(classes)).amin(1, keepdim=True)
    is_target = (torch.where(is_label, labels, -1)[:, :, None] == classes).any(1)
    chosen = scores.gather(1, torch.where(is_label, labels, 0))
    margins = (1 - chosen[:, :, None] + scores[:, None]).clamp(min=0)
    losses = torch.where(is_label[:, :, None] & ~is_target[:, None], margins, 0).sum((1, 2)) / len(classes)
    if reduction == MEAN:
        losses = losses.mean()
    elif reduction == SUM or x.dim() < 2:
        losses = losses.sum()
    return losses, is_target.to(x.dtype).reshape(target.shape)
