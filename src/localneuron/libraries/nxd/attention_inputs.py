"""What NxD's flash and ring attention kernels ask of their inputs."""

from torch import Tensor

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError

FLASH_TILE, RING_TILE = 2048, 1024  # In tokens.


class _SequenceError(DeviceError, NotImplementedError):
    """NxD's own type for it."""


SEQUENCE = differences.Refusal(
    "Flash attention takes sequences of whole tiles of 2,048 tokens, and ring attention of 1,024.",
    "real library",
    raises=_SequenceError,
)
_FEWER_HEADS = differences.PossibleRefusal(
    "The backward kernels of flash and ring attention may need as many key-value heads as query heads.",
    fix="Repeat the key-value heads to match the queries'.",
)
_UNEQUAL = differences.NotBuilt(
    "Flash and ring attention whose keys differ from the queries in length or size"
)


def with_all_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values, with a head for each of the queries'."""
    shapes = f"q, k and v are {[list(x.shape) for x in (q, k, v)]}"
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or len(q) != len(k) or q.shape[1] % k.shape[1]:
        raise DeviceValueError(
            "Invalid inputs for attention",
            cause=f"{shapes}, and need 4 dimensions, one batch, and heads that divide",
        )
    if q.shape[2:] != k.shape[2:]:
        raise _UNEQUAL.error("This attention is not built", cause=shapes)
    if (copies := q.shape[1] // k.shape[1]) == 1:
        return k, v
    if k.requires_grad:
        _FEWER_HEADS.warn("The attention kernel may refuse grouped heads in training", cause=shapes)
    return k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
