"""The steps of `import torch_neuronx` that come before PyTorch is loaded."""

from importlib import metadata

from localneuron.errors import HostError

_DISTRIBUTIONS = ("libneuronxla", "neuronx-cc", "torch-neuron", "torch-neuronx", "torch-xla")
_OUR_MARK = "+localneuron"  # We ship metadata under these names too, since libraries look for it.


def real_sdk() -> list[str]:
    """List the installed packages of the real Neuron SDK."""
    installed = (each for name in _DISTRIBUTIONS for each in metadata.distributions(name=name))
    return [f"{each.name} {each.version}" for each in installed if not str(each.version).endswith(_OUR_MARK)]


def check_environment() -> None:
    """Refuse to run beside the real SDK, which has the same import names and registers the same device."""
    if found := real_sdk():
        raise HostError(
            "localneuron cannot share a Python environment with the real AWS Neuron SDK",
            cause=f"this one also has {', '.join(found)}",
            fix="Install localneuron in a virtual environment of its own.",
        )
