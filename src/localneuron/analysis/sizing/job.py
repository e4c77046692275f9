"""What a user asks `size` to plan for, and the checks of those arguments."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

from localneuron.errors import InputError
from localneuron.targets.model_support import SERVERS

MAX_BATCH, MAX_LENGTH = 2**16, 2**24
SWEEP = tuple(2**power for power in range(9))
RECOMPUTE = "none", "selective", "full"
STACKS = {name.lower().replace(" ", "-"): name for name in SERVERS}

_DEFAULT_LENGTH, _MOST_LISTED = 2048, 32
_WHOLE = {
    **dict.fromkeys(("seq_len", "prompt_len", "output_len", "global_batch"), MAX_LENGTH),
    "prefill_batch": MAX_BATCH,
    "lora_rank": 4096,
    "nodes": 4096,
    "image_size": 8192,
    "steps": 1000,
    "images": 256,
}
_AMOUNTS = "max_ttft", "max_tpot", "requests_per_second", "tokens"
_FOR_TRAINING = "lora_rank", "recompute", "global_batch", "nodes", "tokens"
_FOR_SERVING = (
    "images",
    "output_len",
    "prefill_batch",
    "buckets",
    "stack",
    "max_ttft",
    "max_tpot",
    "requests_per_second",
)


def _whole(name: str, value: Any, most: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 1 <= value <= most:
        raise InputError(f"Invalid {name}", cause=f"{value!r:.80} is not a whole number from 1 to {most:,}")
    return value


def _several(name: str, values: Any, most: int) -> tuple[int, ...]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not 1 <= len(listed) <= _MOST_LISTED:
        raise InputError(f"Invalid {name}", cause=f"it lists {len(listed):,} values, not 1 to {_MOST_LISTED}")
    return tuple(sorted({_whole(name, value, most) for value in listed}))


@dataclass
class Job:
    """The arguments of `size` that describe the work. None stands for one that was not given."""

    batch_size: Any = None
    seq_len: int | None = None
    prompt_len: int | None = None
    output_len: int | None = None
    prefill_batch: int | None = None
    buckets: Any = None
    max_ttft: float | None = None
    max_tpot: float | None = None
    requests_per_second: float | None = None
    training: bool = False
    lora_rank: int | None = None
    recompute: str | None = None
    global_batch: int | None = None
    nodes: int | None = None
    tokens: float | None = None
    image_size: int | None = None
    steps: int | None = None
    images: int | None = None
    stack: str | None = None

    def checked(self) -> Self:
        """Refuse bad arguments, and add the batch sizes that they imply."""
        for name in self.given(*_WHOLE):
            _whole(name, getattr(self, name), _WHOLE[name])
        for name in self.given(*_AMOUNTS):
            value = getattr(self, name)
            if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < 1e18:
                raise InputError(
                    f"Invalid {name}", cause=f"{value!r:.80} is not a number above 0 and below 1e18"
                )
        if self.recompute not in (None, *RECOMPUTE):
            raise InputError(
                "Invalid recompute", cause=f"{self.recompute!r:.80} is none of none, selective and full"
            )
        if self.stack is not None:
            if (key := str(self.stack).lower().replace(" ", "-")) not in STACKS:
                raise InputError("Invalid stack", cause=f"{self.stack!r:.80} is none of {', '.join(STACKS)}")
            self.stack = STACKS[key]
        self.training = bool(self.training or self.given(*_FOR_TRAINING))
        if self.training:
            self.refuse(_FOR_SERVING, "it is for serving, and this job is training")
        if self.buckets is not None:
            self.buckets = _several("buckets", self.buckets, MAX_LENGTH)
        if self.batch_size is None and self.given("max_ttft", "max_tpot", "requests_per_second"):
            self.batch_size = "sweep"
        self.is_sweep = isinstance(self.batch_size, str) and self.batch_size == "sweep"
        sizes = (
            SWEEP[: 1 if self.training else None]
            if self.is_sweep
            else 1
            if self.batch_size is None
            else self.batch_size
        )
        self.batches = _several("batch_size", sizes, MAX_BATCH)
        if self.global_batch and (odd := [size for size in self.batches if self.global_batch % size]):
            raise InputError(
                "Invalid global_batch",
                cause=f"{self.global_batch} is no multiple of the micro-batch, {odd[0]}",
            )
        return self

    def given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def refuse(self, names: Iterable[str], cause: str) -> None:
        for name in self.given(*names):
            raise InputError(f"Invalid {name}", cause=cause, fix="Leave it out.")

    def fill_lengths(self, positions: int | None) -> tuple[int, int, int]:
        """Give the sequence, the prompt and the output their defaults, and return them."""
        prompt, output = self.prompt_len, self.output_len
        least = (prompt or 1) + (output or 0)
        usual = min(_DEFAULT_LENGTH, positions or _DEFAULT_LENGTH)
        length = self.seq_len or (least if prompt and output else max(usual, 1 << least.bit_length()))
        if least > min(length, MAX_LENGTH):
            cause = (
                f"the prompt and the output are {least:,} tokens, and seq_len is {min(length, MAX_LENGTH):,}"
            )
            raise InputError(f"Invalid {'output_len' if output else 'prompt_len'}", cause=cause)
        if self.buckets and self.buckets[-1] > length:
            cause = f"one is {self.buckets[-1]:,} tokens, and seq_len is {length:,}"
            raise InputError("Invalid buckets", cause=cause, fix="Give a seq_len as long as the last bucket.")
        self.seq_len = length
        if self.training:
            return length, length, 0
        self.output_len = output or (prompt and length - prompt) or math.ceil(length / 8)
        self.prompt_len = prompt or max(length - self.output_len, 1)
        return length, self.prompt_len, self.output_len

    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
