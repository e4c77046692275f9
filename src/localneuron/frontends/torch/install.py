"""What importing `torch_neuronx` does to PyTorch."""

from localneuron.frontends.torch.lazy import device
from localneuron.frontends.torch.tracing import operators, saved


def install() -> None:
    device.install()
    operators.install()
    saved.install()
