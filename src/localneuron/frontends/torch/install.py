"""What importing `torch_neuronx` does to PyTorch."""

from localneuron.frontends.torch import clashes
from localneuron.frontends.torch.inference import runtime_class
from localneuron.frontends.torch.lazy import device
from localneuron.frontends.torch.tracing import failures, operators, saved


def install() -> None:
    clashes.check_environment()
    device.install()
    operators.install()
    failures.install()
    saved.install()
    runtime_class.install()
