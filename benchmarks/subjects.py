"""The models that are measured, and the peers that they are measured against."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import harness
import torch
from torch import Tensor, nn

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Else importing OpenVINO reports home.

_THREADS = int(os.environ.get("LOCALNEURON_THREADS", harness.THREADS))
CASTS = {"none": "--auto-cast=none", "default": ""}


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs, return_dict=False)[0]


class DecodingStep(nn.Module):
    """One token of a language model after `PAST` others. Gives the logits, and its own keys and values."""

    PAST = 63

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        import transformers

        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        mask = torch.zeros(1, 1, 1, self.PAST + 1, device=token.device)
        logits = self.model(token, attention_mask=mask, past_key_values=cache).logits
        return logits, *(x[:, :, self.PAST :] for layer in cache.layers for x in (layer.keys, layer.values))


def _smollm2() -> tuple[nn.Module, tuple[Tensor, ...]]:
    import transformers

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    )
    past = (torch.randn(1, 3, DecodingStep.PAST, 64) for _ in range(60))
    return DecodingStep(model).eval(), (torch.tensor([[504]]), *past)


def subject(name: str, batch: int = 1) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Weights are random: no time depends on their values."""
    torch.manual_seed(0)
    if name == "mlp":
        layers = nn.Linear(784, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
        return nn.Sequential(*layers).eval(), (torch.randn(32, 784),)
    if name == "smollm2":
        return _smollm2()
    import transformers as hf

    ids, images = torch.randint(1, 30000, (batch, 128)), torch.randn(batch, 3, 224, 224)
    make, inputs = {
        "bert": (lambda: hf.BertModel(hf.BertConfig(), add_pooling_layer=False), (ids, torch.ones_like(ids))),
        "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)), (images,)),
        "resnet": (lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), (images,)),
        "mobilenet": (
            lambda: hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000)),
            (images,),
        ),
        "whisper": (lambda: hf.WhisperModel(hf.WhisperConfig()).encoder, (torch.randn(batch, 80, 3000),)),
    }[name]
    return FirstOutput(make()).eval(), inputs


def export(model: nn.Module, inputs: tuple[Tensor, ...], path: Path) -> Path:
    """With the TorchScript exporter, the quicker of PyTorch's two."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, inputs, path, dynamo=False)
    return path


def onnx_runtime(path: Path, inputs: tuple[Tensor, ...]) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def openvino(path: Path, inputs: tuple[Tensor, ...]) -> Callable[[], object]:
    import openvino

    config = {
        "INFERENCE_NUM_THREADS": _THREADS,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    arrays = [x.numpy() for x in inputs]
    return lambda: request.infer(arrays)
