"""`ModelWrapper`: the prefill, decode or speculation model, and how requests are padded to its buckets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.errors import DeviceError, DeviceValueError
from localneuron.libraries import options
from localneuron.libraries.decoder.heads import share
from localneuron.libraries.nxdi.inference_config import InferenceConfig
from localneuron.libraries.nxdi.sampling import PARAMETERS, is_random
from localneuron.libraries.sharded.builder import BaseModelInstance
from localneuron.libraries.sharded.nodes import Nodes

CONTEXT_ENCODING_MODEL_TAG = "context_encoding_model"
TOKEN_GENERATION_MODEL_TAG = "token_generation_model"
SPECULATION_MODEL_TAG = "speculation_model"
MEDUSA_MODEL_TAG = "medusa_speculation_model"
FUSED_SPECULATION_MODEL_TAG = "fused_speculation_model"

_EXECUTION = differences.IgnoredOption(
    "`pipeline_execution` and `return_ranked_to_cpu` of `ModelWrapper`",
    "Every call's results go to the host.",
)


def invalid_inputs(cause: str, fix: str = "") -> DeviceValueError:
    return DeviceValueError("Invalid inputs for the model", cause=cause, fix=fix)


def generate_buckets(min_length: int, max_length: int) -> list[int]:
    """Return powers of two and then `max_length`, leaving out a power that is close below it."""
    return [2**power for power in range(int(math.log2(min_length)), round(math.log2(max_length)))] + [
        max_length
    ]


def _cast(module: nn.Module, dtype: torch.dtype) -> None:
    for name, weight in module.named_parameters():
        if weight.is_floating_point() and weight.itemsize > 1 and not name.endswith("scale"):
            weight.data = weight.data.to(dtype)


class DecoderModelInstance(BaseModelInstance):
    def __init__(self, model_cls: Any, config: InferenceConfig, **kwargs: Any) -> None:
        super().__init__(None, {})
        self.model_cls = model_cls
        self.config = config
        self.neuron_config = config.neuron_config
        self.kwargs = kwargs

    def load_module(self) -> None:
        self.module = self.model_cls(self.config, **self.kwargs)
        if self.neuron_config.cast_type == "config":
            for part in self.module.modules():  # A draft comes after its target, and has its own type.
                if settings := getattr(part, "neuron_config", None) or (
                    part is self.module and self.neuron_config
                ):
                    _cast(part, settings.torch_dtype)

    def get(self, bucket_rank: int, **kwargs: Any) -> tuple[nn.Module, Mapping[Tensor, int]]:
        return self.module, self.module.aliases() if hasattr(self.module, "aliases") else {}


class ModelWrapper(nn.Module):
    """One of an application's models. Once that is loaded, `model` runs the graphs."""

    def __init__(
        self,
        config: InferenceConfig,
        model_cls: Any,
        tag: str = "",
        compiler_args: str | None = None,
        priority_model_idx: int | None = None,
        model_init_kwargs: Mapping[str, Any] | None = None,
        pipeline_execution: bool = False,
        return_ranked_to_cpu: bool = False,
    ) -> None:
        super().__init__()
        options.note_set(
            _EXECUTION, pipeline_execution=pipeline_execution, return_ranked_to_cpu=return_ranked_to_cpu
        )
        self.config, self.neuron_config, self.model_cls = config, config.neuron_config, model_cls
        self.tag, self.compiler_args, self.priority_model_idx = tag, compiler_args, priority_model_idx
        self.model_init_kwargs = dict(model_init_kwargs or {})
        self.model: Any = None
        self.nodes: Nodes | None = None
        self.takes_embeddings = False  # If so, each bucket has a second graph that takes them for the ids.

    def extents(self) -> list[tuple[int, int]]:
        """Return each graph's number of new tokens, and of positions that they attend to."""
        settings = self.neuron_config
        if not settings.is_prefill_stage:
            return [(settings.n_active_tokens, bucket) for bucket in settings.buckets]
        has_prefix = settings.is_prefix_caching or settings.is_chunked_prefill
        prefixes = sorted({0, *(settings.prefix_buckets or ())}) if has_prefix else [0]
        return [(bucket, bucket + prefix) for bucket in settings.buckets for prefix in prefixes]

    def blank_inputs(self, tokens: int, length: int, is_embedded: bool = False) -> list[Tensor]:
        """Make example ids, mask, positions, cache rows, sampling parameters, adapters and block table."""
        settings = self.neuron_config
        batch, draws = settings.batch_size, max(settings.speculation_length, 1)
        draws = tokens if self.tag == MEDUSA_MODEL_TAG else draws
        shapes = [(batch, tokens), (batch, length), (batch, tokens), (batch,), (batch,)]
        shapes += [(batch, share(length, settings.pa_block_size))] if settings.is_block_kv_layout else []
        inputs = [torch.zeros(shape, dtype=torch.int32) for shape in shapes]
        inputs.insert(4, torch.ones(batch, PARAMETERS + draws, dtype=torch.float32))
        if is_embedded:
            inputs[0] = torch.zeros(batch, tokens, self.config.hidden_size, dtype=settings.torch_dtype)
        return [*inputs, *self.blank_extras()]

    def blank_extras(self) -> list[Tensor]:
        """Make examples of the inputs that only this kind of model has, with a row for each sequence."""
        if self.tag != MEDUSA_MODEL_TAG:
            return []
        path, nodes = self.neuron_config.num_medusa_heads + 1, self.neuron_config.n_active_tokens
        return [torch.zeros(1, *shape, dtype=torch.int32) for shape in ((path,), (path,), (nodes, nodes))]

    def input_generator(self) -> list[tuple[Tensor, ...]]:
        kinds = (False, True) if self.takes_embeddings else (False,)
        return [tuple(self.blank_inputs(*extent, kind)) for kind in kinds for extent in self.extents()]

    def get_model_instance(self) -> BaseModelInstance:
        return DecoderModelInstance(self.model_cls, self.config, **self.model_init_kwargs)

    def is_neuron(self) -> bool:
        return self.model is not None and not self.neuron_config.on_cpu

    def _forward(self, *args: Tensor) -> Any:
        if self.model is None:
            raise DeviceError(
                "Forward called before load. Run load() or load_state_dict() making calling forward",
                cause="the model is not on the device",
                fix="Call load(compiled_model_path) first.",
            )
        return self.model(*args)

    def forward(self, *args: Tensor) -> Any:
        return self._forward(*args)


