"""What `libtorchneuron.so` runs as a C++ program starts: it registers the operators of saved models."""

from localneuron.frontends import support
from localneuron.frontends.torch.inf1 import packed
from localneuron.frontends.torch.tracing import operators
from localneuron.targets import releases
from localneuron.targets.instances import INSTANCE_TYPES


def start() -> None:
    operators.install()
    packed.install()
    instance = INSTANCE_TYPES.get(releases.instance_name())
    support.note_use("torch-neuron" if instance and instance.chip.uses_neuron_cc else "xla-inference")
