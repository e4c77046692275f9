"""Find a language model's structure by watching transformers run a few tokens through it, on meta tensors.

Each kind of layer runs once. What it multiplies and what it caches tell its blocks apart, so nothing here
knows a model by name.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from localneuron.analysis.sizing import configs
from localneuron.analysis.sizing.quantization import Checkpoint
from localneuron.analysis.sizing.structure import (
    Attention,
    Block,
    Experts,
    LatentAttention,
    Layer,
    Mlp,
    Recurrence,
    Shape,
    Structure,
    Vision,
)
from localneuron.errors import InputError, NotBuiltError

_TOKENS = 13  # No model has a dimension of this size, so a shape shows which dimensions count tokens.
_DEFAULT_PIXELS = 896  # For an encoder that takes any size.
_PRODUCTS = frozenset("matmul __matmul__ bmm baddbmm".split())
_READS = {"item": 0, "__bool__": False, "__int__": 0, "__index__": 0, "__float__": 0.0}


class _Matrix(NamedTuple):
    name: str
    inputs: int
    outputs: int
    read: Tensor

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]


class _Scores(NamedTuple):
    heads: int
    key_size: int
    value_size: int = 0


class _Cached(NamedTuple):
    tensor: Tensor
    window: int | None

    @property
    def grows(self) -> bool:
        return self.tensor.dim() > 2 and self.tensor.shape[-2] == _TOKENS


@dataclass
class _Trace:
    """What one layer did, in order."""

    name: str
    module: nn.Module
    count: int = 0
    events: list[_Matrix | _Scores] = field(default_factory=list)
    cached: list[_Cached] = field(default_factory=list)
    result: Any = None
    has_failed: bool = False


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _held_by(value: Any, path: tuple = (), window: int | None = None) -> Iterator[tuple[tuple, _Cached]]:
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.dim() > 1:
            yield path, _Cached(value, window)
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _held_by(part, (*path, key), window)
    elif any("Cache" in kind.__name__ for kind in type(value).__mro__):
        yield from _held_by(vars(value), path, getattr(value, "sliding_window", None))


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace: _Trace | None = None
        self.scores: _Scores | None = None
        self.is_normalized = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS and args[0].is_meta:  # A check of values, which meta tensors lack.
            return _READS[name]
        result = func(*args, **kwargs or {})
        if name == "softmax" and self.scores and result.dim() > 2:
            self.is_normalized = True
        elif name in _PRODUCTS and self.trace and result.dim() > 2:
            left = kwargs["batch1"] if kwargs and "batch1" in kwargs else args[-2]
            if self.scores and self.is_normalized:
                self.trace.events.append(self.scores._replace(value_size=result.shape[-1]))
                self.scores, self.is_normalized = None, False
            elif result.shape[-1] == _TOKENS and result.numel() % _TOKENS**2 == 0:
                self.scores = _Scores(result.numel() // _TOKENS**2, left.shape[-1])
        return result

    def matrix(self, name: str, module: Any, args: tuple, _result: Any) -> None:
        if self.trace and args and args[0].shape[-1] in module.weight.shape:
            inputs = args[0].shape[-1]
            self.trace.events.append(_Matrix(name, inputs, module.weight.numel() // inputs, args[0]))

    def layer(self, trace: _Trace, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if trace.result is None:
            caches = [x for x in (*args, *kwargs.values()) if "Cache" in type(x).__name__]
            before, self.trace, self.scores = dict(_held_by(caches)), trace, None
            trace.result, self.trace = forward(*args, **kwargs), None
            trace.cached = [held for path, held in _held_by(caches) if path not in before]
        return trace.result


def _layers(model: Any) -> list[tuple[str, nn.Module]]:
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    lists = [x for x in decoder.modules() if isinstance(x, nn.ModuleList)]
    lists = lists or [x for x in model.modules() if isinstance(x, nn.ModuleList)]
    # An encoder's layers may be among them.
    depth = _first([model.config.get_text_config(decoder=True)], "num_hidden_layers")
    largest = max(lists, key=lambda layers: (len(layers) == depth, _count(layers)))
    name = next(name for name, module in model.named_modules() if module is largest)
    return [(f"{name}.{number}", layer) for number, layer in enumerate(largest)]


def _signature(layer: nn.Module, kind: Any) -> tuple:
    """What layers that cost the same have in common."""
    settings = [
        (name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | str) or (isinstance(value, int) and "window" in name)
    ]
    return kind, tuple((name, x.shape) for name, x in layer.named_parameters()), tuple(settings)


def _expert_modules(layer: nn.Module, width: int) -> Iterator[tuple[str, nn.Module]]:
    for name, child in layer.named_children():
        stacks = (
            x
            for x in child.parameters(recurse=False)
            if x.dim() == 3 and width in x.shape[1:] and min(x.shape) > 1
        )
        if name == "experts" or (next(stacks, None) is not None and _first([child], "num_experts")):
            yield name, child
        else:
            yield from ((f"{name}.{inner}", x) for inner, x in _expert_modules(child, width))


def _setting(owner: Any, name: str) -> Any:
    # Not `getattr`, which raises for a config's field that some layers override.
    return vars(owner).get(getattr(owner, "attribute_map", {}).get(name, name))


def _first(owners: list[Any], names: str) -> Any:
    found = (_setting(owner, name) for name in names.split() for owner in owners)
    return next((value for value in found if type(value) is int and value > 0), None)


def _experts(layer: nn.Module, modules: list[nn.Module], config: Any, width: int) -> Experts:
    weights = [x for module in modules for x in module.parameters()]
    owners = [*layer.modules(), config]
    count = next((len(x) for x in weights if x.dim() == 3), None)
    count = (
        count
        or _first(owners, "num_experts num_local_experts moe_num_experts")
        or len(list(modules[0].children()))
    )
    active = _first(owners, "top_k num_experts_per_tok moe_top_k moe_topk top_k_experts") or 1
    return Experts(count, min(active, count), max(sum(x.numel() for x in weights) // (3 * count * width), 1))


def _branches(events: list[_Matrix | _Scores], width: int) -> Iterator[tuple[list[_Matrix], _Scores | None]]:
    """Split a layer at each matrix that writes to the residual stream: the last of its module to do so."""
    last = {x.owner: x for x in events if isinstance(x, _Matrix) and x.outputs == width}
    matrices: list[_Matrix] = []
    scores = None
    for event in events:
        if isinstance(event, _Scores):
            scores = event
            continue
        matrices.append(event)
        is_last = last.get(event.owner) is event
        if event.outputs == width and (scores or is_last) and event.read is not matrices[0].read:
            yield matrices, scores
            matrices, scores = [], None


def _attention(
    trace: _Trace, matrices: list[_Matrix], scores: _Scores, cached: list[_Cached], model: "_Model"
) -> Shape:
    size = (scores.key_size + scores.value_size) // 2
    keys = cached[0].tensor if cached else None
    ups = [x for x in matrices[:-1] if x.read is not matrices[0].read and x.outputs % scores.heads == 0]
    if keys is not None and (
        up := next((x for x in ups if x.inputs == keys.shape[-1] != scores.key_size), None)
    ):
        rank = next((x.inputs for x in ups if x is not up and x.outputs == scores.heads * scores.key_size), 0)
        latent = sum(x.tensor.numel() for x in cached) // _TOKENS
        return LatentAttention(*scores, latent, rank, up.outputs // scores.heads, up.inputs)
    kv_heads = (
        keys.numel() // (_TOKENS * scores.key_size)
        if keys is not None
        else _first([model.config], "num_key_value_heads")
    )
    kv_heads = kv_heads if kv_heads and scores.heads % kv_heads == 0 else scores.heads
    window = cached[0].window if cached else _first(list(trace.module.modules()), "sliding_window")
    norms = any(
        x.shape == (scores.key_size,) and "norm" in name for name, x in trace.module.named_parameters()
    )
    return Attention(
        scores.heads, kv_heads, size, window, model.has_rotary, norms, bool(cached) or not model.caches
    )


class _Model(NamedTuple):
    config: Any
    width: int
    has_rotary: bool
    caches: bool
    checkpoint: Checkpoint


def _layer(trace: _Trace, model: _Model) -> Layer:
    width, found = model.width, dict(_expert_modules(trace.module, model.width))
    experts = _experts(trace.module, list(found.values()), model.config, width) if found else None
    routers = (1, experts.total) if experts else ()
    writers = {x.owner for x in trace.events if isinstance(x, _Matrix) and x.outputs == width}
    events = [
        x for x in trace.events if isinstance(x, _Scores) or x.outputs not in routers or x.owner in writers
    ]
    branches = list(_branches(events, width))
    growing, states = [x for x in trace.cached if x.grows], [x.tensor for x in trace.cached if not x.grows]
    each = len(growing) // max(sum(bool(scores) for _, scores in branches), 1)
    blocks = []
    for matrices, scores in branches:
        inner = matrices[-1].inputs
        projected = sum(x.inputs * x.outputs for x in matrices[:-1]) // width
        shape: Shape
        if scores:
            shape, growing = _attention(trace, matrices, scores, growing[:each], model), growing[each:]
        elif states:
            size = max(x.numel() for x in states) // inner
            shape, states = Recurrence(projected, inner, sum(x.nbytes for x in states), max(size, 1)), []
        else:
            shape = Mlp(inner, projected >= 2 * inner)
        blocks.append(Block(shape, model.checkpoint.quantizes(matrices[-1].name)))
    if trace.has_failed and (heads := _first([model.config], "num_attention_heads")):
        kv_heads = _first([model.config], "num_key_value_heads") or heads
        size = _first([model.config], "head_dim") or width // heads
        blocks.append(Block(Attention(heads, kv_heads if heads % kv_heads == 0 else heads, size)))
    if experts:
        blocks.append(Block(experts, model.checkpoint.quantizes(f"{trace.name}.{next(iter(found))}")))
    matrices_held = sum(x.numel() for x in trace.module.parameters() if x.dim() > 1)
    return Layer(tuple(blocks), matrices_held - sum(block.shape.weights(width) for block in blocks))


def _run(model: Any, config: Any, width: int, notes: list[str]) -> list[_Trace]:
    watcher, traces = _Watcher(), dict[tuple, _Trace]()
    kinds = getattr(config, "layer_types", None) or ()
    for number, (name, layer) in enumerate(_layers(model)):
        trace = traces.setdefault(_signature(layer, tuple(kinds[number : number + 1])), _Trace(name, layer))
        trace.count += 1
        layer.forward = partial(
            watcher.layer, trace, trace.module.forward if trace.count == 1 else layer.forward
        )
        if trace.count > 1:
            continue
        for _, experts in _expert_modules(
            layer, width
        ):  # Their work depends on values, and their weights tell it.
            experts.forward = lambda x, *_args, **_kwargs: torch.empty_like(x)
        for inner, module in layer.named_modules():
            weight = module._parameters.get("weight")
            if weight is not None and weight.dim() == 2 and not isinstance(module, nn.Embedding):
                module.register_forward_hook(partial(watcher.matrix, f"{name}.{inner}"))
    try:
        with torch.no_grad(), torch.device("meta"), watcher:
            model(input_ids=torch.zeros(1, _TOKENS, dtype=torch.long), use_cache=True)
        if all(trace.result is None for trace in traces.values()):
            raise LookupError("text does not pass through its largest stack of layers")
    except Exception as error:  # Some code needs values. Its weights still tell most of what matters.
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:120]
        notes.append(
            f"transformers cannot run it on shapes alone ({reason}), so its attention is read from the "
            "config."
        )
        for trace in (trace for trace in traces.values() if trace.result is None):
            trace.events, trace.has_failed = [], True
    return list(traces.values())


def _built(kind: Any, config: Any, subject: str, notes: list[str]) -> Any:
    text = config.get_text_config(decoder=True)
    try:
        return configs.build(kind, config, subject, attn_implementation="eager")
    except InputError as error:
        if (
            text is config
            or not isinstance(error.__cause__, ImportError)
            or not (decoder := configs.generator_class(text))
        ):
            raise
    notes.append("Its image or audio encoder needs a package that is not installed, and is not counted.")
    return configs.build(decoder, text, subject, attn_implementation="eager")


def _vision(config: Any) -> Vision | None:
    """Read a vision transformer from its config, since every family's code takes images in its own form."""
    own = [config.vision_config] if getattr(config, "vision_config", None) else []
    names = (
        "embed_dim hidden_size",
        "num_attention_heads num_heads attention_heads",
        "num_hidden_layers depth",
        "patch_size",
    )
    width, heads, depth, patch = sizes = [_first(own, each) for each in names]
    if not all(sizes):
        return None
    attention = Attention(heads, heads, max(width // heads, 1), has_rotary=False)
    layer = Layer(
        (Block(attention, False), Block(Mlp(_first(own, "intermediate_size") or 4 * width, False), False))
    )
    layers = Structure("", width, 1, ((layer, depth),), 0, has_layer_norm=True)
    return Vision(layers, patch, _first(own, "image_size") or _DEFAULT_PIXELS)


def structure_of(kind: Any, config: Any, checkpoint: Checkpoint, subject: str, notes: list[str]) -> Structure:
    model, text = _built(kind, config, subject, notes), config.get_text_config(decoder=True)
    with configs.asking_transformers(
        f"Cannot size a {config.model_type}", "its layers are of an unknown form", NotBuiltError
    ):
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        width, vocabulary = _first([text], "hidden_size") or embedding.weight.shape[1], len(embedding.weight)
        traces = _run(model, text, width, notes)
        has_rotary = any("inv_freq" in name for name, _ in model.named_buffers())
        caches = any(x.grows for trace in traces for x in trace.cached)
        layers = Counter[Layer]()
        for trace in traces:
            layers[_layer(trace, _Model(text, width, has_rotary, caches, checkpoint))] += trace.count
    is_tied = head is None or getattr(head, "weight", None) is embedding.weight
    tables = (x for x in model.get_decoder().modules() if isinstance(x, nn.Embedding) and x is not embedding)
    learned = 0 if has_rotary else next((len(x.weight) for x in tables if x.weight.shape[1] == width), 0)
    parameters = _count(model)
    counted = (
        sum(trace.count * _count(trace.module) for trace in traces)
        + ((2 - is_tied) * vocabulary + learned) * width
    )
    positions = _first([text], "max_position_embeddings")
    return Structure(
        config.model_type,
        width,
        vocabulary,
        tuple(layers.items()),
        parameters,
        is_tied,
        has_layer_norm=any(isinstance(x, nn.LayerNorm) for x in traces[0].module.modules()),
        learned_positions=learned,
        other_weights=parameters - counted,
        positions=positions,
        text_model_type=text.model_type,
        quantization=checkpoint.format,
        vision=_vision(config),
        notes=tuple(notes),
    )
