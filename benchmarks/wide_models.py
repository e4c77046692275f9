"""The architectures of `wide.py`, with random weights. This module imports nothing of localneuron's.

Each model takes tensors and gives one. An eager training step of a small one takes some tens of milliseconds.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]


class Subject(NamedTuple):
    library: str
    build: Callable[[Any], Built]  # Takes the imported library.
    group: str = "small"  # Or large, or fresh: kept aside, so that nothing is tuned for it.


class Call(nn.Module):
    """A library's model, called with named inputs, that gives its first output."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), return_dict=False)[0]


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], bidirectional: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2000, 128)
        self.layers = kind(128, 256, 2, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(256 * (1 + bidirectional), 2000)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(tokens))[0])


def library(name: str) -> ModuleType:
    """Import a library. timm wants torchvision only for data, and it must match PyTorch's build exactly."""
    if name != "timm" or name in sys.modules:
        return importlib.import_module(name)
    parts = "", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (nn.Module,), {}))
    stand_in.transforms = stand_in
    stand_in.ToTensor = object
    importlib.import_module("torch._dynamo")  # It must not meet the stand-in.
    sys.modules.update({f"torchvision{part}": stand_in for part in parts})
    try:
        return importlib.import_module(name)
    finally:
        for part in parts:
            del sys.modules[f"torchvision{part}"]


def _ids(*shape: int) -> Callable[[], Tensor]:
    return partial(torch.randint, 5, 1000, shape)


def _floats(*shape: int) -> Callable[[], Tensor]:
    return partial(torch.randn, shape)


def _called(model: nn.Module, inputs: dict[str, Callable[[], Tensor]]) -> Built:
    return Call(model, list(inputs)), tuple(make() for make in inputs.values())


def _hf(name: str, inputs: dict[str, Any], group: str = "small", **config: Any) -> Subject:
    def build(hf: Any) -> Built:
        kind = getattr(hf, name)
        return _called(kind(kind.config_class(**config)), inputs)

    return Subject("transformers", build, group)


def _diffusers(name: str, inputs: dict[str, Any], group: str = "small", **config: Any) -> Subject:
    return Subject("diffusers", lambda found: _called(getattr(found, name)(**config), inputs), group)


def _timm(name: str, batch: int, side: int, group: str = "small", **config: Any) -> Subject:
    def build(timm: Any) -> Built:
        return timm.create_model(name, num_classes=100, **config), (torch.randn(batch, 3, side, side),)

    return Subject("timm", build, group)


def _recurrent(kind: type[nn.RNNBase], bidirectional: bool = False) -> Subject:
    return Subject("torch", lambda _: (Recurrent(kind, bidirectional), (_ids(16, 32)(),)))


def _decoder(diffusers: Any) -> Built:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=[32, 64, 64]).decoder, (
        _floats(2, 4, 12, 12)(),
    )


def _generator(_: Any) -> Built:
    """DCGAN's generator."""
    layers: list[nn.Module] = [nn.ConvTranspose2d(64, 256, 4)]
    for wide, narrow in (256, 128), (128, 64), (64, 32), (32, 3):
        layers += nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1)
    return nn.Sequential(*layers, nn.Tanh()), (torch.randn(16, 64, 1, 1),)


_TEXT = {"input_ids": _ids(4, 64), "attention_mask": partial(torch.ones, 4, 64, dtype=torch.long)}
_PAIR = {"input_ids": _ids(4, 48), "decoder_input_ids": _ids(4, 32)}
_WIDTHS = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 768}
_ENCODER = {**_WIDTHS, "vocab_size": 4000}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
_SEQ2SEQ = {"d_model": 192, "vocab_size": 4000, "use_cache": False, "pad_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 768}.items()
}
_UNET = {"block_out_channels": [32, 64], "layers_per_block": 1}
_TIMESTEP = {"timestep": partial(torch.tensor, [10, 500])}


def _images(batch: int, side: int) -> dict[str, Any]:
    return {"pixel_values": _floats(batch, 3, side, side)}


