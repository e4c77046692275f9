"""Stop beside the real SDK, whose packages have our import names and register the same device."""

from importlib import metadata

from localneuron.errors import HostError

_REAL_DISTRIBUTIONS = ("libneuronxla", "neuronx-cc", "torch-neuronx", "torch-xla")


def check_environment() -> None:
    found = [
        f"{d.name} {d.version}" for name in _REAL_DISTRIBUTIONS for d in metadata.distributions(name=name)
    ]
    if found:
        raise HostError(
            "localneuron cannot share a Python environment with the real AWS Neuron SDK",
            cause=f"this one also has {', '.join(found)}",
            fix="Install localneuron in a virtual environment of its own.",
        )
