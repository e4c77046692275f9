"""Which libraries have a port of which models, from their documentation, and how each pads a prompt."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from localneuron.targets import stacks
from localneuron.targets.chips import TARGETS
from localneuron.targets.releases import RELEASES, Release

NEEDS_A_PORT = "needs a port"


class Padding(Enum):
    """The length to which a server pads a prompt."""

    TO_BUCKET = auto()  # The smallest that holds it.
    TO_LONGER_BUCKET = auto()  # Likewise, but a prompt that fills a bucket exactly takes the next.
    TO_SEQ_LEN = auto()  # There is one bucket.


SERVERS = {
    "NxD Inference": Padding.TO_LONGER_BUCKET,
    "vLLM Neuron": Padding.TO_BUCKET,
    "optimum-neuron": Padding.TO_SEQ_LEN,
    "transformers-neuronx": Padding.TO_BUCKET,
}


class Ports(NamedTuple):
    library: str
    stack: str  # Of `stacks.STACKS`. The library runs on the chips on which this does.
    model_types: str  # Empty for any model.
    first: str = ""  # The first and the last release that have these ports, if others do not.
    last: str = ""
    reads: tuple[str, ...] = ("", "int8", "fp8")  # The formats of checkpoint.

    def title(self, release: Release, target: str | None) -> str:
        """The library's name, with its state unless that is full support. Empty where it does not run."""
        names = list(RELEASES)
        if (
            release.name
            not in names[names.index(self.first or names[0]) : names.index(self.last or names[-1]) + 1]
        ):
            return ""
        if not self.stack:  # vLLM Neuron brings its own build of native PyTorch.
            return self.library * (target in release.targets and TARGETS[str(target)].runs_native_torch)
        found = stacks.support(self.stack, release, target)
        return (self.library + f" ({found.state})" * (found.state != "supported")) * found.runs


_NXDI = "NxD Inference", "nxd-inference"
SERVING = (
    Ports("vLLM Neuron", "", "llama gpt_oss qwen3_vl", "2.32", reads=("", "fp8", "mxfp4")),
    Ports(*_NXDI, "llama mistral mixtral dbrx qwen2"),
    Ports(*_NXDI, "mllama", last="2.27"),
    Ports(*_NXDI, "qwen3", "2.25"),
    Ports(*_NXDI, "llama4 llama4_text", "2.26"),
    Ports(*_NXDI, "qwen3_moe llava/mistral", "2.27"),
    Ports(*_NXDI, "qwen2_vl qwen3_vl", "2.28"),
    Ports("optimum-neuron", "nxd-inference", "granite llama mixtral phi3 qwen2 qwen3", reads=("",)),
    Ports("optimum-neuron", "nxd-inference", "llama4 llama4_text qwen3_moe smollm3", "2.26", reads=("",)),
    Ports(
        "transformers-neuronx",
        "transformers-neuronx",
        "llama mistral mixtral gpt2 gptj gpt_neox opt bloom",
        reads=("",),
    ),
)
TRAINING = (
    Ports("NxD Training", "nxd-training", "llama mistral mixtral"),
    Ports("optimum-neuron", "xla-training", "llama granite qwen3"),
    Ports("Native PyTorch", "native-torch", ""),
)
TRACING = (
    Ports("Native PyTorch", "native-torch", ""),
    Ports("torch-neuronx", "xla-inference", ""),
    Ports("torch-neuron", "torch-neuron", ""),
)


class Library(NamedTuple):
    name: str  # Empty if none has the model.
    advice: str


def library_for(
    table: Sequence[Ports], model_types: set[str], quantization: str, release: Release, target: str | None
) -> Library:
    """Find the library that runs a model on a chip. If none does, name the nearest release with one."""
    ports = [
        x
        for x in table
        if quantization in x.reads and (not x.model_types or model_types & {*x.model_types.split()})
    ]
    names = list(RELEASES)
    for name in sorted(names, key=lambda name: abs(names.index(name) - names.index(release.name))):
        for each in ports:
            if title := each.title(RELEASES[name], target):
                elsewhere = f"{NEEDS_A_PORT}, or {each.library} in {name}"
                return Library(each.library, title if name == release.name else elsewhere)
    return Library("", NEEDS_A_PORT)