SUBJECTS = {
    "lstm": _recurrent(nn.LSTM),
    "gru": _recurrent(nn.GRU, bidirectional=True),
    "dcgan": Subject("torch", _generator),
    "bert": _hf("BertForMaskedLM", _TEXT, **_ENCODER),
    "gpt2": _hf("GPT2LMHeadModel", _TEXT, n_embd=256, n_layer=4, n_head=4, vocab_size=4000, use_cache=False),
    "llama": _hf("LlamaForCausalLM", _TEXT, **_DECODER),
    "qwen3": _hf("Qwen3ForCausalLM", _TEXT, **_DECODER, head_dim=64),
    "t5": _hf(
        "T5ForConditionalGeneration", _PAIR, d_model=192, d_ff=768, num_layers=2, num_heads=4,
        vocab_size=4000, use_cache=False,
    ),
    "bart": _hf("BartForConditionalGeneration", _PAIR, **_SEQ2SEQ),
    "whisper": _hf(
        "WhisperForConditionalGeneration",
        {"input_features": _floats(2, 80, 400), "decoder_input_ids": _ids(2, 32)},
        **_SEQ2SEQ, max_source_positions=200,
    ),
    "wav2vec2": _hf(
        "Wav2Vec2Model", {"input_values": _floats(2, 16000)}, **_WIDTHS, conv_dim=[64] * 7, layerdrop=0.0,
        mask_time_prob=0.0, num_conv_pos_embeddings=32,
    ),
    "vit": _hf("ViTForImageClassification", _images(8, 96), **_WIDTHS, image_size=96),
    "swin": _hf(
        "SwinForImageClassification", _images(4, 64), image_size=64, embed_dim=48, depths=[2, 2],
        num_heads=[2, 4], window_size=4,
    ),
    "segformer": _hf("SegformerForSemanticSegmentation", _images(2, 96), depths=[1] * 4, num_labels=20),
    "resnet18": _timm("resnet18", 4, 64),
    "regnet": _timm("regnetx_002", 8, 96),
    "mobilenetv3": _timm("mobilenetv3_small_100", 8, 96),
    "efficientnet": _timm("efficientnet_b0", 4, 64),
    "convnext": _timm("convnext_atto", 4, 96),
    "mixer": _timm("mixer_s32_224", 4, 96, img_size=96),
    "vae-decoder": Subject("diffusers", _decoder),
    "unet": _diffusers(
        "UNet2DModel", {"sample": _floats(2, 3, 32, 32), **_TIMESTEP}, **_UNET,
        down_block_types=["DownBlock2D", "AttnDownBlock2D"], up_block_types=["AttnUpBlock2D", "UpBlock2D"],
    ),
    "dit": _diffusers(
        "DiTTransformer2DModel",
        {"hidden_states": _floats(2, 4, 16, 16), **_TIMESTEP, "class_labels": _ids(2)},
        num_attention_heads=4, attention_head_dim=64, num_layers=4, sample_size=16,
    ),
    "bert-base": _hf("BertForSequenceClassification", {"input_ids": _ids(8, 128)}, "large"),
    "gpt2-124m": _hf("GPT2LMHeadModel", {"input_ids": _ids(2, 128)}, "large", use_cache=False),
    "vit-base": _hf("ViTForImageClassification", _images(2, 224), "large"),
    "resnet50": _timm("resnet50", 4, 224, "large"),
    "resnext50": _timm("resnext50_32x4d", 4, 224, "large"),
    "unet-conditional": _diffusers(
        "UNet2DConditionModel",
        {"sample": _floats(2, 4, 32, 32), **_TIMESTEP, "encoder_hidden_states": _floats(2, 77, 256)},
        "large", block_out_channels=[64, 128, 256, 256], layers_per_block=1, cross_attention_dim=256,
    ),
    "deberta": _hf("DebertaV2Model", _TEXT, "fresh", **_ENCODER, relative_attention=True),
    "gemma2": _hf("Gemma2ForCausalLM", _TEXT, "fresh", **_DECODER, head_dim=64),
    "densenet": _timm("densenet121", 2, 64, "fresh", block_config=(2, 4, 6, 4)),
    "mobilevit": _timm("mobilevit_xxs", 4, 128, "fresh"),
    "tiny-autoencoder": _diffusers("AutoencoderTiny", {"sample": _floats(1, 3, 64, 64)}, "fresh"),
}  # fmt: skip


def build(name: str) -> Built:
    subject = SUBJECTS[name]
    found = library(subject.library)
    torch.manual_seed(0)
    return subject.build(found)


def trainer(name: str, device: str, compiler: str | None = None) -> Callable[[], float]:
    """A function that takes one step of AdamW, as a training loop writes it, and gives the loss."""
    model, inputs = build(name)
    model.to(device).train()
    if isinstance(model, Call) and hasattr(model.model, "tie_weights"):
        model.model.tie_weights()  # A move to the device parts them.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    forward = torch.compile(model, backend=compiler) if compiler else model
    end_step = importlib.import_module("torch_xla").sync if device == "xla" else lambda: None

    def step() -> float:
        loss = (forward(*(x.to(device) for x in inputs)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step()
        return loss.item()

    return step


if __name__ == "__main__":  # The script that `check` is timed on: MODEL DEVICE STEPS.
    if sys.argv[2] == "xla":
        importlib.import_module("torch_xla")
    take_step = trainer(*sys.argv[1:3])
    print([take_step() for _ in range(int(sys.argv[3]))])
