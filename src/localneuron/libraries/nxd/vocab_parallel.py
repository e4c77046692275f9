"""Cross-entropy, top-k and argmax on logits that are sharded by vocabulary, without gathering them."""

from typing import Any

from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.libraries import options
from localneuron.libraries.nxd.grid import tensor_group
from localneuron.libraries.nxd.mappings import summed, untraced

_LOCAL_SMOOTHING = differences.WrongResult(
    "`parallel_cross_entropy` smooths labels over each rank's own share of the vocabulary.",
    "real library",
    fix="Gather the logits and use torch.nn.functional.cross_entropy, or leave out label_smoothing.",
)
differences.Matched(
    "The `label_smoothing` of `parallel_cross_entropy` is spread over the wrong classes alone, "
    "unlike PyTorch's.",
    "real library",
)


@untraced
def parallel_cross_entropy(
    parallel_logits: Tensor, labels: Tensor, label_smoothing: float = 0.0, process_group: Any = None
) -> Tensor:
    """Return each label's loss. As in NxD, a label of -100 is not ignored: mask its loss afterwards."""
    if not 0 <= label_smoothing < 1:
        raise DeviceValueError(
            f"Invalid label_smoothing: {label_smoothing}", cause="it must be at least 0, and below 1"
        )
    if labels.shape != parallel_logits.shape[:-1]:
        raise DeviceValueError(
            "The labels do not match the logits",
            cause=f"they have shapes {list(labels.shape)} and {list(parallel_logits.shape)}",
        )
    group, share = tensor_group(process_group), parallel_logits.shape[-1]
    logits = parallel_logits - group.all_reduce(parallel_logits.detach().amax(-1, keepdim=True), "max")
    columns = labels.long() - group.rank() * share
    is_foreign = (columns < 0) | (columns >= share)
    picked = logits.gather(-1, columns.masked_fill(is_foreign, 0)[..., None])[..., 0].masked_fill(
        is_foreign, 0
    )
    target = summed(picked, group)
    if label_smoothing:
        if group.size() > 1:
            _LOCAL_SMOOTHING.report(
                "Label smoothing gives each tensor-parallel rank another loss",
                cause=f"NxD smooths over the rank's own {share} classes, and not over the whole vocabulary",
            )
        spread = label_smoothing * share / (share - 1)
        target = target * (1 - spread) + logits.mean(-1) * spread
    return summed(logits.exp().sum(-1), group).log() - target


def from_parallel_logits_to_logprobs(
    vocab_parallel_logits: Tensor, target: Tensor, inference: bool = True
) -> Tensor:
    """Return each next token's log-probability, so one fewer than there are tokens."""
    logits = vocab_parallel_logits.detach() if inference else vocab_parallel_logits
    return -parallel_cross_entropy(logits[:, :-1], target[:, 1:])


_STAGES = differences.IgnoredOption(
    "`stages` of NxD's `topk`", "It takes one stage, and so needs no `rank_id`."
)


def topk(
    tensor: Tensor,
    k: int,
    dim: int,
    gather_dim: int,
    process_group: Any = None,
    stages: int = 1,
    rank_id: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the top values and their global indices. It needs no rank, so all can share one graph."""
    options.note_set(_STAGES, stages=stages != 1)
    group, share = tensor_group(process_group), tensor.shape[dim]
    if (dim - gather_dim) % tensor.dim():
        values, indices = tensor.topk(k, dim)
        return group.all_gather(values, gather_dim), group.all_gather(indices, gather_dim)
    offered = min(k, share)
    values, indices = (group.all_gather(x, dim) for x in tensor.topk(offered, dim))
    values, places = values.topk(k, dim)
    return values, indices.gather(dim, places) + places // offered * share


def argmax(
    tensor: Tensor, dim: int, gather_dim: int, keepdim: bool = False, process_group: Any = None
) -> Tensor:
    """Return the global index of the maximum: the first of equal values, as in PyTorch."""
    group = tensor_group(process_group)
    values, indices = (group.all_gather(x, gather_dim) for x in tensor.max(dim, True))
    if (dim - gather_dim) % tensor.dim() == 0:
        ranks = values.argmax(dim, True)
        indices = indices.gather(dim, ranks) + ranks * tensor.shape[dim]
    return indices if keepdim else indices.squeeze(dim)
