"""The models that are measured, and the peers that they are measured against."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from harness import THREADS
from torch import Tensor, nn

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Else importing OpenVINO reports home.

CASTS = {"none": "--auto-cast=none", "default": ""}


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs, return_dict=False)[0]


def subject(name: str, length: int = 128) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Weights are random: no time depends on their values."""
    torch.manual_seed(0)
    if name == "mlp":
        layers = nn.Linear(784, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
        return nn.Sequential(*layers).eval(), (torch.randn(32, 784),)
    import transformers

    if name == "bert":
        bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
        ids = torch.randint(1, 30000, (1, length))
        return FirstOutput(bert).eval(), (ids, torch.ones_like(ids))
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return FirstOutput(resnet).eval(), (torch.randn(1, 3, 224, 224),)


def export(model: nn.Module, inputs: tuple[Tensor, ...], path: Path) -> Path:
    """With the TorchScript exporter, the quicker of PyTorch's two."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, inputs, path, dynamo=False)
    return path


def onnx_runtime(path: Path, inputs: tuple[Tensor, ...]) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def openvino(path: Path, inputs: tuple[Tensor, ...]) -> Callable[[], object]:
    import openvino

    config = {
        "INFERENCE_NUM_THREADS": THREADS,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    arrays = [x.numpy() for x in inputs]
    return lambda: request.infer(arrays)