@dataclass(frozen=True)
class Requests:
    """A batch of sequences to run. Each tensor has one row for each sequence."""

    ids: Tensor  # The new tokens or their embeddings, then padding.
    starts: Tensor  # The position of the first.
    ends: Tensor  # The position after the last that the graph will write.
    rows: Tensor  # In the KV cache.
    sampling: Tensor
    adapters: Tensor
    blocks: Tensor | None = None
    extras: tuple[Tensor, ...] = ()  # See `ModelWrapper.blank_extras`.

    def part(self, rows: slice | Tensor) -> "Requests":
        tensors = (getattr(self, each.name) for each in fields(self)[:-1])
        parts: list[Any] = [None if x is None else x[rows] for x in tensors]
        return Requests(*parts, tuple(x[rows] for x in self.extras))  # type: ignore[call-arg]


def _bucket(wrapper: ModelWrapper, needed: int, sizes: list[int]) -> int:
    if needed > max(sizes):
        raise DeviceValueError(
            f"Input len {needed} exceeds largest bucket ({max(sizes)}) for {wrapper.tag}",
            cause=f"the buckets are {sorted(set(sizes))}",
            fix="Shorten the sequence, or compile with a larger seq_len or larger buckets.",
        )
    return min(size for size in sizes if size >= needed)


