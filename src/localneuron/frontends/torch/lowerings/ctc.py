"""The CTC loss, with sequence lengths that may change from call to call."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from localneuron.frontends.torch.lazy.tensor import read, wrap
from localneuron.frontends.torch.lowerings.registry import MEAN, SUM, aten, decomposes
from localneuron.graph import ops
from localneuron.graph.ir import Node


def _log_of_sum(terms: Sequence[Node]) -> Node:
    stacked = ops.stack(terms, 0)
    largest = ops.reduce("maximum", stacked, [0])
    shift = ops.select(ops.eq(largest, -math.inf), 0, largest)
    return ops.log(ops.reduce("add", ops.exp(stacked - shift), [0])) + shift


def _advance(time: Node, paths: Node, emissions: Node, may_skip: Node, lengths: Node) -> list[Node]:
    """`paths` holds the log-probability of being at each label of each sequence."""
    one_back, two_back = (ops.pad(paths, -math.inf, (0, by), (0, -by)) for by in (1, 2))
    arrived = _log_of_sum([paths, one_back, ops.select(may_skip, two_back, -math.inf)])
    emitted = ops.reshape(ops.dynamic_slice(emissions, [time, 0, 0], (1, *paths.shape)), paths.shape)
    is_running = ops.unsqueeze(ops.convert(lengths, "i32") > time, 1)
    return [ops.select(is_running, arrived + emitted, paths), emissions, may_skip, lengths]


def _labels(targets: Tensor, lengths: Tensor, longest: int, blank: int) -> Tensor:
    """Each target as a row, with a blank on both sides of each of its classes."""
    positions = torch.arange(longest, device=targets.device)
    is_label = positions < lengths[:, None]
    if targets.dim() == 1:
        targets = targets[torch.where(is_label, (lengths.cumsum(0) - lengths)[:, None] + positions, 0)]
    labels = targets.new_full((len(lengths), 2 * longest + 1), blank, dtype=torch.int64)
    labels[:, 1::2] = torch.where(is_label, targets[:, :longest], blank)
    return labels


@decomposes(aten.ctc_loss.Tensor, aten.ctc_loss.IntList)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    is_batched = log_probs.dim() == 3
    scores = (log_probs if is_batched else log_probs[:, None]).to(
        torch.promote_types(log_probs.dtype, torch.float32)
    )
    steps, batch, classes = scores.shape
    if not 0 <= blank < classes:
        raise RuntimeError("blank must be in label range")
    longest = targets.shape[-1] if isinstance(target_lengths, Tensor) else max(target_lengths)
    frames, lengths = (
        torch.as_tensor(x).to(scores.device).long().flatten() for x in (input_lengths, target_lengths)
    )
    if len(frames) != batch or len(lengths) != batch:
        raise RuntimeError("input_lengths and target_lengths must be of size batch_size")

    labels = _labels(targets, lengths, longest, blank)
    emissions = scores.gather(2, labels.expand(steps, -1, -1))
    may_skip = labels != torch.nn.functional.pad(labels, (2, 0), value=blank)[:, :-2]
    start = scores.new_full(labels.shape, -math.inf)
    start[:, 0] = 0
    paths = wrap(ops.repeat(steps, _advance, [read(x) for x in (start, emissions, may_skip, frames)])[0])

    # A path ends on the last class or on the blank after it.
    ends = torch.nn.functional.pad(paths, (1, 0), value=-math.inf)
    losses = -ends.gather(1, 2 * lengths[:, None] + torch.arange(2, device=ends.device)).logsumexp(1)
    losses = torch.where(losses == math.inf, 0, losses) if zero_infinity else losses
    if reduction == MEAN:
        losses = (losses / lengths.clamp(min=1)).mean()
    elif reduction == SUM or not is_batched:
        losses = losses.sum()
    return losses.to(log_probs.dtype)
