"""The traced models that were measured, on meta tensors, as the workloads of the cost model."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

from calibration import saved
from localneuron.analysis.prediction import options_for
from localneuron.compiler import cost
from localneuron.compiler.cost import Machine
from localneuron.compiler.cost.timing import Workload
from localneuron.compiler.program import Program, Role
from localneuron.errors import DeviceWarning
from localneuron.frontends.torch.trace import record
from localneuron.libraries.decoder.graphs import Gradients
from localneuron.libraries.nxd.groups import RecordedGroup
from localneuron.targets.instances import INSTANCE_TYPES

_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
_RESNETS = {
    "resnet18": {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"},
    "resnet34": {"depths": [3, 4, 6, 3], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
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
_CLIP_LARGE_TEXT = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
_PROMPTS = 100, 8  # CLIP's class prompts. Their length is not published.
PERCEIVER_CHUNKS = 128  # In which the multimodal model's published recipe decodes a video.
_VGGS = {"vgg11": (1, 1, 2, 2, 2), "vgg16": (2, 2, 3, 3, 3)}
_DINOS = {  # Width, depth and heads.
    "dinov3-vits16": (384, 12, 6),
    "dinov3-vitb16": (768, 12, 12),
    "dinov3-vitl16": (1024, 24, 16),
    "dinov3-vith16plus": (1280, 32, 20),
}
_CONVNEXTS = {
    "convnext-tiny": {},
    "convnext-base": {"depths": [3, 3, 27, 3], "hidden_sizes": [128, 256, 512, 1024]},
}


class Call(NamedTuple):
    workload: Workload
    host_bytes: int
    trained_bytes: int
    projections: int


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


def _encoder(family: str, task: str) -> nn.Module:
    base = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    config = {
        "bert-base": hf.BertConfig,
        "bert-large": lambda: hf.BertConfig(**_LARGE),
        "albert": lambda: hf.AlbertConfig(**base),
        "distilbert": hf.DistilBertConfig,
        "electra": lambda: hf.ElectraConfig(embedding_size=768, **base),
        "roberta-base": hf.RobertaConfig,
        "roberta-large": lambda: hf.RobertaConfig(**_LARGE),
        "xlm-roberta": lambda: hf.XLMRobertaConfig(vocab_size=250002),
    }[family]()
    return getattr(hf, task or "AutoModelForSequenceClassification").from_config(config)


def _vgg(depths: tuple[int, ...]) -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for depth, width in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            layers += nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()
            channels = width
        layers.append(nn.MaxPool2d(2))
    head = nn.Linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)
    return nn.Sequential(*layers, nn.Flatten(), *head)


class _UNet(nn.Module):
    """Ronneberger's U-Net, with padding and batch normalisation."""

    def __init__(self) -> None:
        super().__init__()

        def convolution(inputs: int, outputs: int) -> tuple[nn.Module, ...]:
            return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

        def block(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(*convolution(inputs, outputs), *convolution(outputs, outputs))

        widths = 64, 128, 256, 512
        self.first, self.last = block(3, 64), nn.Conv2d(64, 2, 1)
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), block(n, 2 * n)) for n in widths)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in reversed(widths))
        self.up = nn.ModuleList(block(2 * n, n) for n in reversed(widths))

    def forward(self, images: Tensor) -> Tensor:
        levels = [self.first(images)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([levels.pop(), widen(x)], 1))
        return self.last(x)


def _vision(family: str) -> nn.Module | None:
    if family in _VGGS:
        return _vgg(_VGGS[family])
    if family == "unet":
        return _UNet()
    if family in _RESNETS:
        config = hf.ResNetConfig(num_labels=1000, **_RESNETS[family])
        return _Calling(hf.ResNetForImageClassification(config), _logits)
    if family == "vit-base":
        return _Calling(hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)), _logits)
    if family in _CONVNEXTS:
        return _Calling(hf.ConvNextModel(hf.ConvNextConfig(**_CONVNEXTS[family])), _pooled)
    if family in _DINOS:
        width, depth, heads = _DINOS[family]
        config = hf.DINOv3ViTConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=depth,
            num_attention_heads=heads,
            num_register_tokens=4,
            use_gated_mlp=family.endswith("plus"),
        )
        return _Calling(hf.DINOv3ViTModel(config), _pooled)
    return None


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


def _pooled(model: nn.Module, *inputs: Tensor) -> Tensor:
    return model(*inputs).pooler_output


def _inference(family: str, variant: str, batch: int, length: int) -> tuple[nn.Module, tuple]:
    images = _floats(batch, 3, 224, 224)
    if model := _vision(family):
        return model, (images,)
    if family == "wav2vec2-large":
        config = hf.Wav2Vec2Config(feat_extract_norm="layer", do_stable_layer_norm=True, **_LARGE)
        model = hf.Wav2Vec2ForAudioFrameClassification(config)
        nn.utils.parametrize.remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")
        return _Calling(model, _logits), (_floats(batch, length),)
    if family.startswith("clip"):
        large = {"text_config": _CLIP_LARGE_TEXT, "vision_config": _LARGE | {"patch_size": 14}}
        config = hf.CLIPConfig(**large if family == "clip-large" else {})
        prompts = (batch, length) if length else _PROMPTS
        return _Calling(hf.CLIPModel(config), _clip), (images, _ids(*prompts), _ids(*prompts))
    if family == "perceiver" and variant in _PERCEIVERS:
        return _Calling(_PERCEIVERS[variant](hf.PerceiverConfig(**_VISION_PERCEIVER)), _logits), (images,)
    if family == "perceiver":
        return _multimodal(variant)
    if family == "t5":
        return _t5(variant, 8, length)
    return _Calling(_encoder(family, variant), _logits), (_ids(batch, length), _ids(batch, length))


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


@cache
def call(
    family: str, variant: str, batch: int, length: int, instance: str, flags: str = "", trained_in: str = ""
) -> Call:
    """An inference call or, with `trained_in` a dtype, a forward and backward pass."""
    machine = Machine.of(INSTANCE_TYPES[instance])
    options = options_for(machine.instance, flags.split())

    def program() -> Program:
        with torch.device("meta"):
            if trained_in:
                model, inputs = _training(family, variant, batch, length, getattr(torch, trained_in))
            else:
                model, inputs = _inference(family, variant, batch, length)
                model.eval()
        with warnings.catch_warnings(action="ignore", category=DeviceWarning):  # They are about values.
            return record(model, inputs, options, separate_weights=bool(trained_in))

    def fused() -> Call:
        found = saved.recorded(key, program)
        nodes = *(found.graph.inputs[i] for i in found.indices(Role.INPUT)), *found.graph.outputs
        weights = sum(found.parameters[i].type.nbytes for i in found.indices(Role.SEPARATED))
        workload = Workload.of(cost.stages_of(found, machine))
        return Call(workload, sum(x.type.nbytes for x in nodes), weights, cost.projections_of(found))

    key = family, variant, batch, length, options.auto_cast, trained_in
    return saved.fused((*key, machine.instance.chip.core_version), fused)
