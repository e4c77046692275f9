"""Pretrained models are traced, saved, loaded in another process, and compared with the CPU."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from against_eager import EXACT, relative_error, trace_silently
from models.tiny import ByKeyword

pytestmark = pytest.mark.hub

aten = torch.ops.aten


def text(padded):
    mask = torch.ones(2, 32, dtype=torch.long)
    if padded:
        mask[0, 19:] = 0
    return {"input_ids": torch.randint(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def image(padded):
    picture = torch.nn.functional.interpolate(torch.randn(1, 3, 28, 28), 224, mode="bicubic")
    if padded:
        picture[:, :, 160:] = 0
    return {"pixel_values": picture}


def speech(padded):
    spectrogram = torch.randn(1, 80, 3000) * 0.5
    if padded:
        spectrogram[:, :, 900:] = -1
    return {"input_features": spectrogram}


# The class that loads each, its inputs, and the output that is compared.
MODELS = {
    "google-bert/bert-base-uncased": ("BertModel", text, "last_hidden_state"),
    "distilbert/distilbert-base-uncased": ("DistilBertModel", text, "last_hidden_state"),
    "openai-community/gpt2": ("GPT2LMHeadModel", text, "logits"),
    "google-t5/t5-small": ("T5EncoderModel", text, "last_hidden_state"),
    "microsoft/resnet-50": ("ResNetForImageClassification", image, "logits"),
    "google/vit-base-patch16-224": ("ViTForImageClassification", image, "logits"),
    "openai/whisper-tiny": ("WhisperModel", speech, "last_hidden_state"),
}
IN_CI = "distilbert/distilbert-base-uncased", "microsoft/resnet-50"

IN_ANOTHER_PROCESS = """
import sys
import warnings

import torch
import torch_neuronx
from localneuron.errors import DeviceWarning

warnings.simplefilter("error", DeviceWarning)
calls, results = torch.load("inputs.pt"), {}
for cast in ("none", "default"):
    model = torch.jit.load(f"{cast}.pt")
    results[cast] = [model(*inputs)[sys.argv[1]] for inputs in calls]
torch.save(results, "outputs.pt")
"""


class RoundedProducts(TorchDispatchMode):
    """Eager PyTorch, with both factors of each matmul and convolution rounded to bf16."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        factors = ()
        if op.overloadpacket in (aten.mm, aten.bmm, aten.convolution):
            factors = 0, 1
        elif op.overloadpacket in (aten.addmm, aten.baddbmm):
            factors = 1, 2
        return op(*(x.bfloat16().float() if i in factors else x for i, x in enumerate(args)), **kwargs or {})


def pretrained(name, class_name):
    try:
        model = getattr(transformers, class_name).from_pretrained(name).float().eval()
    except OSError as error:
        if "couldn't connect" not in str(error):
            raise
        pytest.skip(f"huggingface.co cannot be reached, and {name} is not in the local cache")
    return model.encoder if class_name == "WhisperModel" else model


@pytest.mark.parametrize(
    "name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.exhaustive) for n in MODELS]
)
def test_traced_saved_and_loaded(name, tmp_path):
    class_name, make_inputs, output = MODELS[name]
    torch.manual_seed(0)
    example = make_inputs(padded=False)
    model = ByKeyword(pretrained(name, class_name), example)
    for cast, flags in (("none", EXACT), ("default", None)):
        torch.jit.save(trace_silently(model, tuple(example.values()), flags), tmp_path / f"{cast}.pt")

    calls = [tuple(make_inputs(padded).values()) for padded in (False, True)]
    torch.save(calls, tmp_path / "inputs.pt")
    environment = os.environ | {"LOCALNEURON_HOME": str(tmp_path / "home")}
    subprocess.run(
        [sys.executable, "-c", IN_ANOTHER_PROCESS, output], cwd=tmp_path, env=environment, check=True
    )
    results = torch.load(tmp_path / "outputs.pt")
    for cast in results:
        (tmp_path / f"{cast}.pt").unlink()  # pytest keeps its last folders, and these files are large.

    for inputs, exact, cast in zip(calls, results["none"], results["default"], strict=True):
        with torch.no_grad():
            expected = model(*inputs)[output]
            with sdpa_kernel(SDPBackend.MATH), RoundedProducts():
                rounded = model(*inputs)[output]
        assert relative_error(exact, expected) < 1e-4
        assert 0.5 < relative_error(cast, expected) / relative_error(rounded, expected) < 2
