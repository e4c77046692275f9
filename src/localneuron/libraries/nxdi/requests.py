"""Fit some sequences into a graph's fixed batch and one of its buckets, and take their results out again."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from localneuron.errors import DeviceValueError
from localneuron.libraries.nxdi.sampling import PARAMETERS, is_random
from localneuron.libraries.nxdi.wrapper import ModelWrapper


@dataclass(frozen=True)
class Requests:
    """Each tensor has a row for each sequence."""

    ids: Tensor  # The new tokens, then padding.
    starts: Tensor  # The position of the first.
    ends: Tensor  # The position after the last that the graph will write.
    rows: Tensor  # In the KV cache.
    sampling: Tensor
    adapters: Tensor
    blocks: Tensor | None = None

    def part(self, rows: slice) -> "Requests":
        tensors = (getattr(self, each.name) for each in fields(self))
        return Requests(*(None if x is None else x[rows] for x in tensors))  # type: ignore[arg-type]


def _bucket(wrapper: ModelWrapper, needed: int, sizes: list[int]) -> int:
    if needed > max(sizes):
        raise DeviceValueError(
            f"Input len {needed} exceeds largest bucket ({max(sizes)}) for {wrapper.tag}",
            cause=f"the buckets are {sorted(set(sizes))}",
            fix="Shorten the sequence, or compile with a larger seq_len or larger buckets.",
        )
    return min(size for size in sizes if size >= needed)


def _fit_prompts(wrapper: ModelWrapper, requests: Requests) -> tuple[Requests, int, int]:
    """`ids` are whole prompts, of which the cache holds the tokens before `starts`."""
    extents = wrapper.extents()
    tokens = _bucket(wrapper, int((requests.ends - requests.starts).max()), [size for size, _ in extents])
    # Room that would be padding takes the end of the prefix.
    starts = (requests.ends - tokens).clamp(min=0)
    prefix = _bucket(wrapper, int(starts.max()), [length - size for size, length in extents])
    columns = (starts[:, None] + torch.arange(tokens)).clamp(max=requests.ids.shape[1] - 1)
    return replace(requests, ids=requests.ids.gather(1, columns), starts=starts), tokens, tokens + prefix


def _fit_tokens(wrapper: ModelWrapper, requests: Requests) -> tuple[Requests, int, int]:
    """Speculation may run past the last bucket. Those tokens are not kept."""
    sizes = wrapper.neuron_config.buckets
    needed = max(int(requests.starts.max()) + 1, min(int(requests.ends.max()), max(sizes)))
    return requests, wrapper.neuron_config.n_active_tokens, _bucket(wrapper, needed, sizes)


def _run_batch(wrapper: ModelWrapper, requests: Requests) -> list[Tensor]:
    settings: Any = wrapper.neuron_config
    requests, tokens, length = (_fit_prompts if settings.is_prefill_stage else _fit_tokens)(wrapper, requests)
    inputs, count = wrapper.blank_inputs(tokens, length), len(requests.ids)
    ids, mask, positions, rows, sampling, adapters, *blocks = inputs
    if settings.batch_size == settings.kv_cache_batch_size and not blocks:
        # Each sequence goes in its own row of the cache, which the graph then reads without a gather.
        places, rows[:] = requests.rows, torch.arange(len(rows))
    else:
        places, taken = torch.arange(count), requests.rows.tolist()
        rows[:] = torch.tensor(
            [*taken, *(row for row in range(len(rows) + count) if row not in taken)][: len(rows)]
        )
    ids[places] = requests.ids.int()
    mask[places] = (torch.arange(length) < requests.ends[:, None]).int()
    positions[places] = (requests.starts[:, None] + torch.arange(tokens)).int()
    adapters[places], sampling[places, :PARAMETERS] = requests.adapters.int(), requests.sampling.float()
    if is_random(drawing := settings.on_device_sampling_config):
        sampling[:, PARAMETERS:] = 0.5 if drawing.deterministic else torch.rand_like(sampling[:, PARAMETERS:])
    if requests.blocks is not None:
        given = requests.blocks[:, : blocks[0].shape[1]].clamp(min=0)
        blocks[0][places, : given.shape[1]] = given.int()
    outputs = wrapper(*inputs)
    return [x[places] for x in ([outputs] if isinstance(outputs, Tensor) else outputs)]


def run(wrapper: ModelWrapper, requests: Requests) -> list[Tensor]:
    """More sequences than the graph's batch take several executions."""
    batch, count = wrapper.neuron_config.batch_size, len(requests.ids)
    if count <= batch:
        return _run_batch(wrapper, requests)
    parts = [
        _run_batch(wrapper, requests.part(slice(start, start + batch))) for start in range(0, count, batch)
    ]
    return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]