def _fit_prefill(wrapper: ModelWrapper, requests: Requests) -> tuple[Requests, int, int]:
    """Choose a prefill bucket. `ids` are chunks, or whole prompts that are cached up to `starts`."""
    extents, is_chunk = wrapper.extents(), wrapper.neuron_config.is_chunked_prefill
    tokens = _bucket(wrapper, int((requests.ends - requests.starts).max()), [size for size, _ in extents])
    # Fill what would be padding with the end of the cached prefix.
    starts = requests.starts if is_chunk else (requests.ends - tokens).clamp(min=0)
    prefix = _bucket(wrapper, int(starts.max()), [length - size for size, length in extents])
    columns = (starts[:, None] * (not is_chunk) + torch.arange(tokens)).clamp(max=requests.ids.shape[1] - 1)
    ids = requests.ids[torch.arange(len(starts))[:, None], columns]
    return replace(requests, ids=ids, starts=starts), tokens, tokens + prefix


def _fit_decode(wrapper: ModelWrapper, requests: Requests) -> tuple[Requests, int, int]:
    """Choose a decode bucket. Speculation may run past the last one, and those tokens are dropped."""
    sizes = wrapper.neuron_config.buckets
    needed = max(int(requests.starts.max()) + 1, min(int(requests.ends.max()), max(sizes)))
    return requests, wrapper.neuron_config.n_active_tokens, _bucket(wrapper, needed, sizes)


def _run_batch(wrapper: ModelWrapper, requests: Requests) -> list[Tensor]:
    settings: Any = wrapper.neuron_config
    requests, tokens, length = (_fit_prefill if settings.is_prefill_stage else _fit_decode)(wrapper, requests)
    inputs, count = wrapper.blank_inputs(tokens, length, requests.ids.is_floating_point()), len(requests.ids)
    ids, mask, positions, rows, sampling, adapters, *more = inputs
    if settings.batch_size == settings.kv_cache_batch_size and requests.blocks is None:
        # Each sequence goes in its own row of the cache, which the graph then reads without a gather.
        places, rows[:] = requests.rows, torch.arange(len(rows))
    else:
        places, taken = torch.arange(count), requests.rows.tolist()
        rows[:] = torch.tensor(
            [*taken, *(row for row in range(len(rows) + count) if row not in taken)][: len(rows)]
        )
    ids[places] = requests.ids.to(ids.dtype)
    mask[places] = (torch.arange(length) < requests.ends[:, None]).int()
    positions[places] = (requests.starts[:, None] + torch.arange(tokens)).int()
    adapters[places], sampling[places, :PARAMETERS] = requests.adapters.int(), requests.sampling.float()
    if is_random(drawing := settings.on_device_sampling_config):
        sampling[:, PARAMETERS:] = 0.5 if drawing.deterministic else torch.rand_like(sampling[:, PARAMETERS:])
        if wrapper.nodes:  # The device's cores agree on a token, whatever their hosts' seeds.
            sampling[:, PARAMETERS:] = wrapper.nodes.from_first(sampling[:, PARAMETERS:])
    if requests.blocks is not None:
        given = requests.blocks[:, : more[0].shape[1]].clamp(min=0)
        more.pop(0)[places, : given.shape[1]] = given.int()
    for blank, extra in zip(more, requests.extras, strict=False):
        blank[places] = extra.to(blank.dtype)
    outputs = wrapper(*inputs)
    return [x[places] for x in ([outputs] if isinstance(outputs, Tensor) else outputs)]


def run(wrapper: ModelWrapper, requests: Requests) -> list[Tensor]:
    """Run the requests, in several executions if they exceed the compiled batch size."""
    batch, count = wrapper.neuron_config.batch_size, len(requests.ids)
    if count <= batch:
        return _run_batch(wrapper, requests)
    parts = [
        _run_batch(wrapper, requests.part(slice(start, start + batch))) for start in range(0, count, batch)
    ]
    return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]
