"""What `libtorchneuron.so` runs as a C++ program starts: it registers the operators of saved models."""

from localneuron.frontends.torch.inf1 import packed
from localneuron.frontends.torch.tracing import operators


def start() -> None:
    operators.install()
    packed.install()
