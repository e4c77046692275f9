"""The models that AWS measured, on meta tensors, as the workloads of the cost model."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

from localneuron.analysis.prediction import options_for
from localneuron.analysis.sizing import Job, precision_named
from localneuron.compiler import cost
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import Workload
from localneuron.compiler.program import Program, Role
from localneuron.frontends.torch.trace import record
from localneuron.graph import mlir, printer, reader
from localneuron.libraries.decoder.config import read_config
from localneuron.libraries.decoder.graphs import Gradients
from localneuron.libraries.nxd.groups import RecordedGroup
from localneuron.targets.instances import INSTANCE_TYPES

_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
_RESNETS = {
    "resnet18": {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet152": {"depths": [3, 8, 36, 3]},
}
_VISION_PERCEIVER = {
    "num_latents": 512,
    "d_latents": 1024,
    "num_blocks": 8,
    "num_self_attends_per_block": 6,
    "num_cross_attention_heads": 1,
    "image_size": 224,
    "num_labels": 1000,
}
_PERCEIVERS = {
    "learned": hf.PerceiverForImageClassificationLearned,
    "fourier": hf.PerceiverForImageClassificationFourier,
    "conv": hf.PerceiverForImageClassificationConvProcessing,
}
_PROMPTS = 100, 8  # CLIP's class prompts. Their length is not published.
PERCEIVER_CHUNKS = 128  # In which the multimodal model's published recipe decodes a video.
_DECODER_KEYS = (
    "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
)
_DECODERS = {
    "Llama-2-7b": (32, 4096, 32, 32, 11008, 32000),
    "Llama-2-70b": (80, 8192, 64, 8, 28672, 32000),
    "8B": (32, 4096, 32, 8, 14336, 128256),
    "70B": (80, 8192, 64, 8, 28672, 128256),
    "405B": (126, 16384, 128, 8, 53248, 128256),
}

saved_in: Path | None = None  # A folder of one's own that keeps recorded graphs between runs.


class Call(NamedTuple):
    workload: Workload
    host_bytes: int


def _ids(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.int64, device="meta")


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


def _encoder(family: str) -> nn.Module:
    base = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    config = {
        "bert-base": hf.BertConfig,
        "bert-large": lambda: hf.BertConfig(**_LARGE),
        "albert": lambda: hf.AlbertConfig(**base),
        "electra": lambda: hf.ElectraConfig(embedding_size=768, **base),
        "roberta-base": hf.RobertaConfig,
    }[family]()
    return hf.AutoModelForSequenceClassification.from_config(config)


def _multimodal(part: str) -> tuple[nn.Module, tuple]:
    config = hf.PerceiverConfig(
        num_latents=784,
        d_latents=512,
        num_self_attends_per_block=8,
        num_cross_attention_heads=1,
        image_size=224,
    )
    config.num_labels = 700
    model = hf.PerceiverForMultimodalAutoencoding(config).perceiver
    pixels, samples = 16 * 224 * 224, 30720 // config.samples_per_patch
    if part == "encoder":
        inputs = _floats(1, pixels // 16 + samples + 1, model.input_preprocessor.num_channels)
        return _Calling(model, lambda m, x: m.encoder(m.embeddings(1), inputs=x)[0]), (inputs,)
    shape = 1, (pixels + samples) // PERCEIVER_CHUNKS + 1, model.decoder.num_query_channels
    model.register_buffer("query", _floats(*shape))
    # The queries are made on the device, from positions that the host sends.
    inputs = _floats(1, 784, 512), _floats(1, shape[1], 1)
    return _Calling(model, lambda m, z, at: m.decoder(m.query + at, z).logits[..., :3]), inputs


def _t5(part: str, degree: int, length: int) -> tuple[nn.Module, tuple]:
    """One core's share of T5-3B: the encoder with the cross-attention's keys, or one step of the decoder."""
    heads, size, layers = 32 // degree, 128, 24
    config = hf.T5Config(
        d_model=1024,
        d_kv=size,
        d_ff=16384 // degree,
        num_layers=layers,
        num_heads=heads,
        vocab_size=32128 // degree,
    )
    model, group = hf.T5ForConditionalGeneration(config), RecordedGroup((tuple(range(degree)),), 0)
    for name, module in model.named_modules():
        if name.endswith((".o", ".wo")):
            module.register_forward_hook(lambda _module, _inputs, y: group.all_reduce(y))
    if part == "encoder":
        return _Calling(model, lambda m, ids: m.encoder(ids)[0]), (_ids(1, length),)
    model.register_buffer("caches", _floats(layers, 4, 1, heads, length, size))

    def attend(attention: Any, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        weights = (attention.q(x).view(1, heads, 1, size) @ keys.mT).softmax(-1)
        return attention.o((weights @ values).view(1, 1, -1))

    def step(m: Any, ids: Tensor) -> Tensor:
        x = m.shared(ids)
        for block, held in zip(m.decoder.block, m.caches, strict=True):
            own, cross, mlp = block.layer
            normed, attention = own.layer_norm(x), own.SelfAttention
            new = (f(normed).view(1, heads, 1, size) for f in (attention.k, attention.v))
            keys, values = (torch.cat([old[:, :, 1:], row], 2) for old, row in zip(held, new, strict=False))
            x = x + attend(attention, normed, keys, values)
            x = mlp(x + attend(cross.EncDecAttention, cross.layer_norm(x), held[2], held[3]))
        return group.all_gather(m.lm_head(m.decoder.final_layer_norm(x)), 2)

    return _Calling(model, step), (_ids(1, 1),)


def _clip(model: Any, images: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    return model(input_ids=ids, pixel_values=images, attention_mask=mask).logits_per_image


def _logits(model: nn.Module, *inputs: Tensor) -> Tensor:
    return model(*inputs)[0]


def _inference(family: str, variant: str, batch: int, length: int) -> tuple[nn.Module, tuple]:
    images = _floats(batch, 3, 224, 224)
    if family in _RESNETS:
        config = hf.ResNetConfig(num_labels=1000, **_RESNETS[family])
        return _Calling(hf.ResNetForImageClassification(config), _logits), (images,)
    if family == "clip-base":
        prompts = (batch, length) if length else _PROMPTS
        return _Calling(hf.CLIPModel(hf.CLIPConfig()), _clip), (images, _ids(*prompts), _ids(*prompts))
    if family == "perceiver" and variant in _PERCEIVERS:
        return _Calling(_PERCEIVERS[variant](hf.PerceiverConfig(**_VISION_PERCEIVER)), _logits), (images,)
    if family == "perceiver":
        return _multimodal(variant)
    if family == "t5":
        return _t5(variant, 8, length)
    return _Calling(_encoder(family), _logits), (_ids(batch, length), _ids(batch, length))


def _training(
    family: str, variant: str, batch: int, length: int, dtype: torch.dtype
) -> tuple[nn.Module, tuple]:
    model, inputs = _inference(family, variant, batch, length)
    if family == "bert-large":
        model = _Calling(hf.BertForPreTraining(hf.BertConfig(**_LARGE)), _logits)

    def loss(*inputs: Tensor) -> Tensor:
        return model(*inputs).float().log_softmax(-1)[..., 0].mean()

    inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    return Gradients(model.to(dtype).train(), loss), inputs


def _program(key: tuple, make: Callable[[], Program]) -> Program:
    if saved_in is None:
        return make()
    path = saved_in / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}.mlirbc"
    if not path.exists():
        program = make()
        graph = mlir.to_portable(printer.to_text(program.graph, sources=False))
        path.write_bytes(json.dumps([p.role for p in program.parameters]).encode() + b"\n" + graph)
    roles, graph = path.read_bytes().split(b"\n", 1)
    program = Program.of(reader.read(mlir.parse_portable(graph)))
    parameters = (
        p._replace(role=Role(role)) for p, role in zip(program.parameters, json.loads(roles), strict=True)
    )
    return Program(program.graph, tuple(parameters))


@cache
def call(
    family: str, variant: str, batch: int, length: int, instance: str, flags: str = "", trained_in: str = ""
) -> Call:
    """An inference call or, with `trained_in` a dtype, a forward and backward pass."""
    machine = Machine.of(INSTANCE_TYPES[instance])
    options = options_for(machine.instance, flags.split())

    def make() -> Program:
        with torch.device("meta"):
            if trained_in:
                model, inputs = _training(family, variant, batch, length, precision_named(trained_in).dtype)
            else:
                model, inputs = _inference(family, variant, batch, length)
                model.eval()
        return record(model, inputs, options, separate_weights=bool(trained_in))

    program = _program((family, variant, batch, length, options.auto_cast, trained_in), make)
    nodes = *(program.graph.inputs[i] for i in program.indices(Role.INPUT)), *program.graph.outputs
    return Call(Workload.of(cost.stages_of(program, machine)), sum(node.type.nbytes for node in nodes))


@cache
def decoder_job(model: str, batch: int, length: int, prompt: int, dtype: str) -> Job:
    sizes = _DECODERS.get(model) or _DECODERS[model.rpartition("-")[2]]
    config = read_config({"model_type": "llama", **dict(zip(_DECODER_KEYS.split(), sizes, strict=True))})
    return Job(config, batch, length, prompt, precision_named(dtype))
