"""The cost model's fitted constants: how close real programs come to a chip's peak rates, and overheads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Calibration:
    """The constants of one generation of cores. The defaults are the fit's priors."""

    tensor_efficiency: float = 0.8  # The share of the published rate that a stream of instructions reaches.
    vector_efficiency: float = 0.8  # Likewise, for the vector and scalar engines.
    dma_efficiency: float = 0.8
    transfer_seconds: float = 9e-9  # For a short transfer: that of 4 KiB, from which DMA is efficient.
    engine_wait: float = 0.6  # The share of the less busy engines' work that the busiest waits for.
    dma_wait: float = 0.3  # The share of the shorter of loading and computing that the longer cannot hide.
    stage_seconds: float = 1e-6  # To fill and drain the engines' pipeline, once for each stage.
    launch_seconds: float = 150e-6  # The framework, the runtime and the driver, once for each execution.
    host_bytes_per_second: float = 8e9  # Over PCIe, with the runtime's copies.
    collective_seconds: float = 50e-6  # To start a collective and bring its ranks into step.
    hop_seconds: float = 0.3e-6  # For each step of its ring inside an instance.
    network_hop_seconds: float = 200e-6  # For each doubling of its instances.
    pair_bytes_per_second: float = 50e9  # Bus bandwidth between the cores of one device.
    link_efficiency: float = 0.2  # Bus bandwidth, as a share of that of the NeuronLinks in use.
    spread: float = 2.0  # A prediction's range reaches from it divided by this, to it multiplied by this.
    training_spread: float = 2.0  # Likewise for a training step, which no constant is fitted to.
    measurements: int = 0  # The published figures that these constants were fitted to.


UNFITTED = Calibration(spread=3.0, training_spread=4.0)  # For a chip without published measurements.
