"""The releases of the Neuron SDK, with what differs between them. A new one is one more row of `RELEASES`."""

from dataclasses import dataclass

from localneuron import settings
from localneuron.errors import NotBuiltError


@dataclass(frozen=True, kw_only=True)
class Release:
    name: str
    default_cast: str  # What `--auto-cast` is when it is not given.
    # The versions that its packages and tools report.
    neuronx_cc: str
    runtime: str
    tools: str
    torch_neuronx: str
    torch_xla: str
    libneuronxla: str
    neuron_cc: str
    torch_neuron: str
    mx_neuron: str
    byteps: str
    nxd_inference: str
    transformers_neuronx: str
    jax_neuronx: str
    tensorflow_neuron: str
    tensorflow_neuronx: str


RELEASES = {
    row.name: row
    for row in (
        Release(
            name="2.24",
            default_cast="matmult",
            neuronx_cc="2.19.8089.0+localneuron",
            runtime="2.26.42.0",
            tools="2.24.54.0",
            torch_neuronx="2.7.0.2.8.6734+localneuron",
            torch_xla="2.7.0+localneuron",
            libneuronxla="2.2.4410.0+localneuron",
            neuron_cc="1.21.0.0+localneuron",
            torch_neuron="1.13.1.2.11.6.0+localneuron",
            mx_neuron="1.8.0.2.4.40.0+localneuron",
            byteps="0.2.5",
            nxd_inference="0.4.7422+localneuron",
            transformers_neuronx="0.13.985+localneuron",
            jax_neuronx="0.6.0.1.0+localneuron",
            tensorflow_neuron="2.10.1.2.12.2.0+localneuron",
            tensorflow_neuronx="2.10.1.2.1.0+localneuron",
        ),
    )
}


def selected() -> Release:
    """The release that `LOCALNEURON_RELEASE` names."""
    name = settings.RELEASE.get()
    if name not in RELEASES:
        raise NotBuiltError(
            f"Neuron {name} is not built",
            cause=f"{settings.RELEASE.name} names it, and localneuron follows only {', '.join(RELEASES)}",
            fix=f"Unset {settings.RELEASE.name}.",
        )
    return RELEASES[name]
